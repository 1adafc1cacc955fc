"""What a launcher tells a script through the environment, so that the script itself names no address."""

import os

SERVER = "EASGD_SERVER"
WORKER_ID = "EASGD_WORKER_ID"


def default_server() -> str | None:
    return os.environ.get(SERVER, "").strip() or None


def default_worker_id() -> str | None:
    return os.environ.get(WORKER_ID, "").strip() or None
