"""Log files, and warnings that one rank gives for all."""

import logging
import sys
from collections.abc import Iterable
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


def log_to_file(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = _LogFile(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter(LOG_FORMAT))
    logger.addHandler(handler)
