"""The owner's orders and the status, on the center's state machine."""

import json
import uuid

import msgspec
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from easgd import status
from easgd.leasing.schedule import Follower
from easgd.protocol import messages as m
from easgd.server import steering, stopped
from easgd.server.metrics import StatusCollector
from easgd.server.snapshots import Snapshots
from easgd.util.errors import ExchangeError, UsageError
from support.world import PLAN, World

SETTINGS = {"train.epochs": "2.0", "train.steps": "null", "train.tokens": "null", "optimizer.lr": "0.01"}
CONFIG = "train: {epochs: 2.0}\noptimizer: {lr: 0.01}\nschedule: {}\neval: {}\n"
TRAINERS = msgspec.structs.replace(PLAN, settings=SETTINGS, config=CONFIG, batches_per_step=2.0, batch_size=10)


def order(world, action, worker="", **settings):
    texts = {key.replace("_", ".", 1): value for key, value in settings.items()}
    return world.ask(m.Order(uuid.uuid4().hex, action, texts, worker))


def train(peer, batches):
    done = 0
    while done < batches:
        (lease,) = peer.report(want=batches - done).leases
        done += (size := lease.stop - lease.start)
        reply = peer.report(done=[(lease.ticket, size, size, size)])
    return reply


def conclude(peer):
    reply = peer.report()
    while not reply.summary:
        reply = peer.report(evaluation=(reply.eval_task.ticket, {"loss": 1.0}))
    return reply.summary


def test_a_change_reaches_every_worker_once_outlasts_a_restart_and_is_done_only_when_saved():
    peer = (world := World(TRAINERS)).join("a")
    change = m.Order("1", "set", {"train.steps": "50", "optimizer.lr": "1e-4"})
    assert isinstance(world.ask(change), m.Pending) and isinstance(world.ask(change), m.Pending)
    plan = peer.report().plan
    assert (plan.budget, plan.revision, json.loads(plan.settings["optimizer.lr"])) == (100, 1, 1e-4)
    assert peer.report(plan_revision=1).plan is None and yaml.safe_load(plan.config)["optimizer"]["lr"] == 1e-4
    world.center.orders.snapshot_error = "the disk is full"
    assert "a restart would lose it: the disk is full" in world.ask(change).reason
    world.center.job.saved_edits = 1
    assert "optimizer.lr is now 0.0001 (was 0.01)" in world.ask(change).text
    world.restart(5)
    assert world.join("b").welcome.plan == plan
    order(world, "set", train_epochs="3")
    assert (world.center.job.plan.budget, world.center.job.plan.settings["train.steps"]) == (60, "null")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer_lr": "nan"}, "optimizer.lr=nan must be a number above 0"),
        ({"optimizer_lr": "1", "train_epochs": "many"}, "train.epochs=many must be a number above 0"),
        ({"model_width": "3"}, "model.width cannot be changed in this job; these can: train.epochs"),
        ({"train_epochs": "9", "train_steps": "90"}, "give one budget"),
        ({"train_epochs": "1e300"}, "too large"),
        ({"train_tokens": "1e6"}, "does not count tokens"),
        ({"train_epochs": "0.1"}, "already at epoch 0.5 (train.steps=5); to end it now, use finish"),
        ({"schedule_name": "wavy"}, "one of constant, linear, cosine"),
    ],
)
def test_a_bad_change_is_named_and_changes_nothing(settings, message):
    train((world := World(TRAINERS)).join("a"), 10)
    assert message in order(world, "set", **settings).reason and world.center.job.plan == TRAINERS


@given(st.sampled_from(list(steering.KEYS)), st.text(max_size=8) | st.floats().map(str) | st.integers().map(str))
def test_any_text_is_refused_or_gives_a_plan_that_workers_can_read(key, text):
    try:
        plan, _ = steering.revise(TRAINERS, {key: text})
    except UsageError as error:
        assert key in str(error) or "does not count" in str(error)
    else:
        assert msgspec.json.decode(msgspec.json.encode(plan), type=m.Plan) == plan


def test_a_loop_that_would_not_follow_a_setting_is_not_given_it():
    (world := World(msgspec.structs.replace(PLAN, settings={"epochs": "2", "learning_rate": "1"}))).join("a")
    assert "these can: train.epochs, train.steps" in order(world, "set", optimizer_lr="2").reason
    (world := World()).join("a")
    assert "no job to steer" in order(world, "finish").reason


def test_a_job_that_was_told_to_finish_does_so_after_a_restart_and_can_then_be_extended():
    train((world := World(TRAINERS)).join("a"), 10)
    order(world, "finish")
    world.restart(5)
    peer = world.join("a")
    assert not peer.report(want=5).leases and conclude(peer)["status"] == "stopped_early"
    assert "has ended at epoch 0.5" in order(world, "set", optimizer_lr="1").reason
    order(world, "set", train_epochs="1")
    assert train(peer, 10).summary is None
    assert (summary := conclude(peer))["status"] == "completed" and summary["steps"] == 20
    assert "to extend it, set a budget beyond that" in order(world, "set", train_epochs="1").reason


def test_finish_evaluates_the_center_only_once_the_work_under_way_is_in_it():
    world = World(TRAINERS)
    peer, gone = world.join("a"), world.join("b")
    (lease,), _ = peer.report(want=3).leases, gone.report(want=3)
    order(world, "finish")
    assert peer.report().eval_task is None
    assert peer.report(done=[(lease.ticket, 3, 3, 3)]).eval_task is None
    world.now = 11
    assert conclude(peer)["steps"] == 3


def test_a_change_that_undoes_finish_says_so():
    train((world := World(TRAINERS)).join("a"), 10)
    order(world, "finish")
    world.center.job.saved_edits = 2
    assert "was about to end, and now goes on" in order(world, "set", eval_patience="3").text


def test_an_order_that_a_stopped_center_cannot_save_leaves_no_trace(tmp_path, monkeypatch):
    train((world := World(TRAINERS)).join("a"), 10)
    assert Snapshots(tmp_path / "snapshots").save(world.center.state_dict(0))
    monkeypatch.setattr(Snapshots, "save", lambda *_: False)
    with pytest.raises(OSError, match="could not be saved"):
        stopped.carry_out(tmp_path, m.Order("1", "set", {"train.epochs": "9"}))
    assert not (tmp_path / "config.yaml").exists() and not (tmp_path / "tensorboard" / "changes").exists()


def test_a_retiring_worker_gets_no_more_data_and_leaves_once_it_has_delivered():
    world = World(TRAINERS)
    peer, _ = world.join("a"), world.join("b")
    (lease,) = peer.report(want=3).leases
    assert "the live ones are: a, b" in order(world, "retire", "c").reason
    assert isinstance(world.ask(retire := m.Order("1", "retire", worker="a")), m.Pending)
    assert not (reply := peer.report(want=3, newest_ticket=lease.ticket)).leases and not reply.retires
    assert peer.report(done=[(lease.ticket, 3, 3, 3)]).retires
    world.ask(m.Leave(peer.sender))
    assert world.ask(retire) == m.Done("a has left the job.")
    assert world.join("a", instance="second").report(want=3).leases


def unlike_workers():
    world = World(msgspec.structs.replace(TRAINERS, budget=1000))
    fast, slow = world.join("fast"), world.join("slow")
    for second in range(11):
        world.now = second
        fast.report(steps=3 * second, rows_per_step=10, link_bytes_per_second=2_500_000)
        slow.report(steps=2 * second, rows_per_step=5, waited=second / 4)
        fast.push() if second % 2 == 0 else None
    return world


def test_the_status_gives_time_left_and_each_workers_share_period_link_and_waiting():
    found = unlike_workers().ask(m.StatusRequest()).status
    text = status.render(found)
    assert "40.0 samples/s, about 0:04:10 left" in text
    fast, slow = (line.split()[4:] for line in text.splitlines()[-2:])
    assert fast[:5] == ["75%", "2.0", "s", "20.0", "0%"] and slow[:4] == ["25%", "-", "-", "25%"]
    status.check_health(found, min_workers=2)
    for unhealthy, workers in (({}, 3), ({"snapshot_error": "full"}, 0), ({"job": {"error": "ruined"}}, 0)):
        with pytest.raises(ExchangeError):
            status.check_health(found | unhealthy, workers)


def test_names_stay_text_in_the_metrics_and_in_the_terminal():
    found, name = unlike_workers().center.describe(10), 'a"} 1\\\x1b[2J'
    found["workers"][0]["id"], found["job"]["best"] = name, {name: 0.5}
    (registry := CollectorRegistry()).register(StatusCollector(lambda: found))
    families = text_string_to_metric_families(generate_latest(registry).decode())
    samples = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
    assert samples["easgd_worker_work_ratio", name] == 0.75 and samples["easgd_job_best", name] == 0.5
    assert samples["easgd_exchanges_total",] == 6 and "\x1b" not in status.render(found)


@pytest.mark.parametrize("kind", ["CosineAnnealingLR", "PolynomialLR", "StepLR"])
def test_a_scheduler_goes_back_when_the_job_is_extended_and_not_otherwise(kind):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    follower, rates = Follower(getattr(torch.optim.lr_scheduler, kind)(optimizer, 10)), []
    for step, revision in (4, 0), (10, 0), (9, 0), (4, 1):
        follower.move_to(step, revision)
        rates.append(optimizer.param_groups[0]["lr"])
    assert rates[3] == pytest.approx(rates[0]) and rates[0] > rates[1] == rates[2]
