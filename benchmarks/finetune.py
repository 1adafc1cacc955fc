"""One `Trainer` script on real pretrained models: two equal machines that share its job, against one machine.

Each step's passes are padded to a fixed time, so that the figures do not move with the processor's speed. Run it again
to go on where it stopped.
"""

import argparse
import csv
import json
import os
import random
import re
import secrets
import shutil
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    DataCollatorWithPadding,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

from benchmarks.lab import HUB, REPOSITORY, RESULTS, Lab, isolate, keep_figures, wait_until
from benchmarks.quality.report import length_to_reach
from easgd.hf import ElasticTrainer

CENTER = f"{HUB}:29600"
MEGABITS = 20
MAX_WORDS = 12
"""Longer messages are left out, so that one CPU core can take a step in under a second."""
PATIENCE = 3600


@dataclass(frozen=True)
class FineTune:
    model: str
    rate: float
    batch_size: int
    steps: int
    held_out_rows: int
    step_seconds: float
    has_lora: bool = True


FINE_TUNES = {
    "encoder": FineTune("sentence-transformers/all-MiniLM-L6-v2", 5e-4, 8, 600, 1000, 0.2),
    "encoder-high": FineTune("sentence-transformers/all-MiniLM-L6-v2", 3e-3, 8, 600, 1000, 0.2),
    "encoder-whole": FineTune("sentence-transformers/all-MiniLM-L6-v2", 5e-4, 8, 400, 1000, 0.4, has_lora=False),
    "decoder": FineTune("distilbert/distilgpt2", 2e-4, 4, 300, 200, 0.6),
}


def ingredients(name: str, data: Path) -> dict[str, Any]:
    """On Banking77. The encoder learns the topic with a new head, and the decoder learns to write it."""
    tune = FINE_TUNES[name]
    is_encoder = name.startswith("encoder")
    tokenizer = AutoTokenizer.from_pretrained(tune.model)
    splits = []
    for split in ("train", "test"):
        with (data / f"{split}.csv").open(encoding="utf-8", newline="") as file:
            splits.append([row for row in csv.DictReader(file) if len(row["text"].split()) <= MAX_WORDS])
        random.Random(0).shuffle(splits[-1])
    topics = sorted({row["category"] for row in splits[0]})

    def encode(row: dict[str, str]) -> dict[str, Any]:
        if is_encoder:
            return {"input_ids": tokenizer(row["text"])["input_ids"], "labels": topics.index(row["category"])}
        prompt = tokenizer(f"{row['text'].strip()}\nTopic:")["input_ids"]
        answer = tokenizer(f" {row['category'].replace('_', ' ')}{tokenizer.eos_token}")["input_ids"]
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    if is_encoder:
        base = AutoModelForSequenceClassification.from_pretrained(tune.model, num_labels=len(topics))
        collator = DataCollatorWithPadding(tokenizer)
    else:
        tokenizer.pad_token = tokenizer.eos_token
        base = AutoModelForCausalLM.from_pretrained(tune.model)
        collator = DataCollatorForSeq2Seq(tokenizer)
    task = "SEQ_CLS" if is_encoder else "CAUSAL_LM"
    lora = LoraConfig(task_type=task, r=8, lora_alpha=16, target_modules="all-linear")
    return {
        "model": get_peft_model(base, lora) if tune.has_lora else base,
        "data_collator": collator,
        "train_dataset": [encode(row) for row in splits[0]],
        "eval_dataset": [encode(row) for row in splits[1][: tune.held_out_rows]],
    }


class Padding(TrainerCallback):
    """Makes a step's passes last `seconds`. The optimizer's step and the exchanges come on top."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._debt = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._ends_at = time.monotonic() + self._seconds - self._debt

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        time.sleep(max(0.0, self._ends_at - time.monotonic()))
        self._debt = time.monotonic() - self._ends_at  # what a long batch adds to one step comes off the next


def machine(name: str, data: Path, folder: Path, seed: int, steps: int, server: str | None) -> dict[str, Any]:
    """With a `server` it waits for the other machine. Without one it needs no padding, since only its steps count."""
    set_seed(seed)
    tune = FINE_TUNES[name]
    budget = {"max_steps": steps, "learning_rate": tune.rate, "warmup_steps": 0.05}
    args = TrainingArguments(
        folder, per_device_train_batch_size=tune.batch_size, seed=seed, save_strategy="no", use_cpu=True, **budget
    )
    parts = ingredients(name, data)
    if server:
        trainer = ElasticTrainer(args=args, callbacks=[Padding(tune.step_seconds)], elastic={"server": server}, **parts)
        folder.with_suffix(".ready").touch()
        wait_until((folder.parent / "go").exists, "the start", PATIENCE)
    else:
        trainer = Trainer(args=args, **parts)
    began = time.monotonic()
    trainer.train()
    figures = {"seconds": round(time.monotonic() - began, 1), "steps": trainer.state.global_step} if server else {}
    figures["held_out_loss"] = round(trainer.evaluate()["eval_loss"], 4)
    folder.with_suffix(".json").write_text(json.dumps(figures))
    return figures


def together(name: str, data: Path, folder: Path, seed: int) -> dict[str, Any]:
    """The time is the whole of `train()`, with the joining, the last exchange and the export."""
    shutil.rmtree(folder, ignore_errors=True)
    with Lab(folder) as lab:
        processes = [lab.python("center", "easgd.center", "--listen", CENTER, "--dir", folder / "center")]
        machines = [folder / "first", folder / "second"]
        arguments = f"{name!r}, *map(Path, sys.argv[1:]), {seed}, {FINE_TUNES[name].steps}, {CENTER!r}"
        for own in machines:
            call = f"from benchmarks.finetune import *; machine({arguments})"
            processes.append(lab.start(own.name, *lab.host(MEGABITS).prefix, sys.executable, "-c", call, data, own))
        wait_until(lambda: all(own.with_suffix(".ready").exists() for own in machines), "the machines to load", 600)
        (folder / "go").touch()
        if any(process.wait(PATIENCE) for process in reversed(processes)):
            raise SystemExit(f"the job failed; see {folder}")
    slower = max((json.loads(own.with_suffix(".json").read_bytes()) for own in machines), key=lambda f: f["seconds"])
    return slower | {"summary": json.loads((folder / "center" / "summary.json").read_bytes())}


def measure(name: str, data: Path, seed: int, only: str) -> None:
    tune = FINE_TUNES[name]
    folder = REPOSITORY / "outputs" / "finetune" / name
    key = f"{name}, seed {seed}"
    path = RESULTS / "finetune.json"
    kept = json.loads(path.read_bytes()) if path.exists() else {}
    figures = kept.get(key, asdict(tune) | {"megabits": MEGABITS, "alone": {}})
    for steps in (tune.steps // 2, tune.steps):
        if str(steps) not in figures["alone"] and re.search(only, f"{name}/alone"):
            figures["alone"][str(steps)] = machine(name, data, folder / "alone", seed, steps, None)["held_out_loss"]
            keep_figures("finetune", {key: figures})
    if "together" not in figures and re.search(only, f"{name}/together"):
        figures["together"] = together(name, data, folder / "together", seed)
    if "together" in figures and len(figures["alone"]) > 1:
        curve = {int(steps): loss for steps, loss in figures["alone"].items()}
        steps = length_to_reach(figures["together"]["held_out_loss"], curve)
        figures["steps_alone_to_match"] = round(steps)
        figures["speed_up"] = round(steps * tune.step_seconds / figures["together"]["seconds"], 2)
    keep_figures("finetune", {key: figures})


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks.finetune", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds the public data sets")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", default="", metavar="PATTERN", help="such as encoder, or decoder/together")
    arguments = parser.parse_args()
    if "HF_HUB_OFFLINE" not in os.environ:  # the hosts reach only each other
        for tune in FINE_TUNES.values():
            files = ["*.json", "*.txt", "model.safetensors"]
            snapshot_download(tune.model, allow_patterns=files, ignore_patterns="*/*")
        os.environ |= {"HF_HUB_OFFLINE": "1", "EASGD_TOKEN": secrets.token_urlsafe(), "OMP_NUM_THREADS": "1"}
    isolate("benchmarks.finetune")
    for name in FINE_TUNES:
        measure(name, arguments.data.resolve() / "banking77", arguments.seed, arguments.only)


if __name__ == "__main__":
    main()
