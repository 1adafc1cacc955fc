"""Finding the center of a running launch from the launch's folder."""

from pathlib import Path

from filelock import FileLock, Timeout

from easgd.protocol.security import Address, Keys

PRIVATE = ".launch"
"""The part of the folder that belongs to the launcher."""


def launch_lock(folder: Path) -> FileLock:
    """The launcher holds it for as long as it lives."""
    return FileLock(folder / PRIVATE / "lock", thread_local=False)


def running_center(folder: Path) -> tuple[Address, Keys | None] | None:
    if not (folder / PRIVATE / "address").is_file():
        return None
    try:
        with launch_lock(folder).acquire(timeout=0):
            return None  # a launcher that was killed has left its address behind
    except Timeout:
        return Address.parse((folder / PRIVATE / "address").read_text()), Keys.find(folder / PRIVATE / "token")
