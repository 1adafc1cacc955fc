"""`easgd.train exchange=server`, with the center hosted in the job or standing alone."""

import shutil
import signal
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

from support import runs
from support.centers import Center
from support.processes import torchrun, wait_until
from support.toy import together

HOSTED = "exchange=server"
SLOW = {"step_seconds": 0.02}


def assert_done(folder, epochs, workers=None):
    summary = runs.summary(folder)
    assert summary["status"] == "completed" and summary["metrics"]["test"]["accuracy"] > 0.8
    assert summary["samples"] == 240 * epochs and summary["metrics"]["val"]["rows"] == 101
    assert "0.weight" in load_file(folder / "model" / "model.safetensors")
    assert workers in (None, summary["workers"])


def times_trained(folders):
    """How often the least trained row was trained on, by workers in any of those folders."""
    seen = Counter(
        row for folder in folders for rank in range(9) for rows in runs.rows_seen(folder, rank) for row in rows
    )
    return min(seen[row] for row in range(240))


@pytest.mark.e2e
@pytest.mark.parametrize("workers", [1, 3])
def test_a_job_hosts_its_own_center(tmp_path, workers):
    folder = tmp_path / "run"
    assert "easgd dashboard" in runs.train(folder, HOSTED, workers=workers, faults=together(workers, 5), **SLOW)
    assert_done(folder, epochs=4, workers=workers)
    assert times_trained([folder]) == 4
    assert all(runs.curves(folder, f"worker-{rank}")["worker/loss"] for rank in range(workers))
    assert len(runs.curves(folder, "center")["center/val_accuracy"]) >= 2
    assert {"model", "optimizer", "center"} <= set(runs.checkpoint(folder))


@pytest.mark.e2e
def test_a_hosted_job_stops_on_a_signal_resumes_and_can_be_extended(tmp_path):
    folder = tmp_path / "run"
    ranks = runs.start(folder, HOSTED, faults=[[0, 25, "terminate"], *together(2, 24)], step_seconds=[0.02, 0.1])
    assert [rank.wait() for rank in ranks] == [143, 143] and runs.summary(folder)["status"] == "interrupted"
    runs.train(folder, HOSTED)
    assert_done(folder, epochs=4)
    assert runs.summary(folder)["resumed_from_step"] > 10
    shutil.rmtree(folder / "model")
    runs.train(folder, HOSTED)
    assert_done(folder, epochs=4)
    runs.train(folder, HOSTED, "train.epochs=6")
    assert_done(folder, epochs=6)
    assert all("the data differs" in output for output in runs.fail(folder, HOSTED, "task.data_seed=1"))


def test_a_hosted_centers_links_may_stay_idle_for_longer_than_the_timeout(tmp_path):
    runs.train(tmp_path / "run", HOSTED, "exchange.timeout=8", "easgd.tau=1000", "train.epochs=1", step_seconds=0.7)
    assert runs.summary(tmp_path / "run")["status"] == "completed"


@pytest.mark.e2e
def test_a_hosted_job_goes_on_past_a_frozen_rank(tmp_path):
    folder = tmp_path / "run"
    ranks = runs.start(folder, HOSTED, "exchange.lost_after=2", workers=3, faults=[[2, 3, "freeze"]], **SLOW)
    assert [rank.wait() for rank in ranks[:2]] == [0, 0]
    assert_done(folder, epochs=4)


@pytest.mark.e2e
def test_torchrun_restarts_a_hosted_job_when_a_rank_or_the_host_dies(tmp_path):
    folder, faults = tmp_path / "run", [[1, 20, "kill"], [0, 35, "kill"]]
    launch = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=3"]
    job = ["-m", "easgd.train", *runs.TOY, HOSTED, "train.epochs=8", f"run.dir={folder}"]
    launcher = torchrun(*launch, *job, env=runs.toy_environment(folder, faults, **SLOW))
    assert launcher.wait() == 0, launcher.output
    assert_done(folder, epochs=8)
    assert runs.summary(folder)["resumed_from_step"] > 0 and len(list(tmp_path.glob("*/fault-*"))) == 2


@pytest.mark.e2e
def test_identical_commands_do_not_collide_and_wait_for_a_center_that_starts_later(tmp_path):
    center, folder = Center(tmp_path / "center", start=False), tmp_path / "workers"
    workers = [center.train(folder, rank=rank, faults=together(2, 5)) for rank in range(2)]
    wait_until(lambda: all("Cannot reach" in worker.output for worker in workers), "the workers to wait")
    center.start()
    assert [worker.wait() for worker in workers] == [0, 0] and center.process.wait() == 0
    assert_done(center.folder, epochs=4, workers=2)
    names = [path.name for path in (folder / "workers").iterdir()]
    assert len(names) == 2 and all(runs.curves(center.folder, f"worker-{name}")["worker/loss"] for name in names)


@pytest.mark.e2e
def test_workers_come_and_go_and_a_late_one_takes_the_jobs_rate_and_budget(tmp_path):
    center, folders = Center(tmp_path / "center", "--lost-after", 2), [tmp_path / name for name in ("a", "b", "c")]
    killed = center.train(folders[0], "train.epochs=10", faults=[[0, 100, "kill"]], **SLOW)
    assert killed.wait() == -signal.SIGKILL
    wait_until(lambda: not center.status()["live_workers"], "the center to miss it")
    leaver = center.train(folders[1], "train.epochs=10", faults=[[0, 60, "terminate"]], **SLOW)
    assert leaver.wait() == 143 and "has left the job" in leaver.output
    late = center.train(folders[2], "train.epochs=1", "optimizer.lr=5", "exchange.worker_id=late")
    assert late.wait() == 0 and "optimizer.lr=5.0 is ignored: the job's is 0.02" in late.output
    assert_done(center.folder, epochs=10)
    assert times_trained(folders) >= 10
    assert 0.005 < runs.curves(center.folder, "worker-late")["worker/learning_rate"][0][1] < 0.019


@pytest.mark.e2e
def test_a_job_outlives_its_centers_crash(tmp_path):
    center, folder = Center(tmp_path / "center", "--snapshot-every", 0.3), tmp_path / "workers"
    toy = {"step_seconds": 0.03, "faults": together(2, 5)}
    workers = [center.train(folder, "train.epochs=12", rank=rank, **toy) for rank in range(2)]
    wait_until(lambda: center.snapshot()["job"]["ledger"]["totals"]["steps"] > 30, "a snapshot of some progress")
    center.stop(signal.SIGKILL)
    steps = len(runs.rows_seen(folder, 0))
    wait_until(lambda: len(runs.rows_seen(folder, 0)) > steps + 80, "training to go on past its lease")
    center.start()
    assert [worker.wait() for worker in workers] == [0, 0] and center.process.wait() == 0
    summary = runs.summary(center.folder)
    assert summary["status"] == "completed" and summary["resumed_from_step"] > 30
    assert summary["metrics"]["test"]["accuracy"] > 0.8 and "has restarted" in workers[0].output
    steps = [step for step, _ in runs.curves(center.folder, "center")["center/val_loss"]]
    assert steps == sorted(steps)


@pytest.mark.e2e
def test_past_the_outage_limit_a_worker_saves_and_exits_and_later_seeds_a_new_center(tmp_path):
    center = Center(tmp_path / "center")
    folder = tmp_path / "worker"
    worker = center.train(folder, "train.epochs=12", "exchange.timeout=2", **SLOW)
    wait_until(lambda: center.progress() > 0.3, "the job to get under way")
    center.stop(signal.SIGKILL)
    assert worker.wait() == 1 and "out of reach" in worker.output and "saved a checkpoint" in worker.output
    (own,) = (folder / "workers").iterdir()
    # It may give up within a step, which is then lost, or between two.
    assert len(runs.rows_seen(folder, 0)) - runs.checkpoint(own)["step"] in (0, 1)
    known = runs.checkpoint(own)["membership"]["past"]["trained"]["steps"]
    shutil.rmtree(center.folder)
    center.start()
    assert center.train(folder, "train.epochs=12").wait() == 0
    assert_done(center.folder, epochs=12)
    assert runs.summary(center.folder)["resumed_from_step"] == known > 0


@pytest.mark.parametrize(
    ("change", "difference"), [("task.data_seed=1", "the data differs"), ("model.width=9", "model.width is 9 in this")]
)
def test_a_worker_of_another_job_is_refused(tmp_path, change, difference):
    center = Center(tmp_path / "center")
    first = center.train(tmp_path / "a", "train.epochs=1000", **SLOW)
    wait_until(center.progress, "the job to start")
    stranger = center.train(tmp_path / "b", change)
    assert stranger.wait() == 1 and difference in stranger.output and first.running


def test_a_hosted_job_stops_early(tmp_path):
    runs.train(tmp_path / "early", HOSTED, "train.epochs=500", "eval.patience=2", "optimizer.lr=0.3")
    assert runs.summary(tmp_path / "early")["status"] == "stopped_early"


def test_a_hosted_job_needs_no_validation_rows(tmp_path):
    runs.train(tmp_path / "run", HOSTED, "task.val_rows=0", workers=1)
    assert runs.summary(tmp_path / "run")["samples"] == 960


@pytest.mark.e2e
def test_a_center_whose_job_has_stalled_exits_with_the_reason(tmp_path):
    center = Center(tmp_path / "center", "--stall", 2)
    center.train(tmp_path / "worker", step_seconds=600)
    assert center.process.wait() == 1 and runs.summary(center.folder)["status"] == "failed"
    assert "no worker has trained, evaluated or transferred anything for 2 s" in center.process.output


STREAMING = "easgd.rule=streaming", "easgd.tau=auto"


def note_a_step_of_fixed_length(poll, seconds):
    """Rank 1 counts as four times slower, however busy the machine is."""
    poll._own_steps.append((0.125, 0.5)[poll._worker])


@pytest.mark.e2e
def test_over_the_allreduce_a_faster_rank_trains_on_more_and_a_stopped_run_resumes(tmp_path, constants):
    constants["easgd.training.jobs.poll.Poll.note_own_step"] = note_a_step_of_fixed_length

    def start():
        ranks = runs.start(tmp_path / "run", *STREAMING, "train.epochs=8", faults=faults)
        return [rank.wait() for rank in ranks]

    faults = [[0, 20, "terminate"]]
    assert all(start()) and start() == [0, 0]
    fast, slow = (runs.rows_seen(tmp_path / "run", rank) for rank in range(2))
    assert 3 * len(slow) < len(fast) <= 4 * len(slow) and len(fast) + len(slow) in (240, 241)
    centers = [runs.checkpoint(tmp_path / "run", path.name)["center"] for path in tmp_path.glob("run/*/*final*")]
    torch.testing.assert_close(
        *({k: v for k, v in c.items() if v.is_floating_point()} for c in centers), rtol=0, atol=0
    )
    assert runs.summary(tmp_path / "run")["metrics"]["test"]["accuracy"] > 0.9
