"""The simulator, against real processes and against itself."""

import itertools
import json
from dataclasses import replace

import pytest
import torch

from benchmarks.lab import RESULTS
from benchmarks.paper import theory
from benchmarks.quality import report
from benchmarks.quality.plan import SCENARIOS, Job
from benchmarks.quality.rounds import NoTimeError
from benchmarks.quality.search import TRIALS, climb
from benchmarks.quality.simulated import simulate
from benchmarks.simulator.cluster import Cluster
from benchmarks.simulator.in_turn import simulate_server
from benchmarks.simulator.lockstep import simulate_allreduce
from benchmarks.simulator.replica import Replica, configure, task_of
from support.processes import run_ranks

JOB = ("+experiment=quadratic",)


def replica(rank, *overrides):
    return Replica(configure(JOB, *overrides), task_of(JOB), rank, 3)


def train_for_real(rank, overrides):
    worker = replica(rank, *overrides)
    worker.couple()
    for _ in range(20):
        worker.train()
    return worker.center()


@pytest.mark.parametrize("overrides", [(), ("easgd.rule=delayed", "easgd.delay=0", "easgd.center_momentum=0.5")])
def test_a_simulated_allreduce_matches_real_processes(overrides):
    moments = simulate_allreduce([replica(rank, *overrides) for rank in range(3)], Cluster([1.0] * 3))
    fifth = next(itertools.islice(moments, 4, None))
    torch.testing.assert_close(fifth.weights(), run_ranks(3, train_for_real, overrides)[0])


def test_a_simulated_server_repeats_exactly_and_its_workers_keep_their_speeds():
    def simulate():
        workers = [replica(rank, "easgd.wire=int8") for rank in range(3)]
        last = next(itertools.islice(simulate_server(workers, Cluster([1.0, 2.0, 4.0])), 139, None))
        return last.weights().tolist(), [worker.counts.steps for worker in workers]

    assert simulate() == simulate() and simulate()[1] == [80, 40, 20]


@pytest.mark.parametrize("workers", [1, 2, 3, 8])
def test_round_robin_is_stable_just_inside_the_papers_bound_and_not_outside(workers):
    rate = torch.tensor([0.5], dtype=torch.float64)
    assert [bool(theory.round_robin_is_stable(workers, alpha, rate)[0]) for alpha in (0.85, 0.9)] == [True, False]


def test_the_search_goes_downhill_within_its_budget_and_impossible_settings_cost_no_trial():
    def loss(at):
        if at["b"] > 4:
            raise NoTimeError
        return abs(at["a"] - 6) + abs(at["b"] - 3)

    trials = climb({"a": (range(9), 4), "b": (range(9), 4)}, loss)
    assert trials[0]["settings"] == {"a": 6, "b": 3} and all(trial["settings"]["b"] <= 4 for trial in trials)
    assert len(climb({"a": (range(99), 0)}, lambda at: -at["a"])) == TRIALS


def test_streaming_workers_on_slow_virtual_links_lose_no_steps_and_repeat_exactly():
    def run(name="uneven"):
        job, settings = Job((*JOB, "log.paths_every_steps=null"), time=150), {"lr": 0.04, "tau": "auto"}
        return simulate(job, replace(SCENARIOS[name], steps_per_copy=0.05), "ours", settings, 0, "test")

    first = run()
    assert first == run() and first["steps"] > 0.97 * 2.75 * 150 and first["period"] > 1
    assert 0.5 * first["steps"] < run("churn")["steps"] < first["steps"], "on so slow a link, a join takes many steps"


def test_the_published_tables_are_what_the_raw_runs_give(tmp_path):
    report.write(*(json.loads((RESULTS / f"{name}.json").read_text()) for name in ("tuned", "quality")), tmp_path)
    assert (tmp_path / "quality.md").read_text() == (RESULTS / "quality.md").read_text()
