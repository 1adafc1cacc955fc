"""A run that an earlier release began resumes by the same command, with the settings that it began with.

`fixtures/upgrade` has three runs that the first release began and was told to stop, less their logs and curves.
"""

import json
import os
import shutil
import sys

import pytest
import torch
import yaml

from easgd import train
from easgd.cli import settings, upgrade
from easgd.cli.upgrade import RunSettings
from easgd.training.history import EARLIER_DEFAULTS
from support import pins, runs
from support.centers import Center
from support.processes import Child, free_port
from support.settings import quick_load

SHORT = ["train.epochs=0.1", "log.paths_every_steps=null"]
ALLREDUCE, ALLREDUCE_DIR = ["+experiment=own", *SHORT], "outputs/own-e4c26574"
HOSTED, HOSTED_DIR = ["+experiment=quadratic", "exchange=server", *SHORT], "outputs/quadratic-a4c86d13"
DIALLING, DIALLING_DIR = [*HOSTED, "seed=1", "exchange.worker_id=a"], "outputs/quadratic-4674037a"
RELEASED_CENTER = [0.1301240473985672, 0.23647171258926392]  # where the first release itself ends ALLREDUCE
OWN = pins.FIXTURES / "own"
CHANGES = {
    "experiment/quadratic.yaml": {"easgd.rule": "delayed", "optimizer.lr": 0.011, "optimizer.momentum": 0.11},
    "config.yaml": {"schedule.floor": 0.11},
    "exchange/allreduce.yaml": {"exchange.timeout": 111},
}


def assert_as_pinned(pin, generation):
    command = pin["command"]
    config, _ = settings.load(command.split(), OWN, generation)
    assert config.flat() == config.added_keys() | pin["settings"], f"record this in training/history.py: {command}"
    assert str(config.run_dir()) == pin["folder"], command


@pytest.mark.parametrize("generation", range(len(EARLIER_DEFAULTS) + 1))
def test_every_new_key_and_changed_default_is_recorded(generation):
    for pin in pins.read_pins(generation).values():
        assert_as_pinned(pin, generation)


def test_todays_defaults_are_pinned():
    assert set(pins.commands()) <= set(pins.read_pins(len(EARLIER_DEFAULTS))), "run python tests/support/pins.py"


def test_a_users_own_experiment_outranks_a_later_shipped_one_of_its_name(tmp_path):
    (tmp_path / "experiment").mkdir()
    shutil.copy(OWN / "experiment" / "own.yaml", tmp_path / "experiment" / "gpt.yaml")
    assert settings.load(["+experiment=gpt"], tmp_path)[0].task == settings.load(["+experiment=own"], OWN)[0].task


@pytest.fixture
def node(tmp_path, monkeypatch):
    """A working directory in which the first release left its runs."""
    monkeypatch.chdir(shutil.copytree(pins.FIXTURES, tmp_path / "node"))
    return tmp_path / "node"


@pytest.fixture
def later(tmp_path, monkeypatch):
    """Makes this a release with the defaults in CHANGES. Returns its configs and its history, for other processes."""
    configs = shutil.copytree(settings.CONFIGS, tmp_path / "configs")
    before = quick_load(["+experiment=quadratic"])[0].flat()
    for name, changes in CHANGES.items():
        tree = yaml.safe_load((configs / name).read_text())
        for key, value in changes.items():
            section, field = key.split(".")
            (tree if section == "exchange" else tree.setdefault(section, {}))[field] = value
        (configs / name).write_text("# @package _global_\n" * name.startswith("experiment") + yaml.safe_dump(tree))
    monkeypatch.setattr(settings, "CONFIGS", configs)
    monkeypatch.setattr(upgrade, "load", quick_load)
    EARLIER_DEFAULTS.append({name: {key: before[key] for key in changes} for name, changes in CHANGES.items()})
    yield configs, list(EARLIER_DEFAULTS)
    EARLIER_DEFAULTS.pop()


def trainer(release, folder, arguments):
    if release:
        settings.CONFIGS, EARLIER_DEFAULTS[:] = release
    upgrade.load = quick_load
    os.chdir(folder)
    sys.argv = ["easgd.train", "--config-dir", str(OWN), *arguments]
    return train.main()


def finish(release, folders, arguments):
    """A rank in each folder. Returns what rank 0 printed."""
    launch = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(len(folders))}
    ranks = [
        Child(trainer, release, folder, arguments, env=launch | {"RANK": str(rank)})
        for rank, folder in enumerate(folders)
    ]
    assert [rank.result() for rank in ranks] == [0] * len(ranks), "\n".join(rank.output for rank in ranks)
    return ranks[0].output


def chosen(*overrides):
    return RunSettings(overrides, OWN).on_this_node()[0]


def test_a_users_own_lora_experiment_reads_chats_the_old_way_only_in_a_run_that_began_so(node):
    command = "+task._target_=easgd.tasks.lora.LoRA"
    assert not chosen(command).data["legacy_chats"]
    pin = pins.read_pins(1)[command]
    (node / pin["folder"]).mkdir()
    (node / pin["folder"] / "config.yaml").write_text(yaml.safe_dump({"easgd": {}} | pin["settings"]))
    assert chosen(command).kept_defaults["data.legacy_chats"]


@pytest.mark.parametrize("defaults_changed", [False, True])
def test_a_run_ends_where_its_own_release_would_have(node, request, defaults_changed):
    output = finish(request.getfixturevalue("later") if defaults_changed else None, [node, node], ALLREDUCE)
    folder = node / ALLREDUCE_DIR
    assert runs.summary(folder)["resumed_from_step"] == 19 and "from here on" not in output
    torch.testing.assert_close(runs.checkpoint(folder)["center"]["point"], torch.tensor(RELEASED_CENTER))
    if defaults_changed:
        assert "keeps easgd.rule=elastic" in output and "optimizer.momentum" not in output
        assert "keeps optimizer.lr=0.04" in (folder / "logs" / "rank-1.log").read_text()


def test_a_new_node_takes_the_folder_and_the_defaults_from_one_that_has_the_run(node, later, tmp_path):
    (new := tmp_path / "new").mkdir()
    assert "keeps optimizer.lr=0.04" in finish(later, [new, node], ALLREDUCE)
    assert [str(path.relative_to(new)) for path in new.glob("outputs/*")] == [ALLREDUCE_DIR]
    assert runs.summary(new / ALLREDUCE_DIR)["resumed_from_step"] == 19


def test_under_an_explicit_folder_the_command_wins_with_a_warning(node, later):
    (node / HOSTED_DIR).rename(node / "mine")
    output = finish(later, [node, node], [*HOSTED, "run.dir=mine", "optimizer.lr=0.02"])
    assert "optimizer.lr is 0.02 from here on; up to step 9 it was 0.04" in output and output.count("here on") == 1
    assert "keeps easgd.rule=elastic" in output and "keeps optimizer.lr" not in output
    assert runs.summary(node / "mine")["resumed_from_step"] == 13


@pytest.mark.e2e
def test_a_worker_rejoins_a_standalone_center(node, later):
    center = Center(node / "center")
    output = finish(later, [node], [*DIALLING, f"exchange.address={center.address}"])
    assert "a resumes at its step 9" in output and "keeps easgd.rule=elastic" in output and "here on" not in output
    assert center.process.wait() == 0 and runs.summary(center.folder)["resumed_from_step"] == 7
    assert runs.checkpoint(node / DIALLING_DIR / "workers" / "a")["settings"]["optimizer.lr"] == 0.04


def test_a_hosted_run_is_found_and_a_checkpoint_alone_tells_its_defaults(node, later):
    assert str(chosen(*HOSTED).run_dir()) == HOSTED_DIR
    (node / "mine").mkdir()
    shutil.copytree(node / HOSTED_DIR / "checkpoints/worker-1", node / "mine/checkpoints/worker-1")
    assert chosen(*HOSTED, "run.dir=mine").optimizer.lr == 0.04


def test_a_command_that_only_the_earlier_defaults_allow_still_resumes(node, later):
    (node / HOSTED_DIR).rename(node / "mine")
    config = chosen(*HOSTED, "run.dir=mine", "easgd.alpha=1.2")  # too large for the delayed rule
    assert config.easgd.rule == config.kept_defaults["easgd.rule"] == "elastic"


@pytest.mark.parametrize("folder", [[], ["run.dir=mine"]], ids=["default", "explicit"])
def test_a_new_run_takes_the_new_defaults_and_stays_with_them(node, later, folder):
    def begin(config):
        config.run_dir().mkdir()
        (config.run_dir() / "config.yaml").write_text(config.to_yaml())
        return config

    earlier = [f"{key}={json.dumps(value)}" for values in later[1][-1].values() for key, value in values.items()]
    begin(chosen("+experiment=quadratic", *earlier))  # another run, which must not pass for an earlier release's
    first = begin(chosen("+experiment=quadratic", *folder))
    again = chosen("+experiment=quadratic", *folder)
    assert (first.optimizer.lr, first.exchange.timeout, again.kept_defaults) == (0.011, 111, {})
    assert (again, again.run_dir()) == (first, first.run_dir())


def test_a_changed_default_fails_the_check_until_it_is_recorded(later):
    pin = pins.read_pins(0)["+experiment=quadratic"]  # every change in CHANGES reaches it
    assert_as_pinned(pin, 0)
    del EARLIER_DEFAULTS[-1]["config.yaml"]
    with pytest.raises(AssertionError, match="record this"):
        assert_as_pinned(pin, 0)
