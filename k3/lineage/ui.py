"""MLflow's own web interface."""

import os
import sys
from typing import NoReturn


def serve_ui(uri: str, port: int) -> NoReturn:
    """Becomes MLflow's server, on loopback only."""
    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", uri]
    command += ["--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    os.execve(sys.executable, command, os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"})
