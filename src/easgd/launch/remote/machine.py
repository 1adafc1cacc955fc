"""Checks a host's Python, tools, disk and link, and says where the job's files belong. It changes nothing."""

from __future__ import annotations

import json
import os
import platform
import shutil
import socket
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

OLDEST_PYTHON = (3, 11)
RECENT_JOBS = 5
LINK_TEST_SECONDS = 0.25
LINK_TEST_BYTES = 2**22


def measure_link(port: int) -> dict[str, float]:
    """The launcher answers each block with one byte. Blocks grow until one takes long enough to time."""
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def seconds_for(size: int) -> float:
            block = size.to_bytes(4, "big") + os.urandom(size)
            began = time.monotonic()
            connection.sendall(block)
            if not connection.recv(1):
                raise OSError("it was closed")
            return time.monotonic() - began

        round_trip = min(seconds_for(0), seconds_for(0))
        size = 2**16
        while (seconds := seconds_for(size)) < LINK_TEST_SECONDS + 2 * round_trip and size < LINK_TEST_BYTES:
            size *= 4
    return {"round_trip": round_trip, "bytes_per_second": size / seconds}


def find_installer() -> str | None:
    """The path of uv, or "pip"."""
    # uv's own installer puts it where only an interactive shell looks.
    if uv := shutil.which("uv") or shutil.which("uv", path=str(Path.home() / ".local" / "bin")):
        return uv
    return "pip" if sys.version_info >= OLDEST_PYTHON and find_spec("ensurepip") else None


def free_port(address: str, preferred: int) -> int:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        listener = socket.create_server((address, preferred), family=family)
    except OSError:
        listener = socket.create_server((address, 0), family=family)
    with listener:
        return int(listener.getsockname()[1])


def main(request: dict[str, Any]) -> dict[str, Any]:
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "easgd" / "launch"
    existing = next(folder for folder in (root, *root.parents) if folder.exists())
    if not os.access(existing, os.W_OK):
        sys.exit(f"{existing} cannot be written to")
    if not shutil.which("rsync"):
        sys.exit("rsync is not installed there")
    jobs = root / "jobs" / request["project"]
    copies = sorted(jobs.glob("*/manifest.json"), key=lambda path: path.stat().st_mtime, reverse=True)
    facts: dict[str, Any] = {
        "folder": str(jobs / request["job"]),
        "earlier_jobs": [path.parent.name for path in copies if path.parent.name != request["job"]][:RECENT_JOBS],
        "free_bytes": shutil.disk_usage(existing).free,
        "python_version": platform.python_version(),
    }
    if not copies and facts["free_bytes"] < request["bytes"]:
        sys.exit(
            f"{existing} has {facts['free_bytes'] / 1e9:.1f} GB free, for {request['bytes'] / 1e9:.1f} GB of files"
        )
    if request["environment"]:
        # Hosts that share a home folder may differ in these.
        name = "{}-py{}.{}-{}".format(request["environment"], *sys.version_info[:2], platform.machine())
        facts["environment"] = str(root / "environments" / name)
        if not Path(facts["environment"], "ready").exists():
            facts["installer"] = find_installer() or sys.exit(
                f"Python {facts['python_version']} cannot build an environment: install uv there, or Python 3.11 or "
                "later with its venv module, or give --python"
            )
    elif sys.version_info < OLDEST_PYTHON:
        sys.exit(f"{sys.executable} is Python {facts['python_version']}, and easgd needs 3.11 or later")
    if request["link_port"]:
        try:
            facts.update(measure_link(request["link_port"]))
        except OSError as error:
            sys.exit(f"the tunnel to the launcher does not work: {error}")
    if request["center_port"]:
        # The center listens only on the address at which SSH reached this host.
        facts["address"] = os.environ.get("SSH_CONNECTION", "- - 127.0.0.1").split()[2]
        facts["port"] = free_port(facts["address"], request["center_port"])
    return facts


if __name__ == "__main__":
    print("easgd-reply", json.dumps(main(json.loads(sys.argv[1]))))
