"""The commands' messages, printed above the progress bar."""

import logging
import sys
import threading
from contextlib import suppress

from tqdm import tqdm

logger = logging.getLogger("easgd")


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        with suppress(OSError):  # the terminal has gone or its file's disk is full, which is no reason to lose the run
            tqdm.write(("Warning: " if warning else "") + record.getMessage(), sys.stderr if warning else sys.stdout)
            sys.stdout.flush()


def log_to_console(leads_node: bool) -> None:
    """The first worker on each node speaks for all of them, except for what only another can know."""
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed process leaves behind
    handler = _AboveTheBar(logging.INFO if leads_node else logging.WARNING)
    handler.addFilter(lambda record: record.levelno < logging.ERROR)  # the command prints those as it exits
    handler.addFilter(lambda record: leads_node or not hasattr(record, "same_on_every_rank"))
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
