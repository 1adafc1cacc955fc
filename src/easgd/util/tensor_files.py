"""Files of tensors: written whole or not at all, and checked when they are read."""

import zipfile
from pathlib import Path
from typing import Any

import torch

from easgd.util.errors import UsageError
from easgd.util.files import atomic_file


class DamagedFileError(Exception):
    pass


def save_tensors(path: Path, state: dict[str, Any]) -> None:
    """Raises OSError when the disk fails."""
    try:
        with atomic_file(path) as file:
            torch.save(state, file)
    except RuntimeError as error:  # how torch reports a write that fell short
        raise OSError(str(error.__context__ or error).splitlines()[0]) from error


def load_tensors(path: Path, newest_format: int) -> dict[str, Any]:
    """Load a versioned dict without running any of its code. `torch.load` alone checks no checksum."""
    try:
        with path.open("rb") as file:  # once, since another may take its name meanwhile
            with zipfile.ZipFile(file) as archive:
                if record := archive.testzip():
                    raise ValueError(f"the checksum of {record} is wrong")
            file.seek(0)
            state: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=True)
        version = int(state["format_version"])
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # a damaged archive can fail in any of the layers that read it
        raise DamagedFileError(
            f"{path} is damaged ({str(error).splitlines()[0] if str(error) else error!r})"
        ) from error
    if version > newest_format:
        raise UsageError(f"{path} has format {version}, and this release reads up to {newest_format}; upgrade easgd")
    return state
