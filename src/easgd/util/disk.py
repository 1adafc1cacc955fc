"""A disk that will not take a write: saying so in one line, and trying again while the weights are only in memory."""

import errno
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from easgd.util.clock import SYSTEM_CLOCK, Clock, Timer

logger = logging.getLogger("easgd")

RETRY_SECONDS = 5.0
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)
# safetensors and tokenizers report a failed write in Rust's words, and torch in its own, with no OSError.
# `tempfile` tries each of its folders, and drops the causes.
_FOREIGN_FAILURE = re.compile(r"\(os error \d+\)|PytorchStreamWriter|inline_container|No usable temporary directory")


class WriteError(OSError):
    """Its message is one line that says what was not written, and why."""


@contextmanager
def writing(what: str) -> Iterator[None]:
    """Turns any library's report of a failed write into a `WriteError`."""
    try:
        yield
    except WriteError:
        raise
    except Exception as error:
        if not (getattr(error, "errno", None) in _NO_ROOM or _FOREIGN_FAILURE.search(str(error))):
            raise
        cause = str(error).partition("\n")[0]
        raise WriteError(f"could not write {what} ({cause})") from error


def write_patiently(
    write: Callable[[], object],
    seconds: float,
    gather: Callable[[tuple[str | None, bool]], list[tuple[str | None, bool]]],
    is_stopped: Callable[[], object],
    clock: Clock = SYSTEM_CLOCK,
) -> None:
    """Repeats `write` for that long while it raises `WriteError`. Through `gather`, all ranks act alike."""
    timer = Timer(clock)
    has_warned = False
    while True:
        own = None
        try:
            write()
        except WriteError as error:
            own = str(error)
        ranks = gather((own, timer.seconds >= seconds or bool(is_stopped())))
        if (failure := next((failure for failure, _ in ranks if failure), None)) is None:
            return
        if any(gives_up for _, gives_up in ranks):
            raise WriteError(failure)
        if not has_warned:
            logger.warning("The job %s. Free some space; it tries again for up to %g s.", failure, seconds)
            has_warned = True
        clock.sleep(RETRY_SECONDS)
