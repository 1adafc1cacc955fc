"""The center's last two snapshots on disk."""

import logging
from pathlib import Path
from typing import Any

from easgd.util.files import DamagedFileError, load_tensors, save_tensors

logger = logging.getLogger("easgd")

FORMAT_VERSION = 1


class Snapshots:
    def __init__(self, folder: Path) -> None:
        self._new, self._last, self._previous = (folder / f"{name}.pt" for name in ("new", "last", "previous"))

    def save(self, state: dict[str, Any]) -> bool:
        """Copies the center while it may be moving. Each value is then one that the center has held."""
        center = {name: tensor.clone() for name, tensor in state["center"].items()}
        try:
            save_tensors(self._new, {"format_version": FORMAT_VERSION, **state, "center": center})
            if self._last.exists():
                self._last.replace(self._previous)
            self._new.replace(self._last)
        except OSError as error:
            logger.warning("No snapshot was taken; the earlier ones are kept: %s", error)
            return False
        return True

    def load(self) -> dict[str, Any] | None:
        for path in (self._new, self._last, self._previous):
            try:
                if path.exists():
                    return load_tensors(path, FORMAT_VERSION)
            except DamagedFileError as error:
                path.replace(path.with_suffix(".damaged"))
                logger.warning("%s, and is set aside", error)
        return None
