"""Checks the interpreter that will train: easgd's dependencies, torch, and the GPUs that torch can use."""

from __future__ import annotations

import json
import os
import runpy
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

PACKAGES = {"torch": "torch", "zmq": "pyzmq", "yaml": "pyyaml", "msgspec": "msgspec", "filelock": "filelock"}
OLDEST_TORCH = (2, 11)


def main() -> dict[str, Any]:
    if missing := [package for module, package in PACKAGES.items() if not find_spec(module)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}")
    # Importing torch takes seconds, and a build for the CPU has no GPUs to count.
    spec = find_spec("torch")
    assert spec and spec.origin
    build = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    version = build["__version__"]
    if tuple(map(int, version.split(".")[:2])) < OLDEST_TORCH:
        sys.exit("{} has torch {}, and easgd needs {}.{} or later".format(sys.executable, version, *OLDEST_TORCH))
    names = []
    if build.get("cuda") or build.get("hip"):
        import torch

        if torch.cuda.is_available():
            names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    devices = visible.split(",") if visible else [str(index) for index in range(len(names))]
    return {
        "torch_version": version,
        "gpu_names": names,
        "devices": devices[: len(names)],
        "has_driver": visible != "" and bool(shutil.which("nvidia-smi")),
    }


if __name__ == "__main__":
    print("easgd-reply", json.dumps(main()))
