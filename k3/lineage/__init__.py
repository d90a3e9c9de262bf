"""Where each artifact came from: kept in the store, and told to MLflow.

Only `tracker`, `registry` and `local` meet MLflow.
"""

import os

import k3.local  # noqa: F401

# MLflow's defaults would stall a training step for minutes. What is not delivered is kept instead.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "15")
# Its client would print a link for each run, in the middle of `--json`.
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
