"""Builds a host's environment, once for each set of requirements."""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any


def main(request: dict[str, Any]) -> None:
    folder = Path(request["environment"])
    python = str(folder / "bin" / "python")
    if request["installer"] == "pip":
        # Compiling only the modules that get imported is a minute quicker.
        steps = [[sys.executable, "-m", "venv", str(folder)], [python, "-m", "pip", "install", "--no-compile"]]
    else:
        uv = request["installer"]
        steps = [
            [uv, "venv", "--no-project", "--python", ">=3.11", str(folder)],
            [uv, "pip", "install", "--python", python],
        ]
    steps[-1] += ["--requirement", request["requirements"]]
    # The installers would otherwise write outside the launcher's folder.
    root = folder.parents[1]
    os.environ["PIP_CACHE_DIR"] = str(root / "downloads" / "pip")
    os.environ["UV_CACHE_DIR"] = str(root / "downloads" / "uv")
    os.environ["UV_PYTHON_INSTALL_DIR"] = str(root / "pythons")
    os.environ["PIP_DISABLE_PIP_VERSION_CHECK"] = "1"  # its notice would follow an error, and hide it
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # another launch, or a host with the same disk, may be building it
        if (folder / "ready").exists():
            return
        shutil.rmtree(folder, ignore_errors=True)
        for step in steps:
            if subprocess.call(step):
                sys.exit(1)
        (folder / "ready").touch()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
    print("easgd-reply {}")
