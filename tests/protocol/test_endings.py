"""A job's end, when a disk is full, a figure is misspelt or the center has gone."""

import errno

import pytest
import torch

import easgd
from benchmarks.simulator.network import Route
from easgd.protocol import messages as m
from easgd.protocol.channel import ENDED_TIMEOUT, Channel
from easgd.protocol.links import LinkDownError
from easgd.util.disk import WriteError
from support.simulation import Simulation


def fill_the_disk_of(center):
    return {50: lambda _: setattr(center.disk, "is_full", True)}


def test_a_center_with_a_full_disk_keeps_the_finished_model_until_it_is_saved(world):
    center = world.center
    with pytest.raises(easgd.ExchangeError, match=r"could not write the model.*No space"):
        world.learner("a", faults=fill_the_disk_of(center)).wait()
    world.clock.sleep(3600)
    assert center.keeper.holds_unsaved_weights() and center.disk.export is None
    center.disk.is_full = False
    world.clock.sleep(6)
    assert world.summary.status == "completed" and not center.keeper.holds_unsaved_weights()
    assert "model.safetensors" in center.disk.export


def test_the_workers_of_a_patient_center_wait_for_its_disk():
    with Simulation(disk_patience=300) as world:
        learner = world.learner("a", faults=fill_the_disk_of(world.center))
        world.clock.sleep(200)
        world.center.disk.is_full = False
        assert learner.wait().sampler.summary.succeeded


@pytest.mark.parametrize(
    "failure",
    [OSError(errno.ENOSPC, "No space left"), Exception("Error while serializing: No space left (os error 28)\nmore")],
)
def test_a_worker_that_cannot_write_the_export_says_so_in_a_line_and_another_does_it(world, failure):
    def export(folder):
        raise failure

    with pytest.raises(WriteError, match=r"\A[^\n]*No space left[^\n]*TMPDIR[^\n]*\Z"):
        world.learner("full", job={"export": export}).wait()
    assert world.learner("other").wait().sampler.summary.succeeded


def test_an_export_may_have_many_files_with_any_printable_names(world):
    names = [f"shards/modèle (#{number}) 模型.bin" for number in range(70)]

    def export(folder):
        (folder / "shards").mkdir()
        for name in names:
            (folder / name).write_text(name, encoding="utf-8")

    world.learner("a", steps=8, job={"export": export}).wait()
    assert all(world.center.disk.export[name].decode() == name for name in names)


@pytest.mark.parametrize(("best", "figures"), [("val_loss", {"loss": 1.0}), ("loss", {}), ("loss", {"loss": 1.0})])
def test_a_best_figure_that_no_evaluation_gives_is_named(world, caplog, best, figures):
    world.learner("a", steps=8, job={"best": best, "evaluate": lambda: figures}).wait()
    assert (f"chosen by {best!r}" in caplog.text) == (best not in figures)


def test_an_outage_from_before_the_end_of_the_job_does_not_use_up_the_last_tries():
    channel = Channel("the center", "w", timeout=600)
    channel.note_failure(LinkDownError("it hung up"), 0.0)
    channel.job_has_ended = True
    channel.note_failure(LinkDownError("no reply for 40 s"), 40.0)
    with pytest.raises(easgd.ExchangeError, match="has ended its job"):
        channel.note_failure(LinkDownError("nothing accepts connections there"), 40.0 + ENDED_TIMEOUT)


def test_a_worker_does_not_wait_long_for_a_center_that_has_ended_its_job(world):
    def hold_back_the_final_download(request, answer):
        return [] if all(word in request[0] for word in (b'"Fetch"', b'"slow"', b'"best"')) else answer()

    world.center.watch = hold_back_the_final_download
    slow = world.learner("slow", steps=40, step_seconds=0.5)
    world.learner("fast", steps=40).wait()
    world.clock.sleep(2)
    world.center.kill()
    with pytest.raises(easgd.ExchangeError, match="has ended its job"):
        slow.wait()
    assert world.clock.now() < 30


def on_slow_links(world):
    """One copy of the weights takes 40 s, which is longer than a worker may be absent. So does the export."""
    job = {"export": lambda folder: (folder / "model.bin").write_bytes(bytes(160_000))}
    options = {"size": 40_000, "rule": "streaming", "tau": "auto", "steps": 600, "job": job}
    return [world.learner(name, route=Route(4000), **options) for name in "ab"]


def test_every_worker_has_the_final_center_by_the_time_that_it_is_exported(world, caplog):
    learners = on_slow_links(world)
    world.until(lambda: world.progress and world.summary, seconds=3600)
    world.clock.sleep(3)
    assert all(learner.sampler.finished for learner in learners) and "took no step" not in caplog.text
    assert all(torch.equal(learner.weights, world.center.machine.job.scores.best.center) for learner in learners)


def test_a_job_that_is_extended_during_its_export_leaves_all_with_the_later_center(world):
    learners = on_slow_links(world)
    world.until(lambda: world.progress and world.center.machine.job.final_choice, seconds=3600)
    world.clock.sleep(50)
    earlier = world.center.machine.job.scores.best.center.clone()
    world.center.answer(m.encode(m.Order("1", "set", {"train.steps": "900"})))
    finals = [learner.wait().weights for learner in learners]
    best = world.center.machine.job.scores.best
    assert best.step >= 900 and not torch.equal(best.center, earlier)
    assert all(torch.equal(final, best.center) for final in finals)


def test_a_last_update_that_takes_longer_than_an_absence_still_counts(world, caplog):
    routes = {"a": Route(8000), "b": Route(3000)}
    learners = [world.learner(name, steps=600, size=40_000, tau=20, route=route) for name, route in routes.items()]
    world.until(lambda: all(learner.rows for learner in learners), seconds=3600)
    world.clock.sleep(1)
    world.center.machine.job.end_now()
    trained = sum(len(learner.wait().rows) for learner in learners)
    assert world.summary.steps == trained
