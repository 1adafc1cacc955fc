"""A pull is the center of one moment, and a whole export."""

import json
import shutil
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from easgd import pull
from easgd.cli import owner
from easgd.leasing import template
from easgd.protocol import messages as m
from easgd.protocol.connection import Connection
from easgd.protocol.links import LocalLink
from easgd.protocol.security import Address
from easgd.server import stopped
from easgd.server.keeper import Keeper
from easgd.server.members import Limits, Member
from easgd.server.service import Service
from easgd.server.snapshots import Snapshots
from easgd.server.template import TemplateInbox
from easgd.util.errors import UsageError
from easgd.util.memory import bytes_of
from support.centers import Center
from support.processes import TESTS, wait_until
from support.world import World

CHUNKS = 6


class Pusher:
    """It adds 1 to every weight, a chunk at a time. So a center with two values is a mix."""

    def __init__(self, answer):
        self._answer, self._sender, self._sequence = answer, ("a", "first", 1), 0
        answer(m.encode(m.Hello(*self._sender, m.Identity([("weight", [CHUNKS, m.CHUNK_VALUES])], "float32"))))
        for chunk in range(CHUNKS):
            answer(m.encode(m.Seed(self._sender, chunk * m.CHUNK_VALUES), bytes_of(torch.zeros(m.CHUNK_VALUES))))

    def push(self, chunks):
        for _ in range(chunks):
            chunk, self._sequence = self._sequence % CHUNKS, self._sequence + 1
            push = m.Push(
                self._sender, self._sequence - 1, chunk * m.CHUNK_VALUES, 1, 0, 1, continues=chunk < CHUNKS - 1
            )
            self._answer(m.encode(push, bytes_of(torch.ones(m.CHUNK_VALUES))))


def download(answer):
    return pull.download(Connection.over(LocalLink(answer), "the test", 5), best=False, wait=20)


def from_snapshot(folder):
    return pull.download(Connection.over(stopped.link_to_snapshot(folder)[0], "the test", 5), best=False, wait=20)


def copied(frames):
    return [bytes(frame) for frame in frames]


def test_a_pull_holds_whole_updates_of_one_moment_while_the_center_moves_on():
    world = World()
    (pusher := Pusher(lambda frames: world.center.handle(frames, 0))).push(CHUNKS + 2)

    def answer(frames):
        reply = copied(world.center.handle(frames, 0))
        pusher.push(5)
        return reply

    assert download(answer).center.unique().tolist() == [2] and world.center.version > 5


def test_a_pull_begins_again_if_the_center_restarts_under_it():
    world, parts = World(), []
    (pusher := Pusher(lambda frames: world.center.handle(frames, 0))).push(CHUNKS)

    def answer(frames):
        parts.append(b"PullPart" in bytes(frames[0]))
        if parts[-1] and sum(parts) == 3:
            pusher.push(CHUNKS)
            world.restart(1)
        return copied(world.center.handle(frames, 0))

    assert download(answer).center.unique().tolist() == [2] and sum(parts) > CHUNKS


def test_abandoned_pulls_do_not_hold_the_centers_memory_for_good():
    (world := World()).join("a")
    assert [type(world.ask(m.PullStart(name))) for name in "abc"] == [m.Offer, m.Offer, m.Pending]
    world.center.keep_watch(200)
    assert isinstance(world.ask(m.PullStart("c")), m.Offer) and world.ask(m.PullPart("a", "center", 0)) == m.Rejoin()
    assert "no best one" in world.ask(m.PullStart("d", best=True)).reason


def test_a_killed_pull_gives_way_to_the_next_and_a_slow_one_does_not():
    (world := World()).join("a")
    world.ask(m.PullStart("killed")), world.ask(m.PullStart("slow"))
    world.now = 5
    world.ask(m.PullAlive("slow"))
    world.now = 7
    assert [type(world.ask(m.PullStart(name))) for name in ("next", "fourth")] == [m.Offer, m.Pending]
    assert isinstance(world.ask(m.PullPart("slow", "center", 0)), m.Chunk)


def test_a_snapshot_is_of_one_moment_too(tmp_path, monkeypatch):
    service, save = Service(tmp_path, Limits(), snapshot_seconds=1e6), Snapshots.save
    monkeypatch.setattr(Keeper, "_is_due", lambda *_: False)
    (pusher := Pusher(service.answer)).push(CHUNKS)

    def save_slowly(snapshots, state, chunks):
        return save(snapshots, state, (pusher.push(5) or chunk for chunk in chunks))

    monkeypatch.setattr(Snapshots, "save", save_slowly)
    service.close()
    assert from_snapshot(tmp_path).center.unique().tolist() == [1]


def test_a_snapshot_of_the_first_release_gives_its_weights(tmp_path):
    (tmp_path / "snapshots").mkdir()
    old = shutil.copy(TESTS / "fixtures" / "format-1" / "snapshot.pt", tmp_path / "snapshots" / "last.pt")
    pull.write(from_snapshot(tmp_path), False, tmp_path / "model")
    torch.testing.assert_close(load_file(tmp_path / "model" / "model.safetensors"), torch.load(old)["center"])


def export(weights, folder, transposes=False):
    folder.mkdir()
    tensors = {"base.w": weights["w"].bfloat16(), "tied": weights["w"].clone(), "b": weights["b"], "n": torch.tensor(7)}
    save_file(
        tensors | ({"t": weights["w"].T.contiguous()} if transposes else {}), folder / "a.safetensors", {"k": "v"}
    )
    (folder / "config.json").write_text("{}")
    torch.save(weights, folder / "model.pt")


def template_of(tmp_path, **options):
    for seed in range(2):
        flat = template.fill_with_probe_(torch.empty(7), seed)
        save_file(probe := {"w": flat[:6].view(2, 3).clone(), "b": flat[6:].clone()}, tmp_path / f"probe-{seed}")
        export(probe, tmp_path / str(seed), **options)
    return template.make((tmp_path / "0", tmp_path / "1"), (tmp_path / "probe-0", tmp_path / "probe-1"))


def test_a_filled_template_is_the_export_of_those_weights_without_the_files_that_it_cannot_follow(tmp_path):
    export(weights := {"w": torch.randn(2, 3), "b": torch.randn(1)}, tmp_path / "wanted")
    assert template.fill(template_of(tmp_path), weights, tmp_path / "got") == ["model.pt"]
    files = {path.name: path.read_bytes() for path in (tmp_path / "got").iterdir()}
    assert files == {name: (tmp_path / "wanted" / name).read_bytes() for name in ("a.safetensors", "config.json")}


def test_a_template_is_taken_from_a_worker_that_seemed_lost_while_it_made_it():
    inbox, (slow, other, stranger) = TemplateInbox(), (Member.joining((name, "", 1), None, 0, 0) for name in "abc")
    slow.offers_template = other.offers_template = True
    assert inbox.is_wanted_of(slow, [slow, other]) and not inbox.is_wanted_of(other, [slow, other])
    assert inbox.is_wanted_of(other, [other])
    part = m.UploadTemplate(("a", "", 1), 0, 2)
    assert not inbox.add(stranger, part, b"no") and inbox.add(slow, part, b"ok") and inbox.whole == b"ok"


def test_a_center_whose_job_has_ended_stays_for_a_pull_that_is_under_way(tmp_path):
    center = Center(tmp_path / "center")
    worker = center.train(tmp_path / "worker", "train.epochs=1000", step_seconds=0.02)
    wait_until(center.progress, "the job to begin")
    with owner.connected(Address.parse(center.address), None, "the test", 20) as connection:
        wait_until(lambda: isinstance(connection.call(m.PullStart("1"))[0], m.Offer), "the offer")
        connection.call(m.Order("1", "finish"))
        assert worker.wait() == 0
        time.sleep(3)
        assert isinstance(connection.call(m.PullPart("1", "center", 0))[0], m.Chunk)
        connection.call(m.PullEnd("1"))
    assert center.process.wait() == 0


def test_an_export_that_transforms_its_weights_gives_no_template(tmp_path):
    assert template_of(tmp_path, transposes=True) == b""


def test_a_variance_that_the_center_took_below_zero_is_pulled_as_zero(tmp_path):
    offer = m.Offer([("norm.weight", [1]), ("norm.running_var", [1])], "float32", 5)
    pull.write(pull.Pulled(offer, -torch.ones(2), b""), False, tmp_path / "model")
    assert load_file(tmp_path / "model" / "model.safetensors") == {"norm.weight": -1, "norm.running_var": 0}


def test_only_an_earlier_pull_is_replaced(tmp_path, monkeypatch):
    pulled = pull.Pulled(m.Offer([("w", [2])], "float32", 5), torch.ones(2), b"")
    for _ in range(2):
        pull.write(pulled, False, output := tmp_path / "model")
    assert json.loads((output / "pulled.json").read_text())["exchanges"] == 5
    (output / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match=r"holds notes\.txt"):
        pull.write(pulled, False, output)
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    with pytest.raises(UsageError, match="current folder"):
        pull.check_output(tmp_path / "empty")
