"""A link that is slow is not down, and one that is down is said to be."""

import logging
import re

import torch

import easgd
from benchmarks.simulator.network import Route
from easgd.protocol import messages as m
from support.simulation import FaultyRoute


def test_a_chunk_that_outlasts_every_timeout_is_sent_once_with_its_progress_shown(world, caplog):
    size = 40_000
    walker = world.walker("w", size, route := Route(8 * size / 100), rule="delayed", timeout=3)
    with caplog.at_level(logging.WARNING, "easgd"):
        walker.optimizer.finish()  # a seed, a fetch, a push and a fetch, each one chunk that takes 100 s
    assert max(route.up.carried, route.down.carried) < 2.4 * 8 * size
    assert "is lost" not in caplog.text and "Cannot reach" not in caplog.text
    assert re.search(r"w is sending the center its first weights: 0%, \d+ s so far", caplog.text)


def test_a_seeder_that_was_overtaken_while_it_joined_starts_from_the_center(world):
    slow = world.walker("slow", route=(route := FaultyRoute()))
    route.cut("Fetch", 1, "late", delay=5)
    route.on_cut = lambda: world.clock.start(lambda: world.walker("fast").walk(8, by=1.0).optimizer.finish())
    assert slow.walk(1, by=0.0).x[-1] > 2


def test_in_a_stall_center_says_what_it_gives_and_a_checkpoint_never_downloads(world, caplog):
    walker = world.walker("w", 10_000, route := Route(), rule="delayed", tau=8).walk(8, by=1.0)
    assert walker.center()[0] == 8
    before = route.down.carried
    assert walker.optimizer.state_dict()["elastic"]["center"]["parameter 0"][0] == 0
    assert route.down.carried == before and "this worker's copy of the center" in caplog.text
    world.center.host.paused_until = 20
    assert walker.center().unique().tolist() == [0] and "In place of the center, this is" in caplog.text
    assert world.clock.now() < 5
    world.clock.sleep(20)
    assert walker.center().unique().tolist() == [8]


def test_a_last_push_that_a_restarted_center_holds_in_part_is_not_applied_twice(world, monkeypatch):
    monkeypatch.setattr(m, "CHUNK_VALUES", 256)
    walker = world.walker("w", 768, route := FaultyRoute(round_trip=0.02), rule="delayed", tau=100).walk(5, by=1.0)

    def restart():
        world.center.stop()
        assert world.center.weights().unique().tolist() == [0, 5]
        world.center.start()

    route.cut("Push", 2, "lost request")
    route.on_cut = lambda: world.clock.call_at(world.clock.now() + 0.1, restart)
    walker.optimizer.finish()
    assert route.cuts == 1 and walker.center().unique().tolist() == [5]


def test_a_long_evaluation_costs_a_worker_its_weights_but_not_its_optimizers_state(world, caplog):
    x = torch.zeros(5, dtype=torch.float64, requires_grad=True)
    optimizer = easgd.ElasticOptimizer(torch.optim.Adam([x]), tau=2, server=world.connector("w"))
    busy, x.grad = world.walker("busy", step_seconds=1.0), torch.ones_like(x)
    for _ in range(5):
        optimizer.step()
    with optimizer.use_center():
        busy.walk(40, by=1e-3)
    for _ in range(5):
        optimizer.step()
    optimizer.finish()
    assert "w restarts from the center" in caplog.text and optimizer.state[x]["step"] == 10
