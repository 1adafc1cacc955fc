"""Writing files so that a crash or a full disk leaves the old version whole."""

import ctypes
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import msgspec
from filelock import FileLock, Timeout

from easgd.util.errors import UsageError


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.tmp")
    try:
        with scratch.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
        sync_folder(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """An empty folder that takes the place of `path` once it is filled and on disk."""
    scratch = path.with_name(f".{path.name}.tmp")
    old = path.with_name(f".{path.name}.old")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        for member in [*scratch.rglob("*"), scratch]:
            sync_folder(member) if member.is_dir() else _sync(member)
        if not path.exists():
            scratch.rename(path)
        elif not _swap(scratch, path):
            shutil.rmtree(old, ignore_errors=True)
            path.rename(old)
            scratch.rename(path)
        sync_folder(path.parent)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _swap(one: Path, other: Path) -> bool:
    """Exchange two names in one step, so that a reader always finds both. Only Linux can, on most file systems."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    current_folder = -100
    exchange = 2
    return bool(renameat2 and renameat2(current_folder, bytes(one), current_folder, bytes(other), exchange) == 0)


def sync_folder(folder: Path) -> None:
    """Make renames in `folder` outlast a power cut, where the file system can."""
    with suppress(OSError):
        _sync(folder)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: Any) -> None:
    """JSON has no NaN or infinity, so they become null."""
    encoded = msgspec.json.encode(value, enc_hook=lambda numpy_scalar: numpy_scalar.item())
    write_text(path, msgspec.json.format(encoded, indent=2).decode() + "\n")


def lock_folder(folder: Path, owner: str, wait: float) -> FileLock:
    """Hold `owner`'s place in a folder until released, or until this process ends in any way."""
    lock = FileLock(folder / ".locks" / f"{owner}.lock", thread_local=False)
    try:
        (folder / ".locks").mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=wait)
    except Timeout:
        raise UsageError(f"another job is running in {folder}; stop it, or choose another folder") from None
    except OSError as error:
        raise UsageError(f"cannot write to {folder} ({error.strerror}); choose another folder") from None
    return lock
