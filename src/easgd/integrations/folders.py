"""A machine's `output_dir` in a job on a center: whose it is, and which checkpoint in it is whole."""

import json
import logging
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

logger = logging.getLogger("easgd")

JOB_STATE = "easgd_job.json"
"""Written last, so a checkpoint that has it is whole."""

_held: dict[Path, FileLock] = {}


def claim(output_dir: str) -> str:
    """Workers that share a disk run the same script. All but one get a folder within it, for as long as they run."""
    for number in count(1):
        folder = Path(output_dir, f"worker-{number}" if number > 1 else "")
        folder.mkdir(parents=True, exist_ok=True)
        lock = _held.setdefault(folder.resolve(), FileLock(folder / ".easgd.lock", thread_local=False))
        with suppress(Timeout):
            lock.acquire(timeout=0)
            break
    if number == 1:
        return output_dir
    logger.warning("Another worker is using %s, so this one's output_dir is %s", output_dir, folder)
    return str(folder)


def newest_checkpoint(output_dir: str) -> str | None:
    whole = Path(output_dir).glob(f"checkpoint-*/{JOB_STATE}")
    newest = max(whole, key=lambda path: path.stat().st_mtime_ns, default=None)
    return str(newest.parent) if newest else None


def read_job_state(checkpoint: str | None) -> dict[str, Any] | None:
    """None for a checkpoint of a plain `Trainer` or of the all-reduce."""
    if checkpoint is None or not (path := Path(checkpoint, JOB_STATE)).exists():
        return None
    state: dict[str, Any] = json.loads(path.read_bytes())
    if "past" in state:
        # Its weights are an old center, which as an update would pull the job back. After so long a worker takes the
        # center's, unless that has none.
        state["past"]["seconds_away"] = 1e9
    return state
