"""A run in which nothing goes wrong, and what it leaves."""

import json
import os
import pty
import sys
import termios
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

from easgd.reporting.summary import Summary
from support import runs
from support.forks import run_python
from support.processes import Child
from support.toy import Toy


def test_the_folder_and_the_summary(unbroken):
    summary = runs.summary(unbroken)
    assert summary["status"] == "completed"
    assert [summary[key] for key in ("workers", "steps", "resumed_from_step", "samples")] == [2, 60, 0, 960]
    assert summary["seconds"] > 0 and summary["bytes_sent"] > 0
    assert summary["metrics"]["test"]["accuracy"] > 0.8
    assert "tau: 4" in (unbroken / "config.yaml").read_text()
    assert all("epoch 1.0" in (unbroken / "logs" / f"rank-{rank}.log").read_text() for rank in (0, 1))
    kept = [f"step-000000{step}{rank}.pt" for step in (50, 60, "60-final") for rank in ("", ".rank1")]
    assert {path.name for path in (unbroken / "checkpoints").iterdir()} == {"best.pt", "last.pt", *kept}


def test_plain_lines_and_a_closing_summary_that_says_what_to_run(unbroken):
    output = (unbroken.parent / "output").read_text()
    assert "samples/s" in output and "left" in output and "\r" not in output
    assert f"easgd dashboard {unbroken}" in output


def on_a_terminal(folder):
    import easgd.train

    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    os.dup2(terminal, 1)
    sys.argv = ["easgd.train", *map(str, runs.TOY), f"run.dir={folder}", "train.epochs=1"]
    assert easgd.train.main() == 0
    return os.read(screen, 1 << 16).decode()


def test_a_terminal_gets_a_bar(tmp_path):
    screen = Child(on_a_terminal, tmp_path / "run").result()
    assert any("% |" in frame and "loss" in frame and "left" in frame for frame in screen.split("\r"))


def test_tensorboard_has_every_workers_curves_and_the_centers(unbroken):
    for worker in ("worker-0", "worker-1"):
        curves = runs.curves(unbroken, worker)
        assert curves.pop("worker/part_of_the_work")[-1][1] == 0.5
        assert set(curves) == {
            *(f"worker/{name}" for name in ("loss", "distance_from_center", "learning_rate", "gradient_norm")),
            *(f"speed/{name}" for name in ("samples_per_second", "bytes_sent", "tau")),
            *(f"ms_per_step/{name}" for name in ("computing", "exchanging", "waiting")),
        }
        assert all(points[-1][0] == 60 and max(value for _, value in points) > 0 for points in curves.values())
    assert [step for step, _ in runs.curves(unbroken, "center")["center/val_accuracy"]] == [15, 30, 45, 60]


def test_the_best_center_is_what_is_saved_exported_and_reported(tmp_path):
    folder = tmp_path / "run"
    runs.train(folder, "optimizer.lr=0.3", "schedule.name=constant", "eval.patience=2", "train.epochs=50")
    summary, best = runs.summary(folder), runs.checkpoint(folder, "best.pt")
    assert summary["status"] == "stopped_early"
    assert summary["best_step"] == best["step"] == summary["steps"] - 30
    assert len(runs.rows_seen(folder, 0)) == len(runs.rows_seen(folder, 1)) == summary["steps"]

    task, exported = Toy({"width": 8}), load_file(folder / "model" / "model.safetensors")
    assert torch.equal(exported["0.weight"], best["center"]["0.weight"])
    assert not torch.equal(exported["0.weight"], best["model"]["0.weight"])
    model = task.build_model().eval()
    model.load_state_dict(exported)
    for split in ("val", "test"):
        rows = task.size(split)
        totals = task.measure(model, task.batch(split, torch.arange(rows)), rows)
        assert summary["metrics"][split]["loss"] == pytest.approx(totals["loss"].item() / rows, rel=1e-5)


def test_every_checkpoint_loads_without_this_package(unbroken):
    script = """
import json, pathlib, sys, torch
sys.modules.update(dict.fromkeys(name for name in sys.modules if name.startswith("easgd")))
torch.serialization.clear_safe_globals()
print(json.dumps([list(torch.load(path, weights_only=True)) for path in pathlib.Path(sys.argv[1]).iterdir()]))
"""
    program = Child(run_python, "-c", script, unbroken / "checkpoints")
    assert program.wait() == 0, program.output
    for keys in json.loads(program.output):
        assert {"format_version", "model", "optimizer", "center", "gradient", "tally"} <= set(keys)


def test_an_epoch_is_one_pass_by_all_workers_and_each_sees_every_class_of_a_sorted_file(unbroken):
    seen = [[row for batch in runs.rows_seen(unbroken, rank) for row in batch] for rank in (0, 1)]
    assert Counter(seen[0] + seen[1]) == dict.fromkeys(range(240), 4)
    assert all({row // 80 for row in rows[:40]} == {0, 1, 2} for rows in seen)


@pytest.mark.parametrize(("workers", "rows"), [(1, 101), (2, 101), (3, 101), (3, 2)])
def test_each_validation_row_is_counted_once(tmp_path, workers, rows):
    runs.train(tmp_path / "run", "train.epochs=0.5", "eval.batch_size=16", f"task.val_rows={rows}", workers=workers)
    assert runs.summary(tmp_path / "run")["metrics"]["val"]["rows"] == rows


def test_without_validation_rows_the_last_center_is_exported(tmp_path):
    runs.train(tmp_path / "run", "task.val_rows=0", workers=1)
    assert list(runs.summary(tmp_path / "run")["metrics"]) == ["test"]
    exported = load_file(tmp_path / "run" / "model" / "model.safetensors")
    torch.testing.assert_close(exported, runs.checkpoint(tmp_path / "run")["center"], rtol=0, atol=0)


@pytest.mark.parametrize(
    "overrides",
    [
        "optimizer.name=sgd optimizer.lr=0.1 train.precision=bf16 gradient.clip=fixed schedule.name=linear",
        "optimizer.name=eamsgd optimizer.lr=0.1 train.precision=fp16 gradient.clip=none schedule.warmup=0.1",
        "train.accumulate=2 train.precision=fp16 optimizer.lr=0.05",
    ],
)
def test_other_optimizers_and_precisions_learn(tmp_path, unbroken, overrides):
    runs.train(tmp_path / "run", *overrides.split())
    summary = runs.summary(tmp_path / "run")
    assert summary["metrics"]["test"]["accuracy"] > 0.8 and summary["samples"] == 960
    assert summary["metrics"]["test"]["loss"] != runs.summary(unbroken)["metrics"]["test"]["loss"]


def test_a_worker_that_turns_nan_is_named_and_the_run_goes_on(tmp_path):
    output = runs.train(tmp_path / "run", faults=[[1, 7, "nan"]])
    assert "rank 1 turned non-finite" in output
    assert runs.summary(tmp_path / "run")["metrics"]["test"]["accuracy"] > 0.8


def test_a_summary_names_a_best_center_only_if_one_was_evaluated():
    summary = Summary("completed", workers=1, steps=8, resumed_from_step=0, samples=8, seconds=1, bytes_sent=0)
    assert "best" not in summary.describe(None)
    summary.metrics = {"val": {"loss": 1.0}}
    assert "The exported center is from step" in summary.describe(None)
