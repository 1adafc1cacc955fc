"""Runs that are killed, damaged or changed, and then started again."""

import shutil
import signal
import subprocess
import time

import pytest
import torch

from support import runs
from support.processes import scratch_folder, wait_until
from support.shared import once


def killed_at_25(tmp_path, *overrides, workers=2, own_disks=False):
    """Leaves such a run in `tmp_path`. It is a copy of one that all tests share."""

    def kill():
        folder = scratch_folder()
        options = {"workers": workers, "per_rank": on_own_disk(folder) if own_disks else None}
        runs.fail(folder / "run", *overrides, faults=[[0, 25, "kill"]], **options)
        return folder

    original = once(("killed", overrides, workers, own_disks), kill)
    subprocess.run(["cp", "-a", f"{original}/.", tmp_path], check=True, timeout=60)  # last.pt must stay a hard link


@pytest.mark.parametrize(
    ("fault", "resumed_from"),
    [
        ([0, 3, "kill"], 0),
        pytest.param([1, 26, "kill"], 20, marks=pytest.mark.e2e),  # one step after an exchange began
        ([1, 5, "kill-while-writing"], 0),
        ([0, 16, "kill-while-writing"], 10),
        ([1, 5, "kill-before-renaming"], 10),
        ([0, 25, "kill-before-renaming"], 30),
        ([1, 60, "kill"], 50),
        ([1, 60, "kill-before-the-last-renaming"], 60),
    ],
)
def test_a_killed_run_ends_at_the_same_center_bit_for_bit(tmp_path, unbroken, fault, resumed_from):
    folder = tmp_path / "run"
    outputs = runs.fail(folder, faults=[fault])
    assert "lost contact with another rank" in outputs[1 - fault[0]]
    before = len(runs.rows_seen(folder, 1))
    runs.train(folder)
    runs.assert_same_center(folder, unbroken)
    summary = runs.summary(folder)
    assert (summary["resumed_from_step"], summary["samples"]) == (resumed_from, 960)
    assert summary["metrics"] == runs.summary(unbroken)["metrics"]
    assert runs.rows_seen(folder, 1)[before:] == runs.rows_seen(unbroken, 1)[resumed_from:]
    assert not [path.name for path in (folder / "checkpoints").iterdir() if path.suffix != ".pt"]
    assert runs.checkpoint(folder)["tally"] == {"batches": 60}


def test_kills_at_arbitrary_moments_change_nothing(tmp_path, unbroken):
    folder = tmp_path / "run"
    for attempt in range(5):
        seen = len(runs.rows_seen(folder, 0))
        at_the_latest = [[attempt % 2, 10, "freeze"]] * (attempt + 1)  # or a late kill would find the run finished
        ranks = runs.start(folder, "checkpoint.every_steps=1", faults=at_the_latest, step_seconds=0.03)
        wait_until(lambda seen=seen: len(runs.rows_seen(folder, 0)) >= seen + 3, "three more steps")
        time.sleep(0.011 * attempt)
        ranks[attempt % 2].signal(signal.SIGKILL)
        assert all(rank.wait() for rank in ranks)
    runs.train(folder)
    runs.assert_same_center(folder, unbroken)


def test_an_encoded_run_with_an_automatic_tau_resumes_on_fewer_workers(tmp_path):
    settings = ["easgd.wire=int8", "easgd.tau=auto", "train.epochs=4"]
    runs.fail(tmp_path / "run", *settings, workers=3, faults=[[0, 25, "kill"]])
    runs.train(tmp_path / "run", *settings)
    summary = runs.summary(tmp_path / "run")
    assert summary["resumed_from_step"] == 20 and summary["metrics"]["test"]["accuracy"] > 0.8


def test_curves_do_not_double_back(tmp_path):
    folder = tmp_path / "run"
    runs.fail(folder, "checkpoint.every_steps=20", faults=[[0, 38, "kill"]])
    assert runs.curves(folder, "worker-0")["worker/loss"][-1][0] == 35
    runs.train(folder)
    assert [step for step, _ in runs.curves(folder, "worker-0")["worker/loss"]] == list(range(5, 61, 5))
    assert [step for step, _ in runs.curves(folder, "center")["center/val_loss"]] == [15, 30, 45, 60]


def truncate(path):
    path.write_bytes(path.read_bytes()[:2000])


def flip_a_weight(path):
    weight = torch.load(path, weights_only=True)["center"]["0.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weight, bytes([weight[0] ^ 1]) + weight[1:]))


@pytest.mark.parametrize(
    ("damage", "name"), [(truncate, "last.pt"), (truncate, "step-00000020.rank1.pt"), (flip_a_weight, "last.pt")]
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before_and_that_is_said(tmp_path, unbroken, damage, name):
    folder = tmp_path / "run"
    killed_at_25(tmp_path)
    damage(folder / "checkpoints" / name)
    assert "step 20 is incomplete; using the one of step 10" in runs.train(folder)
    runs.assert_same_center(folder, unbroken)


def test_when_every_checkpoint_is_damaged_nothing_is_overwritten(tmp_path):
    folder = tmp_path / "run"
    killed_at_25(tmp_path)
    for path in (folder / "checkpoints").glob("step-*"):
        truncate(path)
    assert all("every checkpoint" in output for output in runs.fail(folder))


def test_a_full_disk_loses_no_checkpoint_and_does_not_end_the_run(tmp_path, unbroken):
    folder = tmp_path / "run"
    outputs = runs.fail(folder, faults=[[1, 25, "fill-the-disk"], [0, 55, "kill"]])
    assert "No checkpoint at step 50" in outputs[0] and "rank 1 could not write" in outputs[0]
    assert sorted(path.name for path in (folder / "checkpoints").glob("*step*")) == [
        f"step-000000{step}{rank}.pt" for step in (10, 20) for rank in ("", ".rank1")
    ]
    runs.train(folder)
    runs.assert_same_center(folder, unbroken)


@pytest.mark.parametrize("workers", [2, 6])
def test_a_run_saved_by_four_workers_resumes_on_another_number(tmp_path, workers):
    folder, longer = tmp_path / "run", ["train.epochs=3.5", "checkpoint.keep=100"]
    killed_at_25(tmp_path, *longer, workers=4)
    saved = runs.checkpoint(folder)
    runs.train(folder, *longer, "checkpoint.every_steps=21", "optimizer.lr=1e-30", workers=workers)
    assert runs.summary(folder)["resumed_from_step"] == 20 and runs.summary(folder)["workers"] == workers

    # Step 21 began with an exchange, and at this rate nothing else moved a weight.
    def weight(step, rank, entry):
        return runs.checkpoint(folder, f"step-000000{step}{f'.rank{rank}' if rank else ''}.pt")[entry]["0.weight"]

    center, alpha = saved["center"]["0.weight"], 0.9 / workers
    gaps = [weight(20, rank, "model") - center if rank < 4 else 0 for rank in range(workers)]
    torch.testing.assert_close(weight(21, 0, "center"), center + alpha * sum(gaps))
    for rank, gap in enumerate(gaps):
        torch.testing.assert_close(weight(21, rank, "model"), center + (1 - alpha) * gap)


def on_own_disk(tmp_path):
    return lambda rank: [f"run.dir={tmp_path / f'node-{rank}'}"]


def test_nodes_that_share_no_disk_resume_at_one_step(tmp_path, unbroken):
    killed_at_25(tmp_path, own_disks=True)
    (tmp_path / "node-1" / "checkpoints" / "step-00000020.rank1.pt").unlink()
    runs.train(tmp_path / "run", per_rank=on_own_disk(tmp_path))
    assert runs.summary(tmp_path / "node-0")["resumed_from_step"] == 10
    runs.assert_same_center(tmp_path / "node-0", unbroken)


@pytest.mark.parametrize("replaced", [0, 1])
def test_a_node_with_an_empty_disk_starts_from_the_others_center(tmp_path, replaced):
    killed_at_25(tmp_path, own_disks=True)
    shutil.rmtree(tmp_path / f"node-{replaced}")
    runs.train(tmp_path / "run", per_rank=on_own_disk(tmp_path))
    summary = runs.summary(tmp_path / "node-0")
    assert (summary["resumed_from_step"], summary["steps"]) == (20, 60)


def test_last_pt_alone_is_enough(tmp_path):
    killed_at_25(tmp_path)
    (tmp_path / "moved" / "checkpoints").mkdir(parents=True)
    shutil.copy(tmp_path / "run" / "checkpoints" / "last.pt", tmp_path / "moved" / "checkpoints")
    runs.train(tmp_path / "moved")
    assert runs.summary(tmp_path / "moved")["resumed_from_step"] == 20


def contents(folder):
    return {
        path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix not in (".log", ".lock")
    }


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("task.data_seed=1", "the data differs"),
        ("model.width=9", "model.width is 9 in this run but 8 in the checkpoint"),
        ("optimizer.name=sgd", "optimizer.name is sgd"),
    ],
)
def test_resuming_after_a_change_is_refused_and_nothing_is_overwritten(tmp_path, unbroken, change, cause):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    before = contents(folder)
    assert all(cause in output for output in runs.fail(folder, change))
    assert contents(folder) == before


def test_a_finished_run_is_left_as_it_is_and_more_epochs_extend_it(tmp_path, unbroken):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    shutil.rmtree(folder / "model")
    assert "already finished" in runs.train(folder, workers=1) and runs.summary(folder)["workers"] == 2
    runs.assert_same_center(folder, unbroken)
    assert (folder / "model" / "model.safetensors").read_bytes() == (
        unbroken / "model" / "model.safetensors"
    ).read_bytes()
    assert "train.epochs is 5.0 from here on" in runs.train(folder, "train.epochs=5")
    assert (runs.summary(folder)["resumed_from_step"], runs.summary(folder)["steps"]) == (60, 75)


def test_a_second_job_in_one_folder_is_refused(tmp_path, constants):
    constants["easgd.training.run.LOCK_WAIT_SECONDS"] = 0.1
    folder = tmp_path / "run"
    first = runs.start(folder, "train.epochs=1000", step_seconds=0.05)
    wait_until(lambda: runs.rows_seen(folder, 0), "the first job to start")
    assert all("another job is running" in output for output in runs.fail(folder, workers=3))
    assert all(rank.running for rank in first) and "epochs: 1000" in (folder / "config.yaml").read_text()


def test_a_signal_to_one_rank_stops_all_at_one_step_and_the_run_resumes_exactly(tmp_path, unbroken):
    folder = tmp_path / "run"
    ranks = runs.start(folder, "checkpoint.every_steps=null", faults=[[1, 5, "terminate"]])
    assert [rank.wait() for rank in ranks] == [143, 143]
    assert runs.summary(folder)["status"] == "interrupted" and "again to resume" in ranks[0].output
    assert 5 <= runs.checkpoint(folder)["step"] == len(runs.rows_seen(folder, 1)) < 60
    runs.train(folder)
    runs.assert_same_center(folder, unbroken)


def test_slow_steps_are_saved_by_the_clock(tmp_path):
    folder = tmp_path / "run"
    runs.start(
        folder, "checkpoint.every_steps=null", "checkpoint.every_seconds=0.2", "train.epochs=1000", step_seconds=0.2
    )
    wait_until((folder / "checkpoints" / "last.pt").exists, "a checkpoint")


def test_a_frozen_rank_is_an_error_within_the_timeout(tmp_path):
    ranks = runs.start(tmp_path / "run", "exchange.timeout=5", faults=[[1, 5, "freeze"]])
    assert ranks[0].wait() == 1 and "has not kept up for 5 s" in ranks[0].output
    assert runs.summary(tmp_path / "run")["status"] == "failed"
