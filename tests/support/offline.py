"""Keeps the clients of cloud services, which reach out by default, on this machine."""

import os
import socket

#: It never listens, so whatever has no server of its own is refused at once.
_NOWHERE = socket.socket()
_NOWHERE.bind(("127.0.0.1", 0))
NOWHERE = f"http://127.0.0.1:{_NOWHERE.getsockname()[1]}"

VARIABLES = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": NOWHERE,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "WANDB_MODE": "offline",
    "WANDB_BASE_URL": NOWHERE,
    "WANDB_ERROR_REPORTING": "false",
    # Its monitor of the system can ask a cloud's metadata service.
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "DO_NOT_TRACK": "true",
}


def stay_offline():
    """Before any of them is imported. A developer's own settings must not reach a test either."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_", "MLFLOW_", "WANDB_")):
            del os.environ[name]
    os.environ.update(VARIABLES)
