"""`+experiment=lora`: its files, its loss and its export."""

import csv
import json
import signal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from easgd.data import chats
from easgd.data.readers.examples import ExampleFiles
from easgd.tasks.lora import AdapterConfig, LoRA
from easgd.util.errors import UsageError
from support import hub, runs
from support.centers import Center, Proxy
from support.processes import command, wait_until

PAIRS = [(f"Say {number}, é", "yes") for number in range(100)]
TOKENIZER = hub.tokenizer()


def chat(*texts):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]


def write_lines(path, records, encoding="utf-8"):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding)
    return path


def task_of(base, path, max_length=1024, **options):
    return LoRA(AdapterConfig(str(base), max_length=max_length), ExampleFiles(train=str(path), **options))


def everything(task, split="train"):
    return task.batch(split, torch.arange(task.size(split)))


@given(st.lists(st.text("asitn é\n", min_size=1).map(str.strip).filter(bool), min_size=2, max_size=6), st.booleans())
def test_only_answers_and_their_ends_are_learned(texts, has_template):
    TOKENIZER.chat_template = hub.TEMPLATE if has_template else None
    ids, learned = chats.tokenise(TOKENIZER, chat(*texts))
    assert TOKENIZER.decode(ids) == chats.render(TOKENIZER, chat(*texts))
    answers = TOKENIZER.decode([token for token, is_learned in zip(ids, learned, strict=True) if is_learned])
    assert answers == "".join(f"{text}</s>" for text in texts[1::2])


def test_the_same_examples_give_the_same_rows_however_they_are_saved(base, tmp_path):
    clean = task_of(base, write_lines(tmp_path / "a.jsonl", [{"messages": chat(*pair)} for pair in PAIRS]))
    shared = [{"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]} for q, a in PAIRS]
    (tmp_path / "d.json").write_text(json.dumps([{"instruction": q, "input": "", "output": a} for q, a in PAIRS]))
    with (tmp_path / "e.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([("Ask", "Reply"), *((f" {q}", a) for q, a in PAIRS)])
    for other in (
        task_of(base, write_lines(tmp_path / "b.jsonl", shared, "utf-16")),
        task_of(base, write_lines(tmp_path / "c.jsonl", [{"prompt": q, "completion": a} for q, a in PAIRS])),
        task_of(base, tmp_path / "d.json"),
        task_of(base, tmp_path / "e.csv", prompt_column="Ask", completion_column="reply"),
    ):
        assert other.fingerprint() == clean.fingerprint()
        torch.testing.assert_close(everything(other), everything(clean))
    assert [clean.size(split) for split in ("train", "val", "test")] == [90, 5, 5]
    assert {TOKENIZER.decode(targets[targets >= 0]) for targets in everything(clean)[1]} == {"yes</s>"}


def test_a_text_is_learned_whole_and_its_end_is_held_out(base, tmp_path):
    (tmp_path / "book.txt").write_text(text := " ".join(map(str, range(500))))
    task = task_of(base, tmp_path / "book.txt", max_length=32)
    targets = torch.cat([everything(task, split)[1].flatten() for split in ("train", "val", "test")])
    assert TOKENIZER.decode(targets[targets >= 0]) == text[1:] + "</s>"


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": chat("Hi")}, "row 3: no answer"),
        ({"messages": "Hi"}, "row 3: its messages are a text"),
        ({"text": "Hi"}, "row 3: it has no list"),
        ({"messages": ["Hi", "Hello"]}, "row 3: message 1 is not a record"),
        ({"messages": [*chat("Hi"), {"role": "asistant", "content": "Hello"}]}, "row 3: message 2 has the role"),
        ({"messages": chat("Hi", None)}, "row 3: message 2 has no text"),
        ({"prompt": "Hi"}, "no text for the completion at row 3"),
    ],
)
def test_a_malformed_row_is_named_by_its_number(base, tmp_path, record, cause):
    good = {"prompt": "Hi", "completion": "Hello"} if "prompt" in record else {"messages": chat("Hi", "Hello")}
    with pytest.raises(UsageError, match=cause):
        task_of(base, write_lines(tmp_path / "rows.jsonl", [good, good, record, good]))


def test_rows_that_are_too_long_are_reported(base, tmp_path, caplog):
    records = [{"messages": chat(*pair)} for pair in [("Hi", "Hello"), ("x" * 99, "y"), ("Hi", "y" * 99)]]
    assert task_of(base, write_lines(tmp_path / "rows.jsonl", records), max_length=40).size("train") == 2
    assert "row 2, have no answer" in caplog.text and "row 3, are cut short" in caplog.text


@pytest.mark.e2e
def test_unlike_workers_send_only_the_adapter_and_count_every_byte(base, tmp_path):
    path = write_lines(tmp_path / "pairs.jsonl", [{"prompt": q, "completion": a} for q, a in PAIRS])
    center = Center(tmp_path / "center", "--linger", 600)
    job = ["+experiment=lora", f"model.name={base}", f"data.train={path}", "optimizer.lr=0.02", "train.epochs=30"]
    with Proxy(center) as link:
        job += ["exchange=server", f"exchange.address={link.address}", f"run.dir={tmp_path / 'workers'}"]
        first = command("easgd.train", *job, "train.batch_size=8")
        wait_until(lambda: center.status()["seeded"] or not first.running, "the job")
        first.signal(signal.SIGSTOP)  # or it might do the whole job alone
        second = command("easgd.train", *job, "train.batch_size=5", "train.accumulate=3")
        wait_until(lambda: len(center.status()["workers"]) == 2 or not second.running, "the second worker")
        first.signal(signal.SIGCONT)
        assert (first.wait(), second.wait()) == (0, 0), first.output + second.output
    summary = runs.summary(center.folder)
    assert summary["samples"] == 30 * 90 and 0.8 * link.bytes_up < summary["bytes_sent"] <= link.bytes_up
    for files in ((center.folder / "model").iterdir(), (tmp_path / "workers").rglob("last.pt")):
        assert all(b"embed_tokens.weight" not in file.read_bytes() for file in files)
    assert hub.load_adapter(base, center.folder / "model")
    sampler = command("easgd.sample", center.folder, "--prompt", "Say 7, é", "--temperature", 0.01)
    assert sampler.wait() == 0 and sampler.output == "yes\n"
