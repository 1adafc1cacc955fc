"""A Task that trains in a second, and fails on cue.

TOY_FAULTS is JSON: a list of [rank, batches seen by this process, action]. Each fires once for each TOY_LOG folder.
"""

import errno
import json
import os
import resource
import signal
import time
from pathlib import Path

import torch
from torch import nn

from easgd.tasks import Task
from easgd.tasks.classification import classification_metrics, classification_totals


class Tally:
    """State of the task's own, which checkpoints must carry."""

    batches = 0

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


class Toy(Task):
    """Three blobs, with the rows sorted by label."""

    def __init__(self, model, rows=240, val_rows=101, data_seed=0):
        self._model, self._data_seed = model, data_seed
        generator = torch.Generator().manual_seed(data_seed)
        self._data = {}
        for split, size in {"train": rows, "val": val_rows, "test": 50}.items():
            labels = torch.arange(size) * 3 // max(size, 1)
            self._data[split] = (4 * torch.eye(4)[labels] + torch.randn(size, 4, generator=generator), labels)
        self._tally, self._seen = Tally(), 0
        self._rank = int(os.environ.get("TOY_RANK") or os.environ.get("RANK", 0))
        self._log = Path(os.environ["TOY_LOG"]) if "TOY_LOG" in os.environ else None

    def build_model(self):
        width = self._model["width"]
        layers = nn.Linear(4, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 3)
        return nn.Sequential(*layers)

    def size(self, split):
        return len(self._data[split][1])

    def batch(self, split, rows):
        if split == "train" and self._log:
            with (self._log / f"rows-{self._rank}").open("a") as file:
                file.write(json.dumps(rows.tolist()) + "\n")
        return {"inputs": self._data[split][0][rows], "labels": self._data[split][1][rows]}

    def loss(self, model, batch):
        self._seen += 1
        self._tally.batches += 1
        seconds = json.loads(os.environ.get("TOY_STEP_SECONDS", "0"))
        time.sleep(seconds[self._rank] if isinstance(seconds, list) else seconds)
        loss = nn.functional.cross_entropy(model(batch["inputs"]), batch["labels"])
        for index, (rank, seen, action) in enumerate(json.loads(os.environ.get("TOY_FAULTS", "[]"))):
            if (rank, seen) == (self._rank, self._seen) and not (fired := self._log / f"fault-{index}").exists():
                fired.touch()
                if action == "nan":
                    return loss * torch.nan
                if action == "wait-for-all":
                    wait_for_all(self._log, seen)
                    break
                if action == "ruin":
                    torch._foreach_mul_([parameter.data for parameter in model.parameters()], -1e5)
                    break
                ACTIONS[action]()
                break
        return loss

    def fingerprint(self):
        return f"blobs-{self._data_seed}-{self.size('train')}"

    def measure(self, model, batch, rows):
        return classification_totals(model(batch["inputs"]), batch["labels"])

    def metrics(self, totals, rows):
        return classification_metrics(totals, rows, majority_class=0) | {"rows": float(totals["confusion"].sum())}

    def states(self):
        return {"tally": self._tally}


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def die_while_writing():
    def half_a_save(state, file):
        file.write(b"PK half a checkpoint")
        file.flush()
        die()

    torch.save = half_a_save


def die_before_renaming(pattern="*.pending"):
    rename = Path.replace
    Path.replace = lambda path, target: die() if path.match(pattern) else rename(path, target)


def wait_for_all(log, steps):
    """Until every rank that has this action has begun that many steps."""
    faults = json.loads(os.environ["TOY_FAULTS"])
    paths = [log / f"rows-{rank}" for rank, _, action in faults if action == "wait-for-all"]
    while not all(path.exists() and path.read_text().count("\n") >= steps for path in paths):
        time.sleep(0.02)


def together(workers, steps):
    """Faults that keep a quick worker from ending the job before a late one has taken that many steps."""
    return [[rank, steps, "wait-for-all"] for rank in range(workers)]


def fill_the_disk():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))


def fail_every_sync():
    """As a full network disk does. A limit on the size of files would also cut off the test's view of the output."""

    def fail(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    os.fsync = fail


ACTIONS = {
    "fail-every-sync": fail_every_sync,
    "kill": die,
    "kill-while-writing": die_while_writing,
    "kill-before-renaming": die_before_renaming,
    "kill-before-the-last-renaming": lambda: die_before_renaming("*final*.pending"),
    "fill-the-disk": fill_the_disk,
    "terminate": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
}
