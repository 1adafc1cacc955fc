"""The peak memory of a short LoRA job, from an empty cache, as its file of chats grows tenfold.

python -m benchmarks.data_memory --data FOLDER
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path

import transformers

from benchmarks.lab import keep_figures

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = (20_000, 200_000)


def write_chats(path: Path, banking77: Path, rows: int) -> None:
    with banking77.open(encoding="utf-8", newline="") as source, path.open("w", encoding="utf-8") as out:
        for number, (question, topic) in enumerate(islice(cycle(list(csv.reader(source))[1:]), rows)):
            messages = [{"role": "user", "content": f"{number}: {question}"}, {"role": "assistant", "content": topic}]
            print(json.dumps({"messages": messages}), file=out)


def measure(folder: Path, banking77: Path, rows: int) -> dict[str, float]:
    write_chats(folder / "train.jsonl", banking77, rows)
    job = ["+experiment=lora", "model.name=base", "data.train=train.jsonl", "data.val=few.jsonl", "data.test=few.jsonl"]
    command = [sys.executable, "-m", "easgd.train", *job, "train.steps=20", "train.batch_size=1", "eval.batch_size=1"]
    environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
    process = subprocess.Popen([*command, f"run.dir=run-{rows}"], cwd=folder, env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("the job failed")
    return {
        "rows": rows,
        "file_mb": round((folder / "train.jsonl").stat().st_size / 1e6, 1),
        "peak_mb": round(usage.ru_maxrss * 1024 / 1e6),
        "processor_seconds": round(usage.ru_utime + usage.ru_stime),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that has banking77/")
    banking77 = parser.parse_args().data / "banking77" / "train.csv"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # A real tokenizer and template on a tiny network with tiny batches, whose own memory then hides little.
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        tokenizer.save_pretrained(folder / "base")
        config = transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes)
        transformers.LlamaForCausalLM(config).save_pretrained(folder / "base")
        write_chats(folder / "few.jsonl", banking77.with_name("test.csv"), 8)
        keep_figures("data_memory", {"tokenizer": MODEL, "runs": [measure(folder, banking77, rows) for rows in ROWS]})


if __name__ == "__main__":
    main()
