"""A job's summary says why its machines gained little."""

import pytest
import torch

from benchmarks.simulator.network import Route
from easgd.core.step_length import Length
from easgd.reporting.gains import Gains, Signs

STREAMING = {"rule": "streaming", "tau": "auto"}


def advice_during(world, learners):
    """All that the status gave."""
    given = set()

    def has_ended():
        given.add(world.center.status()["advice"])
        return all(learner.program.result.done() for learner in learners)

    world.until(has_ended, seconds=3600)
    return " ".join(given - {None})


@pytest.mark.parametrize(
    ("words", "steps", "size", "bytes_per_second"),
    [
        ("The link is too slow", 1500, 40_000, 1500),
        ("The job is short", 600, 40_000, 8000),
        ("The gain is only", 600, 4, 1e9),
    ],
)
def test_the_summary_repeats_the_advice_of_the_status(world, words, steps, size, bytes_per_second):
    learners = [
        world.learner(name, steps=steps, size=size, route=Route(bytes_per_second), **STREAMING) for name in "ab"
    ]
    assert words in advice_during(world, learners)
    for learner in learners:
        assert words in learner.wait().sampler.summary.describe(None)
    world.center.stop()
    world.center.start()
    assert words in world.center.machine.job.summary("interrupted", world.clock.now()).advice


@pytest.mark.parametrize(("names", "steps"), [("a", 600), ("ab", 100)])
def test_one_machine_gets_no_advice_nor_does_a_job_too_short_to_judge(world, names, steps):
    assert not advice_during(world, [world.learner(name, steps=steps, **STREAMING) for name in names])
    assert world.summary.succeeded and world.summary.advice is None


def test_one_outage_does_not_make_a_link_slow():
    gains = Gains()
    for rows, period in (9000, 10), (1000, 1000):
        gains.add("a", rows, 2, Length(2, 2))
        gains.add_signs(rows, Signs(period, 2))
    assert gains.figures()["advice"] is None


def test_a_worker_that_has_just_died_is_not_taken_for_a_low_gain(world):
    def steadily(learner):
        learner.weights.grad = torch.full((4,), -1e-3)

    faults = dict.fromkeys(range(1000), steadily)
    survivor, lost = (world.learner(name, steps=900, faults=faults, **STREAMING) for name in "ab")
    world.until(lambda: len(lost.rows) > 300)
    lost.kill()
    assert not advice_during(world, [survivor])
