"""Finding the center of a running launch from the launch's folder."""

from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from easgd.protocol.security import Address, Keys
from easgd.util.errors import UsageError

PRIVATE = ".launch"
"""The part of the folder that belongs to the launcher."""


def launch_lock(folder: Path) -> FileLock:
    """The launcher holds it for as long as it lives."""
    return FileLock(folder / PRIVATE / "lock", thread_local=False)


def running_center(folder: Path) -> tuple[Address, Keys | None] | None:
    if not (address := folder / PRIVATE / "address").is_file():
        return None
    with suppress(Timeout), launch_lock(folder).acquire(timeout=0):
        return None  # a launcher that was killed has left its address behind
    try:
        return Address.parse(address.read_text()), Keys.find(folder / PRIVATE / "token")
    except (OSError, UsageError):
        if address.is_file():
            raise
        return None  # the launch has ended meanwhile
