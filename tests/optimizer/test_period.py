"""`tau="auto"`, and the warning about a fixed tau that is too short."""

import logging
import time
from concurrent.futures import Future

import torch

import easgd
from easgd.exchange.collective import runner
from easgd.exchange.counters import Counters, Stopwatch
from easgd.rules import pacing
from easgd.rules.pacing import Pace, Period, Schedule
from support.models import flat, mlp, take_steps
from support.processes import run_ranks


def taus(transfers):
    auto, pace, chosen = Period("auto"), Pace(), []
    for transfer_steps in transfers:
        auto.note_exchange(pace, 100, transfer_steps)
        assert Schedule(auto, pace, 1, 100).steps_left(0, 100) == pace.tau
        chosen.append(pace.tau)
    return chosen


def test_auto_follows_the_link_and_ignores_noise_and_a_lone_spike():
    assert taus([None, 19.5, 21, 19, 500, 20, 21]) == [4, 22, 22, 22, 22, 22, 22]
    assert taus([19.5] * 5 + [0.2] * 3)[-2:] == [22, 1]
    assert taus([1e9]) == [pacing.MAX_AUTO_TAU]


def test_a_steps_time_leaves_out_waiting_and_a_lone_evaluation(monkeypatch):
    now, counters = [0.0], Counters()
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    stopwatch = Stopwatch(torch.device("cpu"), counters)
    for working in (2, 2, 50, 2):
        now[0] += working
        with stopwatch.waiting():
            now[0] += 7
        stopwatch.note_step()
    assert (stopwatch.step_seconds, counters.wait_seconds) == (2, 28)


class SlowTransfer(Future):
    def set_result(self, seconds):
        super().set_result(0.41)


def on_a_slow_link(rank, tau):
    """A transfer counts as 0.41 s and a step of the slower rank as 0.04 s, however busy the machine is."""
    Stopwatch.step_seconds = 0.02 * (1 + rank)
    runner.Future, warnings = SlowTransfer, []
    logging.getLogger("easgd").addFilter(lambda record: warnings.append(record.getMessage()))
    pacing.QUIET_SECONDS = 0
    model, history = mlp(), []
    optimizer = easgd.EASGD(model.parameters(), 0.05, tau)
    while optimizer.stats().exchanges < 11:
        take_steps(model, optimizer, 1, rank)
        history.append(optimizer.stats().tau)
    state = optimizer.state_dict()
    optimizer.finish()
    return history, flat(optimizer.center()), state, warnings


def test_all_ranks_choose_the_same_tau_and_it_is_saved():
    (history, center, state, _), other = run_ranks(2, on_a_slow_link, "auto")
    assert history == other[0] and torch.equal(center, other[1])
    assert history[-1] == 12  # a tenth more than 0.41 / 0.04, rounded up
    resumed = easgd.EASGD(mlp().parameters(), 0.05, "auto")
    resumed.load_state_dict(state)
    assert resumed.stats().tau == history[-1]


def test_a_short_fixed_tau_gets_one_warning_that_names_a_better_one():
    history, _, _, (warning,) = run_ranks(2, on_a_slow_link, 2)[0]
    assert set(history) == {2} and "With tau=2" in warning
    assert "; tau=12 " in warning
