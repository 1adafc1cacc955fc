"""How a center weighs the streaming rule's updates, and whose fetches it holds back."""

from dataclasses import dataclass, field

import pytest
import torch

from easgd.protocol import messages as m
from easgd.rules.arrivals import Arrivals, ChunkEnd, History, Mark
from easgd.rules.pacing import awaits_others


@dataclass(eq=False)
class Worker:
    name: str
    steps_per_second: float = 10
    last_step: float = 0
    history: History = field(default_factory=lambda: History(Mark(0, 0)))
    rows_per_step = 1

    @property
    def speed(self):
        return self.steps_per_second


def weigh(arrivals, member, everyone, work, span, now):
    size = span.stop - span.start
    arrivals.move(member, everyone, work, span.start, torch.zeros(size), torch.ones(size), now)


def test_shares_follow_the_work_and_a_dead_or_stalled_worker_counts_for_little():
    shares = Arrivals(8)
    members = [Worker(str(speed), speed) for speed in (20, 20, 10, 5)]

    def period(now, working):
        for member in working:
            member.last_step = now
        for member in working:
            weigh(shares, member, members, m.Work(member.steps_per_second, 1.0, None, 20 * now), slice(0, 8), now)
        return [member.history.share for member in working]

    period(1, members)
    assert period(2, members) == pytest.approx([20 / 55, 20 / 55, 10 / 55, 5 / 55])
    period(20, members), period(21, members)
    assert [period(now, members[1:]) for now in range(24, 44)][-1] == pytest.approx([20 / 35, 10 / 35, 5 / 35])
    assert period(44, members[:1])[0] < 0.06


def test_no_share_is_kept_for_a_worker_that_has_died_or_is_joining_and_a_latecomers_grows():
    shares, everyone = Arrivals(8), [Worker(name) for name in "ab"]

    def step(tenths, working):
        """Each sends one of eight fragments. Returns the first one's share."""
        for member in working:
            member.last_step = now = tenths / 10
            weigh(
                shares,
                member,
                everyone,
                m.Work(8, 1.0, None, member.history.age + 1),
                slice(tenths % 8, tenths % 8 + 1),
                now,
            )
        return working[0].history.share

    assert [step(tenths, everyone) for tenths in range(24)][-1] == 0.5
    assert [step(tenths, everyone[:1]) for tenths in range(24, 28)] == [0.5, 0.5, 1, 1]
    everyone.append(Worker("c", last_step=2.8, history=shares.history_from(2.8)))
    assert [step(tenths, everyone[:1]) for tenths in range(28, 40)][-1] == 1
    own = [step(tenths, everyone[::2]) for tenths in range(40, 72)]
    assert own == sorted(own, reverse=True) and own[4] > 0.95 and own[-1] == 0.5


def test_a_late_update_gets_only_the_share_that_the_others_left_meanwhile():
    shares = Arrivals(8)
    steady, late = everyone = [Worker(name) for name in "ab"]

    def push(member, now, seconds=1):
        steady.last_step = late.last_step = now  # both train all the while
        weigh(shares, member, everyone, m.Work(10 * seconds, 1.0, None, 10 * now), slice(0, 8), now)
        return member.history.share

    assert [push(member, now) for now in range(1, 6) for member in everyone] == [0.5] * 10
    meanwhile = [push(steady, now) for now in range(6, 16)]
    assert meanwhile == [0.5] * 2 + [1] * 8
    assert sum(meanwhile) + 10 * push(late, 15, seconds=10) == pytest.approx(10)
    assert [push(member, now) for now in (16, 17) for member in everyone][-2:] == [0.5, 0.5]


def sending(name, reached, speed=10, pushed_at=9.9, period=1.0):
    return Worker(name, speed, history=History(Mark(0, 0), last_chunk=ChunkEnd(pushed_at, reached), period=period))


def test_a_fetch_is_held_for_a_comparable_worker_that_is_just_behind_and_for_no_other():
    def awaits(reached=20, **fields):
        worker = sending("a", 30)
        return awaits_others(worker, [worker, sending("b", reached, **fields)], 30, 80, now=10)

    assert awaits() and awaits(reached=80) and awaits(speed=5)
    for case in [{"reached": 30}, {"reached": 50}, {"pushed_at": 8}, {"period": 2}, {"speed": 2}]:
        assert not awaits(**case), case


def test_nobody_waits_for_a_worker_that_is_far_slower_than_the_fastest():
    fast, middling, slow = sending("a", 30, 20), sending("b", 30, 10), sending("c", 20, 5)
    assert awaits_others(middling, [middling, slow], 30, 80, now=10)
    assert not awaits_others(middling, [fast, middling, slow], 30, 80, now=10)
