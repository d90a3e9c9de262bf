"""Runs, metric curves and the model registry. Only `tracker` and `ui` meet MLflow."""

import os

import k3.local  # noqa: F401

# MLflow's defaults would stall a training step for minutes. What is not delivered is kept instead.
for _name, _value in {"MAX_RETRIES": "1", "TIMEOUT": "15"}.items():
    os.environ.setdefault(f"MLFLOW_HTTP_REQUEST_{_name}", _value)
