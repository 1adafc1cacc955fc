"""Log files, and warnings that one rank gives for all."""

import logging
import sys
from collections.abc import Iterable
from logging.handlers import MemoryHandler
from pathlib import Path

logger = logging.getLogger("easgd")

LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"


def warn_of_data(notes: Iterable[str]) -> None:
    for note in notes:
        logger.warning("%s", note, extra={"same_on_every_rank": True})


class _LogFile(logging.FileHandler):
    """On a full disk it warns once, where the standard one prints a traceback for each record."""

    _has_warned = False

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(error := sys.exception(), OSError):
            super().handleError(record)
        elif not self._has_warned:
            self._has_warned = True
            logger.warning("%s is not being written: %s", self.baseFilename, error)


def keep_for_the_file() -> None:
    """A job reads its data before it has a folder. What is logged until then is written when the file opens."""
    logger.addHandler(MemoryHandler(capacity=0))


def log_to_file(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = _LogFile(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter(LOG_FORMAT))
    for early in [early for early in logger.handlers if isinstance(early, MemoryHandler)]:
        logger.removeHandler(early)
        early.setTarget(handler)
        early.close()
    logger.addHandler(handler)
