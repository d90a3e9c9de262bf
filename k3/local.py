"""Keeps a run on its machine. Import this before any library that it configures."""

import os

NO_TELEMETRY = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
}
LOOPBACK = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "GLOO_SOCKET_IFNAME": "lo",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "VLLM_HOST_IP": "127.0.0.1",
}
# A Flyte backend names the execution in one of these.
ON_CLUSTER = bool({"FLYTE_INTERNAL_EXECUTION_ID", "_F_NM"} & os.environ.keys())

os.environ.update(NO_TELEMETRY)
if not ON_CLUSTER:
    for name, value in LOOPBACK.items():
        os.environ.setdefault(name, value)
