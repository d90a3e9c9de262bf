"""Runs, metric curves and the model registry. No other package meets MLflow."""

import k3.local  # noqa: F401
