"""Telling a machine with no GPU from one whose GPU torch cannot use."""

import logging
import os
import shutil
from functools import cache
from pathlib import Path

import torch

logger = logging.getLogger("easgd")

# NVIDIA's kernel module, its device file in a container, and AMD's device file.
DRIVER_FILES = ("/proc/driver/nvidia/version", "/dev/nvidiactl", "/dev/kfd")


def warn_of_unused_gpu(device: torch.device) -> None:
    """Scripts choose the CPU when torch finds no GPU, and then train a hundred times more slowly without a word."""
    if device.type == "cpu" and not torch.cuda.is_available() and (sign := _sign_of_a_gpu()):
        _warn_once(sign)


def why_no_cuda() -> str:
    if not (version := torch.version.cuda or torch.version.hip):
        return "this build of torch has no CUDA"
    return f"no GPU is visible to torch's CUDA {version}; the driver may be too old for it, or not started"


def _sign_of_a_gpu() -> str | None:
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen in ("", "-1"):  # the user has hidden them
        return None
    if chosen:
        return f"CUDA_VISIBLE_DEVICES is {chosen}"
    found = next((path for path in DRIVER_FILES if Path(path).exists()), None) or shutil.which("nvidia-smi")
    return found and f"this machine has a GPU's driver ({found})"


@cache
def _warn_once(sign: str) -> None:
    logger.warning("Training is on the CPU, although %s: %s.", sign, why_no_cuda())
