"""Log files, and warnings that one rank gives for all."""

import logging
from collections.abc import Iterable
from pathlib import Path

logger = logging.getLogger("easgd")

LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"


def warn_of_data(notes: Iterable[str]) -> None:
    for note in notes:
        logger.warning("%s", note, extra={"same_on_every_rank": True})


def log_to_file(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter(LOG_FORMAT))
    logger.addHandler(handler)
