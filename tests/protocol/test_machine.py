"""The center's state machine, with a clock that the test moves."""

import json
import math
import random

import msgspec
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from easgd import __version__
from easgd.exchange.client.leases import LeaseQueue
from easgd.protocol import messages as m
from easgd.server.frozen import FrozenCenter
from easgd.server.ledger import Ledger
from easgd.server.members import REMEMBERED_DEPARTURES, Limits
from easgd.server.service import Service
from easgd.server.snapshots import Snapshots
from support.processes import wait_until
from support.world import IDENTITY, PLAN, World


def test_the_first_worker_seeds_and_others_wait_then_start_from_it():
    world = World()
    first = world.join("a", seed=None)
    assert first.welcome.start == "seed" and world.join("b").welcome == m.Busy()
    world.ask(m.Seed(first.sender, 0), [1, 2, 3, 4])
    second = world.join("b")
    assert second.welcome.start == "adopt" and second.fetch() == [1, 2, 3, 4] and second.chunk.workers == 2


def test_a_seeder_that_dies_is_replaced():
    world = World()
    world.join("a", seed=None)
    world.now += 11
    assert world.join("b", seed=[5, 5, 5, 5]).fetch() == [5, 5, 5, 5]


def test_repeats_of_a_hello_or_a_push_change_nothing():
    world = World()
    peer = world.join("a")
    peer.push(), peer.push()
    assert world.ask(m.Hello(*peer.sender, IDENTITY)) == peer.welcome
    for sequence in (0, 1, 2):
        assert world.ask(m.Push(peer.sender, sequence, 0, 0.5, 0, 1.0), [1, 1, 1, 1]) == m.Ok()
    assert peer.fetch() == [1.5] * 4 and world.center.version == 3


@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e30])
def test_a_non_finite_update_is_refused_and_its_worker_named_and_reset(bad, caplog):
    world = World()
    good, broken = world.join("good"), world.join("broken")
    assert "not finite" in broken.push([1, bad, 1, 1]).reason and "not finite" in broken.push().reason
    assert good.fetch() == [0] * 4 and "broken restarts from the center" in caplog.text
    assert [worker["resets"] for worker in world.center.describe(0)["workers"]] == [0, 1]


@pytest.mark.parametrize("meanwhile", ["silent", "stalled", "evaluating"])
@pytest.mark.parametrize(
    ("seconds", "center_moves", "is_reset"), [(29, True, False), (31, True, True), (99, False, False)]
)
def test_a_worker_back_from_a_long_absence_does_not_drag_the_center(seconds, center_moves, is_reset, meanwhile):
    world = World()
    absent, other = world.join("absent"), world.join("other")
    absent.report(pulse=1)
    for _ in range(seconds):
        world.now += 1
        other.push() if center_moves else other.report()
        if meanwhile == "stalled":
            absent.report(pulse=1)
        if meanwhile == "evaluating":
            absent.report(), absent.fetch("latest")
    before = other.fetch()
    assert isinstance(absent.push([-9] * 4), m.Rejoin) == is_reset == (other.fetch() == before)


@pytest.mark.parametrize(("away", "start"), [(61, "keep"), (100, "adopt")])
def test_the_centers_own_downtime_is_no_absence(away, start):
    world = World()
    resume_info = world.join("a").report().resume_info
    world.join("b").push()
    world.restart(downtime=60)
    assert (
        world.join("a", session=2, resume_info=msgspec.structs.replace(resume_info, seconds_away=away)).welcome.start
        == start
    )


def test_a_center_that_was_cut_off_resets_nobody():
    world = World()
    peers = [world.join(name) for name in "abc"]
    assert [peer.push() for peer in peers] == [m.Ok()] * 3
    world.now += 40
    assert [peer.push() for peer in peers] == [m.Ok()] * 3


@pytest.mark.parametrize(("first_away", "start"), [(3600, "seed"), (3, "keep")])
def test_a_far_fresher_worker_of_the_same_job_seeds_an_empty_center_again(first_away, start):
    world = World()
    peer = world.join("fresh")
    early, _, late = peer.report().resume_info, peer.push(), peer.report().resume_info
    world.restart(downtime=1, snapshot=False)
    world.join("first", session=2, resume_info=msgspec.structs.replace(early, seconds_away=first_away))
    assert (
        world.join("fresh", session=2, resume_info=msgspec.structs.replace(late, seconds_away=1)).welcome.start == start
    )


def test_an_evaluation_that_outlasts_the_patience_is_given_longer_next_time():
    world = World(msgspec.structs.replace(PLAN, budget=1))
    busy, idle = world.join("a"), world.join("b")
    eval_task = busy.report(done=[(busy.report(want=1).leases[0].ticket, 1, 1, 1)]).eval_task
    for _ in range(2):  # each needs 45 s, and shows no progress meanwhile
        for _ in range(45):
            world.now += 1
            busy.report(pulse=0)
            offered = idle.report().eval_task
            if offered:
                break
        if offered:
            busy, idle, eval_task = idle, busy, offered
    assert offered is None and busy.report(evaluation=(eval_task.ticket, {})).eval_task.source == "best"


def test_a_worker_with_progress_takes_an_empty_center_over_from_a_newcomer():
    world = World(PLAN)
    veteran = world.join("veteran")
    (lease,) = veteran.report(want=8).leases
    veteran.push()
    resume_info = veteran.report(done=[(lease.ticket, 8, 8, 64)]).resume_info
    world.restart(downtime=1, snapshot=False)
    newcomer = world.join("newcomer", seed=[9] * 4)
    veteran = world.join("veteran", session=2, resume_info=resume_info, seed=[0.5] * 4)
    assert veteran.fetch() == [0.5] * 4 and newcomer.push().reason
    assert veteran.report(want=8).leases[0].start == 8


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"weights": [("weight", [2, 2])]}, "'weight' has shape (2, 2) in this worker but (4,) in the job"),
        ({"data": "other"}, "the data differs"),
        ({"dtype": "float64"}, "float64 in this worker but float32"),
        ({"weights": [("weight", [2**30, 2**30])]}, "--max-parameters"),
    ],
)
def test_another_model_or_data_set_is_refused_with_the_difference_named(change, difference):
    world = World()
    world.join("a")
    assert difference in world.join("b", msgspec.structs.replace(IDENTITY, **change)).welcome.reason


def test_another_protocol_version_is_named_on_both_sides():
    reply, _ = m.decode_reply(World().center.handle([b"easgd/7 {}"], 0))
    assert "version is 5 in the center but 7 in the worker" in reply.reason
    with pytest.raises(m.ProtocolError, match="5 in this worker but 7 in the center"):
        m.decode_reply([b"easgd/7 {}"])
    for header, release in (b"easgd/3 {}", "0.1.0"), (m.encode(m.Refused(""))[0].replace(b"/5", b"/7"), __version__):
        with pytest.raises(m.ProtocolError, match=f"this worker has {__version__} and the center has {release}"):
            m.decode_reply([header])


def test_the_worker_limit_counts_only_the_live_and_departures_are_forgotten():
    world = World(max_workers=2)
    world.join("a"), world.join("b")
    assert "--max-workers" in world.join("c").welcome.reason
    for number in range(500):
        world.now += 11
        assert world.join(f"w{number}").welcome.start == "adopt"
    assert len(world.center.describe(world.now)["workers"]) == REMEMBERED_DEPARTURES + 1


def test_of_two_workers_with_one_id_the_newer_stays():
    world = World()
    older, newer = world.join("a"), world.join("a", instance="second")
    newer.report()
    assert older.push() == m.Rejoin() and "its own id" in world.join("a", session=2).welcome.reason
    assert newer.push() == m.Ok()


def test_a_lost_reply_loses_no_lease_and_a_dead_workers_lease_is_handed_out_again():
    world = World(PLAN)
    dead, alive = world.join("dead"), world.join("alive")
    assert dead.report(want=4).leases == dead.report(want=4).leases != []
    assert alive.report(want=4).leases[0].start == 4
    world.now += 11
    (again,) = alive.report(want=4, newest_ticket=99).leases
    assert (again.start, again.stop, again.position) == (0, 4, 4)


def test_evaluation_is_leased_and_the_best_center_is_the_one_that_was_evaluated():
    world = World(PLAN)
    worker, doomed, losses, ticket = world.join("worker"), world.join("doomed"), [0.5, 0.7], 0

    def train(batches):
        nonlocal ticket
        while (owed := batches - world.center.job.ledger.totals.batches) > 0:
            (lease,) = worker.report(want=owed, newest_ticket=ticket).leases
            worker.push()
            reply, ticket = worker.report(done=[(lease.ticket, 99, 1, 8)]), lease.ticket
        return reply

    eval_task = train(20).eval_task
    evaluated = worker.fetch("candidate")
    doomed.push()
    assert worker.fetch("candidate") == evaluated != worker.fetch()
    worker.report(evaluation=(eval_task.ticket, {"loss": losses[0]}))
    eval_task = worker.report(evaluation=(train(40).eval_task.ticket, {"loss": losses[1]})).eval_task
    assert eval_task.source == "best" and worker.fetch("best") == evaluated and doomed.report().eval_task is None

    world.now += 11  # the worker dies during the export
    eval_task = doomed.report().eval_task
    world.ask(m.Upload(doomed.sender, eval_task.ticket, "model.safetensors", 0), [1])
    summary = doomed.report(evaluation=(eval_task.ticket, {"loss": 0.6})).summary
    assert summary["status"] == "completed" and summary["metrics"] == {"val": {"loss": 0.5}, "test": {"loss": 0.6}}
    assert list(world.records.files) == ["model.safetensors"]


@given(seed=st.integers(0, 2**32), budget=st.integers(1, 200))
def test_whatever_dies_or_restarts_each_batch_is_counted_once(seed, budget):
    chance, ledger, done, ticket = random.Random(seed), Ledger(m.Totals()), [], 0
    while not ledger.is_complete(budget):
        worker, event, ticket = chance.choice("abc"), chance.random(), ticket + 1
        if event < 0.45:
            ledger.lease(worker, ticket, chance.randint(1, 20), budget, workers=3)
        elif event < 0.9:
            for lease in ledger.held_by(worker)[:1] * 2:  # each is reported twice
                ledger.complete(worker, lease.ticket, 99, 1, 1)
                done += range(lease.start, lease.stop)
        elif event < 0.97:
            ledger.reclaim(worker.__eq__)
        else:
            ledger = Ledger.from_state(ledger.state_dict())
        assert set(range(ledger.unbroken().batches)) <= set(done)
    assert sorted(done) == sorted(2 * list(range(budget))) and ledger.totals.batches == budget


@pytest.mark.parametrize("name", ["../escape", "/etc/passwd", "a/../../b", "..", "a/..", "a\n", "a\\b", ""])
def test_an_exported_file_cannot_leave_its_folder(name):
    with pytest.raises(m.ProtocolError):
        m.decode_request(m.encode(m.Upload(("a", "first", 1), 1, name, 0)))


SENDER = ("a", "first", 1)
VALID = [
    m.Hello("b", "first", 1, IDENTITY, PLAN, m.ResumeInfo("job", "life", 3, 1.0, m.Totals(1, 1, 1))),
    m.Seed(SENDER, 0),
    m.Fetch(SENDER, "best", 0),
    m.Push(SENDER, 0, 0, 0.5, 0, 1.0),
    m.Report(SENDER, 1, 1, 1, 1.0, "training", 4, 0, [(1, 1, 1, 1)], [(1, {"loss": 1.0})], (1, {"loss": 1.0})),
    m.Push(SENDER, 0, 0, 0.5, 0, 1.0, "int8"),
    m.Push(SENDER, 0, 0, 0.5, 0, 1.0).joined_with(m.Follow(SENDER, 0, 4, 0, "int2", None, 0.0)),
    m.Fetch(SENDER, "center", 0, "bf16", 1),
    m.Upload(SENDER, 1, "file", 0),
    m.Upload(SENDER, 1, "file", 0, [m.Excerpt(0, 4, "bfloat16")], "digest"),
    m.Diverged(SENDER, [(1, 1, 1, 1)]),
    m.Leave(SENDER),
    m.Look(0, 2, m.Identity([("weight", [4])], "float32", constants={"c": ((1,), (1.0,), 0.0, True)})),
    m.StatusRequest(),
]
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
values = st.sampled_from([0, 1, -1, 2**53, 2**64, 1e308]) | st.recursive(scalars, st.lists, max_leaves=4)


def mutated(data, tree):
    """`tree` with one value somewhere in it replaced."""
    if not (isinstance(tree, dict | list) and tree and data.draw(st.integers(0, 5))):
        return data.draw(values)
    key = data.draw(st.sampled_from(list(tree) if isinstance(tree, dict) else range(len(tree))))
    tree[key] = mutated(data, tree[key])
    return tree


@settings(max_examples=600)
@given(data=st.data())
def test_fuzzed_messages_get_a_reply_and_cost_other_workers_nothing(data):
    world = World(PLAN)
    world.join("a")
    bystander = world.join("bystander")
    world.now += 31  # past the time in which a worker with more progress may seed the center again
    for _ in range(3):
        header = bytes(m.encode(data.draw(st.sampled_from(VALID)))[0])
        if data.draw(st.booleans()):
            header = header[:8] + json.dumps(mutated(data, json.loads(header[8:]))).encode()
        else:
            at = data.draw(st.integers(0, len(header)))
            header = header[:at] + data.draw(st.binary(max_size=4)) + header[at + data.draw(st.integers(0, 9)) :]
        payloads = data.draw(
            st.lists(
                st.binary(min_size=16, max_size=16) | st.binary(min_size=260, max_size=260) | st.binary(max_size=20),
                max_size=2,
            )
        )
        bystander.report()
        m.decode_reply(world.center.handle([header, *payloads], world.now))
    assert bystander.push() == m.Ok() and all(map(math.isfinite, bystander.fetch()))
    assert isinstance(bystander.report(want=1), m.ReportReply) and isinstance(world.ask(m.StatusRequest()), m.Status)


def test_deep_nesting_is_only_malformed():
    with pytest.raises(m.ProtocolError, match="malformed"):
        m.decode_request([b'easgd/%d ["Leave",["a","first",1],' % m.VERSION + b"[" * 1_000_000])


def test_a_snapshot_of_a_center_that_keeps_moving_is_whole_and_takes_no_copy_of_it(tmp_path, monkeypatch):
    live, best, clone = torch.zeros(3 * m.CHUNK_VALUES + 5), torch.randn(7), torch.Tensor.clone
    state = {"center": {"a": live[:5], "b": live[5:].view(3, -1)}, "job": {"best": {"center": best}}, "version": 3}
    copied = []
    monkeypatch.setattr(torch.Tensor, "clone", lambda tile: (copied.append(tile.nbytes), clone(tile), live.add_(1))[1])
    assert Snapshots(tmp_path).save(state) and max(copied) == 4 * m.CHUNK_VALUES
    for loaded in Snapshots(tmp_path).load(), torch.load(tmp_path / "last.pt", weights_only=True, mmap=True):
        assert loaded["center"]["b"].unique().tolist() == [0, 1, 2, 3] and loaded["center"]["a"].data_ptr() % 64 == 0
        assert torch.equal(loaded["job"]["best"]["center"], best) and loaded["version"] == 3


def test_the_center_under_evaluation_is_copied_only_as_it_is_read_or_moved():
    live = torch.zeros(3 * m.CHUNK_VALUES)
    frozen, moved = FrozenCenter(live), slice(m.CHUNK_VALUES - 5, m.CHUNK_VALUES + 5)
    frozen.read(moved)
    live.fill_(1)
    assert frozen.whole().view(3, -1).mean(dim=1).tolist() == [0, 0, 1]


def test_a_job_whose_work_is_always_taken_back_ends_with_the_reason_and_an_empty_one_waits():
    world = World(PLAN, stall=100)
    world.join("seeder")
    world.now += 1000
    world.center.keep_watch(world.now)
    for number in range(12):
        assert world.center.job.outcome is None
        world.now += 11
        world.join(f"w{number}").report(want=1, steps=1)
        world.center.keep_watch(world.now)
        if world.center.job.outcome:
            break
    assert "work was taken back from workers 10 times" in world.center.job.outcome.error


def test_a_lease_is_done_only_once_every_fragment_has_followed_it():
    leases = LeaseQueue()
    leases.begin_session(1)
    leases.absorb(m.Report(SENDER, 0, 0), m.ReportReply(m.ResumeInfo("j", "i", 0), 1, leases=[m.Lease(1, 0, 1, 0)]))
    early = leases.cover(1, 0, 2)
    leases.note_trained(batch := leases.take(), [(batch, 8)])
    assert not leases.confirm(1, 0, early) and not leases.confirm(1, 1, leases.cover(1, 1, 2))
    assert leases.needs_exchange() and leases.compose()["done"] == []
    assert leases.confirm(1, 0, leases.cover(1, 0, 2)) and not leases.needs_exchange()
    assert leases.compose()["done"] == [(1, 1, 1, 8)] and leases.compose()["done"] == []


def test_the_center_goes_on_taking_snapshots_after_one_has_failed(tmp_path, monkeypatch, caplog):
    service, save = Service(tmp_path, Limits(), snapshot_seconds=0.01), Snapshots.save
    monkeypatch.setattr(Snapshots, "save", lambda *_: 1 / 0)
    service.answer(m.encode(m.Hello(*SENDER, IDENTITY)))
    service.answer(m.encode(m.Seed(SENDER, 0), bytes(16)))
    wait_until(lambda: "ZeroDivisionError" in caplog.text, "the failure")
    monkeypatch.setattr(Snapshots, "save", save)
    wait_until((tmp_path / "snapshots" / "last.pt").exists, "a snapshot")
    service.close()


@pytest.mark.parametrize(("waiter", "taken_at"), [(None, 3), ("slow", 23), ("fast", 22)])
def test_a_slower_worker_keeps_its_last_data_longer_where_a_link_is_slow(waiter, taken_at):
    world = World(msgspec.structs.replace(PLAN, budget=1))
    slow, fast = world.join("slow"), world.join("fast")
    assert slow.report(want=1).leases
    for world.now in range(1, taken_at + 1):
        waits = waiter if world.now <= 20 else None
        slow.report(newest_ticket=1, steps_per_second=1, waits_for_link=waits == "slow")
        reply = fast.report(want=int(waits != "fast"), steps_per_second=3, waits_for_link=waits == "fast")
        assert bool(reply.leases) == (world.now == taken_at)
