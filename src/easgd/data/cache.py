"""Data that is slow to prepare, built once on each node."""

import hashlib
import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from easgd.util.files import DamagedFileError, load_tensors, save_tensors

logger = logging.getLogger("easgd")

BUILD_TIMEOUT = 3600


def cached(name: str, key: Any, build: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """What `build` returns, from the cache if `key` is unchanged. A damaged entry is built again."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "easgd"
    path = folder / f"{name}-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]}.pt"
    lock = FileLock(path.with_suffix(".lock"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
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
