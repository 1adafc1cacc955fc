"""`examples/with_trainer.py` on two slow-linked hosts, one killed midway, against one machine for as long."""

import argparse
import json
import os
import secrets
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed

from benchmarks.lab import HUB, REPOSITORY, Lab, isolate, keep_figures, wait_until
from easgd.hf import ElasticTrainer
from examples.with_trainer import MODEL, ingredients

CENTER, MEGABITS = f"{HUB}:29600", 20
BATCH_SIZES, JOB_STEPS, RATE, WARMUP = (8, 4), 200, 1e-3, 0.05
PATIENCE = 3600
BUSY = "import torch\nwhile True: torch.ones(256, 576) @ torch.ones(576, 1536)"


class Clock(TrainerCallback):
    """Logs each step's end, the job's progress and the step's passes' time. With `seconds`, it ends training then."""

    def __init__(self, log: Path, seconds: float, rows: int) -> None:
        self._log, self._seconds, self.began = log, seconds, time.monotonic()
        self._steps_per_epoch = rows / BATCH_SIZES[0]

    def rate_factor(self, _: int) -> float:
        """`Trainer`'s own warm-up and linear decay, by the clock."""
        progress = (time.monotonic() - self.began) / self._seconds
        return max(0.0, min(progress / WARMUP, (1 - progress) / (1 - WARMUP)))

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._step_began = time.monotonic()

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._passes = time.monotonic() - self._step_began

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        done = state.epoch * self._steps_per_epoch / JOB_STEPS
        with self._log.open("a") as file:
            print(json.dumps([elapsed := time.monotonic() - self.began, done, self._passes]), file=file)
        control.should_training_stop |= 0 < self._seconds < elapsed


def machine(data: Path, folder: Path, batch_size: int, seed: int, seconds: float) -> None:
    """With `seconds`, it trains alone for that long."""
    set_seed(seed)
    parts = ingredients(data)
    clock = Clock(folder.with_suffix(".steps"), seconds, len(parts["train_dataset"]))
    budget = {"max_steps": 10**6 if seconds else JOB_STEPS, "learning_rate": RATE, "warmup_steps": WARMUP}
    args = TrainingArguments(
        folder, per_device_train_batch_size=batch_size, seed=seed, save_strategy="no", use_cpu=True, **budget
    )
    if seconds:
        trainer = Trainer(args=args, callbacks=[clock], **parts)
        trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.create_optimizer(), clock.rate_factor)
    else:
        trainer = ElasticTrainer(args=args, callbacks=[clock], elastic={"server": CENTER}, **parts)
    folder.with_suffix(".ready").touch()
    wait_until(folder.with_suffix(".go").exists, "the start", PATIENCE)
    clock.began = time.monotonic()
    trainer.train()
    figures = {"seconds": round(time.monotonic() - clock.began, 1), "steps": trainer.state.global_step}
    figures["held_out_loss"] = round(trainer.evaluate()["eval_loss"], 4)
    folder.with_suffix(".json").write_text(json.dumps(figures))


def steps_of(folder: Path) -> list[list[float]]:
    log = folder.with_suffix(".steps")
    return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []


def step_rate(folder: Path, until: float) -> float:
    times = [elapsed for elapsed, *_ in steps_of(folder) if elapsed <= until]
    return (len(times) - 1) / (times[-1] - times[0])


def share_in_passes(folder: Path) -> float:
    """Of the time, in forward and backward passes. Unlike a step rate, it does not move with the processor's speed."""
    first, *rest = steps_of(folder)
    return sum(passes for *_, passes in rest) / (rest[-1][0] - first[0])


def start(lab: Lab, data: Path, seed: int, seconds: float) -> tuple[list[Path], list[Any]]:
    """Once both have loaded the model. The first joins first, and so sets the job."""
    folders, processes = [lab.folder / f"batch-{size}" for size in BATCH_SIZES], []
    for folder, size in zip(folders, BATCH_SIZES, strict=True):
        call = f"from benchmarks.finetune import *; machine(*map(Path, sys.argv[1:]), {size}, {seed}, {seconds})"
        processes.append(lab.start(folder.name, *lab.host(MEGABITS).prefix, sys.executable, "-c", call, data, folder))
    wait_until(lambda: all(folder.with_suffix(".ready").exists() for folder in folders), "the machines to load", 600)
    for folder in folders:
        folder.with_suffix(".go").touch()
        wait_until(lambda: seconds or (lab.folder / "center" / "config.yaml").exists(), "the job")
    return folders, processes


def measure(data: Path, folder: Path, seed: int) -> dict[str, Any]:
    with Lab(folder / "together") as lab:
        center = lab.python("center", "easgd.center", "--listen", CENTER, "--dir", lab.folder / "center")
        together, (survivor, victim) = start(lab, data, seed, 0)
        wait_until(lambda: any(done >= 0.5 for _, done, _ in steps_of(together[0])), "half of the job", PATIENCE)
        victim.kill()
        # The survivor must not gain from an idle neighbour, which the machines that train alone do not have.
        lab.start("neighbour", sys.executable, "-c", BUSY)
        killed_at = steps_of(together[1])[-1][0]
        if survivor.wait(PATIENCE) or center.wait(PATIENCE):
            raise SystemExit(f"the job failed; see {lab.folder}")
    ours = json.loads(together[0].with_suffix(".json").read_bytes())
    summary = json.loads((lab.folder / "center" / "summary.json").read_bytes())
    with Lab(folder / "alone") as lab:
        alone, processes = start(lab, data, seed, ours["seconds"])
        if any(process.wait(PATIENCE) for process in processes):
            raise SystemExit(f"a machine failed; see {lab.folder}")
    rates = (step_rate(a, killed_at) / step_rate(b, killed_at) for a, b in zip(together, alone, strict=True))
    both = together + alone
    return {
        "together": ours | {"killed_after_seconds": round(killed_at, 1), "summary": summary},
        "alone": {path.name: json.loads(path.with_suffix(".json").read_bytes()) for path in alone},
        "step_rate_against_alone": {path.name: round(rate, 3) for path, rate in zip(alone, rates, strict=True)},
        "share_in_passes": {f"{path.parent.name}/{path.name}": round(share_in_passes(path), 4) for path in both},
    }


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks.finetune", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds the public data sets")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    if "HF_HUB_OFFLINE" not in os.environ:  # the hosts reach only each other
        snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*")
        os.environ |= {"HF_HUB_OFFLINE": "1", "EASGD_TOKEN": secrets.token_urlsafe()}
    isolate("benchmarks.finetune")
    shutil.rmtree(folder := REPOSITORY / "outputs" / "finetune", ignore_errors=True)
    figures = measure(arguments.data.resolve() / "banking77", folder, arguments.seed)
    keep_figures("finetune", {f"seed {arguments.seed}": {"model": MODEL, "megabits": MEGABITS} | figures})


if __name__ == "__main__":
    main()
