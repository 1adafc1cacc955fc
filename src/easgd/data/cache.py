"""Data that is slow to prepare, built once on each node."""

import hashlib
import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from easgd.util.errors import UsageError
from easgd.util.files import atomic_folder
from easgd.util.tensor_files import DamagedFileError, load_tensors, save_tensors

logger = logging.getLogger("easgd")

BUILD_TIMEOUT, FILL_TIMEOUT = 3600, 24 * 3600


def _place(name: str, key: Any) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "easgd"
    return folder / f"{name}-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]}"


def cached(name: str, key: Any, build: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """What `build` returns, from the cache if `key` is unchanged. A damaged entry is built again."""
    path = _place(name, key).with_suffix(".pt")
    lock = FileLock(path.with_suffix(".lock"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=BUILD_TIMEOUT)
    except OSError as error:
        logger.warning("Preparing the data without a cache (%s); XDG_CACHE_HOME chooses its place", error)
        return build()
    try:
        return load_tensors(path, newest_format=1)
    except DamagedFileError:
        entry = {"format_version": 1, **build()}
        try:
            save_tensors(path, entry)
        except OSError as error:
            logger.warning("The prepared data was not cached: %s", error)
        return entry
    finally:
        lock.release()


def cached_folder(name: str, key: Any, fill: Callable[[Path], None]) -> Path:
    """A folder that `fill` has filled, for data too large for memory. If a file has been cut short, it is filled again.

    Entries of other keys are never removed, since another node may have their files mapped.
    """
    folder = _place(name, key)

    def sizes(filled: Path) -> bytes:
        return json.dumps({path.name: path.stat().st_size for path in sorted(filled.glob("*.*"))}).encode()

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock"), timeout=FILL_TIMEOUT):
            if not (folder / "sizes").is_file() or (folder / "sizes").read_bytes() != sizes(folder):
                with atomic_folder(folder) as fresh:
                    fill(fresh)
                    (fresh / "sizes").write_bytes(sizes(fresh))
        return folder
    except Timeout:
        raise UsageError(
            f"another process has been preparing {folder} for a day; let one worker alone finish that first"
        ) from None
    except OSError as error:
        raise UsageError(f"cannot prepare the data in {folder} ({error}); XDG_CACHE_HOME chooses its place") from None
