"""A LoRA fine-tune with Hugging Face's `Trainer`, shared by any number of machines. Only two lines are easgd's.

It teaches a small language model to name the topic of a bank customer's message. To run it on two machines:

    easgd launch --hosts local,attic --include data/banking77 -- examples/with_trainer.py data/banking77
"""

import csv
import random
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    HfArgumentParser,
    TrainingArguments,
)

from easgd.hf import ElasticTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT_ROWS = 200


def read(path: Path, tokenizer: Any) -> list[dict[str, list[int]]]:
    """In a fixed random order, with the loss on the topic only."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    random.Random(0).shuffle(rows)
    prompts = tokenizer([f"{row['text'].strip()}\nTopic:" for row in rows])["input_ids"]
    answers = tokenizer([f" {row['category'].replace('_', ' ')}{tokenizer.eos_token}" for row in rows])["input_ids"]
    return [{"input_ids": p + a, "labels": [-100] * len(p) + a} for p, a in zip(prompts, answers, strict=True)]


def ingredients(data: Path) -> dict[str, Any]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    return {
        "model": get_peft_model(
            base, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
        ),
        "data_collator": DataCollatorForSeq2Seq(tokenizer),
        "train_dataset": read(data / "train.csv", tokenizer),
        "eval_dataset": read(data / "test.csv", tokenizer)[:HELD_OUT_ROWS],
    }


def main() -> None:
    parser = HfArgumentParser(TrainingArguments)
    parser.add_argument("data", type=Path, help="the folder with Banking77's train.csv and test.csv")
    parser.add_argument("--server", help="a center's HOST:PORT, if neither easgd launch nor torchrun starts this")
    parser.set_defaults(learning_rate=1e-3, num_train_epochs=1, warmup_steps=0.05, logging_steps=10)
    args, own = parser.parse_args_into_dataclasses()

    trainer = ElasticTrainer(args=args, **ingredients(own.data), elastic={"server": own.server})
    trainer.train()
    print(trainer.evaluate())
    trainer.save_model()


if __name__ == "__main__":
    main()
