"""Files that a release wrote must open in every later one. Never regenerate these; add a folder for a new format."""

import copy
import json
import shutil

import pytest
import torch

import easgd
from easgd.reporting.gains import copying_advice
from easgd.server.snapshots import Snapshots
from support import islands, runs
from support.centers import Center
from support.models import flat, mlp, take_steps
from support.processes import TESTS, command, run_ranks
from support.world import World

FIXTURES = TESTS / "fixtures" / "format-1"


def test_an_optimizer_state_goes_on_to_the_center_that_its_release_reached():
    saved, model = torch.load(FIXTURES / "optimizer.pt", weights_only=True), mlp()
    optimizer = easgd.EASGD(model.parameters(), 0.05, 3, momentum=0.9, model=model)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    take_steps(model, optimizer, range(5, 10))
    torch.testing.assert_close(flat(optimizer.center()), saved["center_after_10_steps"])


def test_a_delayed_optimizer_state_goes_on_with_its_pull_and_its_momentum():
    saved, model = torch.load(FIXTURES / "optimizer-delayed.pt", weights_only=True), mlp()
    optimizer = easgd.EASGD(model.parameters(), 0.05, 3, rule="delayed", center_momentum=0.5, wire="int8", model=model)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    take_steps(model, optimizer, range(7, 12))
    torch.testing.assert_close(flat(optimizer.center()), saved["center_after_12_steps"], rtol=0, atol=1e-3)


def test_a_state_from_before_fragments_loads_into_them():
    saved, model = torch.load(FIXTURES / "optimizer-delayed.pt", weights_only=True), mlp()
    settings = {"rule": "delayed", "center_momentum": 0.5, "wire": "int8", "fragments": 3}
    optimizer = easgd.EASGD(model.parameters(), 0.05, 3, model=model, **settings)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    then = flat(saved["optimizer"]["elastic"]["center"].values())
    assert torch.equal(flat(optimizer.center()), then)
    take_steps(model, optimizer, range(7, 12))
    expected = saved["center_after_12_steps"]
    assert (flat(optimizer.center()) - expected).norm() < 0.5 * (then - expected).norm()


def test_a_state_of_format_2_goes_on_with_each_fragments_pull():
    saved, model = torch.load(FIXTURES.parent / "format-2" / "optimizer.pt", weights_only=True), mlp()
    settings = {"rule": "delayed", "delay": 3, "center_momentum": 0.5, "wire": "int8", "fragments": 3}
    optimizer = easgd.EASGD(model.parameters(), 0.05, 4, model=model, **settings)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    take_steps(model, optimizer, range(9, 16))
    torch.testing.assert_close(flat(optimizer.center()), saved["center_after_16_steps"], rtol=0, atol=1e-4)


def from_an_islands_state(rank):
    saved = torch.load(FIXTURES.parent / "format-3" / "optimizer.pt", weights_only=True)
    (network := islands.network(width=3)).load_state_dict(saved["model"])
    model = islands.wrap(network, "fsdp2", islands.own_group(2))
    optimizer = islands.build(model, rule="delayed", tau=4, center_momentum=0.5, fragments=3)
    optimizer.load_state_dict(saved["optimizer"])
    islands.train(model, optimizer, range(9, 16), 0, rank % 2, 2)
    optimizer.finish()
    return islands.flat(optimizer.center()), saved["center_after_16_steps"]


def test_a_state_of_format_3_goes_on_in_islands_of_another_kind():
    torch.testing.assert_close(*run_ranks(4, from_an_islands_state)[0], rtol=0, atol=1e-4)


def from_streaming_islands_states(rank):
    saved = torch.load(FIXTURES.parent / "format-3" / "optimizers-streaming.pt", weights_only=True)[rank // 2]
    model = islands.wrap(network := islands.network(width=12), "ddp", islands.own_group(2))
    optimizer = islands.build(model, rule="streaming", tau=4, delay=2, wire="int8", center_momentum=0.5, fragments=1)
    network.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    again, before = optimizer.state_dict()["elastic"], saved["optimizer"]["elastic"]
    for kind in ("residuals", "averages"):
        torch.testing.assert_close(again[kind], before[kind], rtol=0, atol=0)
    islands.train(model, optimizer, range(9, 16), *divmod(rank, 2), 2)
    optimizer.finish()
    return islands.flat(optimizer.center()), saved["center_after_16_steps"]


def test_streaming_states_of_format_3_open_whole_and_go_on():
    torch.testing.assert_close(*run_ranks(4, from_streaming_islands_states)[0], rtol=0, atol=2e-3)


def test_an_exported_classifier_predicts(tmp_path):
    (tmp_path / "texts.txt").write_text("a saw\na cat\n")
    predictor = command("easgd.predict", FIXTURES / "classifier", tmp_path / "texts.txt")
    assert predictor.wait() == 0
    assert [line.split(",")[1] for line in predictor.output.splitlines()] == ["prediction", "tool", "animal"]


def test_an_export_without_its_frozen_weights_predicts_over_its_base(tmp_path, monkeypatch):
    (tmp_path / "texts.txt").write_text("the saw\nthe cat\n")
    monkeypatch.chdir(FIXTURES.parent / "format-2")  # its base.json names the folder beside it
    predictor = command("easgd.predict", "finetuned", tmp_path / "texts.txt")
    assert predictor.wait() == 0
    assert [line.split(",")[1] for line in predictor.output.splitlines()] == ["prediction", "tool", "animal"]


def test_a_checkpoint_resumes(tmp_path):
    (tmp_path / "run" / "checkpoints").mkdir(parents=True)
    shutil.copy(FIXTURES / "checkpoint.pt", tmp_path / "run" / "checkpoints" / "last.pt")
    runs.train(tmp_path / "run", workers=1)
    summary = runs.summary(tmp_path / "run")
    assert (summary["resumed_from_step"], summary["steps"], summary["samples"]) == (40, 120, 960)
    assert runs.checkpoint(tmp_path / "run")["tally"] == {"batches": 120}


def test_a_snapshot_resumes(tmp_path):
    (tmp_path / "center" / "snapshots").mkdir(parents=True)
    shutil.copy(FIXTURES / "snapshot.pt", tmp_path / "center" / "snapshots" / "last.pt")
    center = Center(tmp_path / "center")
    assert 0 < center.progress() < 1 and center.status()["job"]["best"]["accuracy"] > 0.5
    stranger = center.train(tmp_path / "stranger", "easgd.rule=delayed")
    assert stranger.wait() == 1 and "rule is delayed in this worker but elastic in the job" in stranger.output
    assert center.train(tmp_path / "worker").wait() == 0
    assert runs.summary(center.folder)["samples"] == 960 and runs.summary(center.folder)["resumed_from_step"] > 0


def go_on_adaptively(rank, size, saved):
    """Two workers of that many ranks each. With nothing `saved`, it begins a run and returns its state."""
    worker, part = divmod(rank, size)
    network, saved = islands.network(seed=0), copy.deepcopy(saved)  # the ranks were sent one shared memory
    if saved:
        network.load_state_dict(saved[worker]["model"])
    model = islands.wrap(network, "ddp" if size > 1 else None, islands.own_group(size))
    optimizer = islands.build(model, rule="streaming", tau=6, delay=2, wire="float32", fragments=1)
    if not saved:
        islands.train(model, optimizer, range(27), worker, part, size)
        return {"model": network.state_dict(), "optimizer": optimizer.state_dict()}
    optimizer.load_state_dict(saved[worker]["optimizer"])
    islands.train(model, optimizer, range(27, 40), worker, part, size)
    return islands.flat(optimizer.center())


@pytest.mark.parametrize(("version", "size"), [(4, 1), (5, 2), (6, 1), (7, 2)])
def test_a_state_with_an_adaptive_step_goes_on_to_the_same_center(version, size):
    """The center that counts is the one that 0.3.0 reaches. One inside optimizer.pt is from no release."""
    folder = FIXTURES.with_name(f"format-{version}")
    saved = torch.load(folder / "optimizer.pt", weights_only=True)
    assert saved["workers"][0]["optimizer"]["elastic"]["format_version"] == version
    center = run_ranks(2 * size, go_on_adaptively, size, saved["workers"])[0]
    torch.testing.assert_close(center, torch.load(folder / "center-after-40-steps.pt"), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("version", "gain", "advice"), [(2, None, None), (3, 1.5, copying_advice(120))])
def test_a_snapshot_keeps_its_adaptive_step_and_its_gains(version, gain, advice):
    world = World()
    world.center.load_state_dict(Snapshots(FIXTURES.with_name(f"snapshot-{version}")).load(read_only=True), world.now)
    assert world.center.state_dict(world.now)["identity"]["rule"]["step"] == "adaptive"
    summary = world.center.job.summary("interrupted", world.now)
    assert (summary.work, summary.gain, summary.advice) == ({"a": 0.75, "b": 0.25}, gain, advice)


def test_an_export_samples():
    assert json.loads((FIXTURES / "model" / "easgd.json").read_text())["format_version"] == 1
    sampler = command("easgd.sample", FIXTURES / "model", "--prompt", "abc", "--length", 6, "--temperature", 0.01)
    assert sampler.wait() == 0 and sampler.output == "abcdabcda\n"


def test_a_snapshot_with_a_template_is_pulled_as_a_whole_export(tmp_path):
    assert command("easgd.pull", FIXTURES / "center", "--output", tmp_path).wait() == 0
    sampler = command("easgd.sample", tmp_path, "--prompt", "abc", "--length", 6, "--temperature", 0.01)
    assert sampler.wait() == 0 and sampler.output == "abcdabcda\n"


def test_a_file_from_a_later_release_is_refused_and_kept(tmp_path):
    path = tmp_path / "run" / "checkpoints" / "step-00000040.pt"
    path.parent.mkdir(parents=True)
    torch.save(torch.load(FIXTURES / "checkpoint.pt", weights_only=True) | {"format_version": 99}, path)
    assert all("upgrade easgd" in output for output in runs.fail(tmp_path / "run")) and path.exists()
