"""Mistakes get one short message before any training, and the default folder follows the settings."""

from dataclasses import dataclass
from typing import Annotated

import pytest
import torch

from easgd.cli.settings import CONFIGS, load
from easgd.util.errors import UsageError
from support import runs
from support.processes import command
from support.settings import quick_load


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+experiment=lstm easgd.tua=4", "easgd.tua is not a setting; did you mean easgd.tau"),
        ("+experiment=lstm +easgd.tua=4", "easgd.tua is not a setting"),
        ("+experiment=lstm lr=4", "did you mean optimizer.lr"),
        ("+experiment=lstm model.hiden_size=4", "did you mean model.hidden_size"),
        ("+experiment=lstm +model.hiden_size=4", "did you mean model.hidden_size"),
        ("+experiment=lstm easgd.tau=0", "easgd.tau=0 must be at least 1"),
        ("+experiment=lstm train.epochs=many", "train.epochs: Value 'many'"),
        ("+experiment=lstm easgd.alpha=-1", "easgd.alpha=-1.0 must be"),
        ("+experiment=lstm model.dropout=1", "model.dropout=1.0 must be"),
        ("+experiment=lstm optimizer.lr=nan", "optimizer.lr=nan must be above 0"),
        ("+experiment=lstm optimizer.weight_decay=inf", "optimizer.weight_decay=inf must be at least 0"),
        ("+experiment=lstm checkpoint.every_seconds=inf", "checkpoint.every_seconds=inf must be above 0"),
        ("+experiment=lstm data.val_share=nan", "data.val_share=nan must be at least 0 and below 0.5"),
        ("+experiment=lstm data.label_separator=''", "data.label_separator='' must be at least one character"),
        ("+experiment=cifar model.channels=[8,0]", r"model.channels=\[8, 0\] must be positive numbers"),
        ("+experiment=lstm optimizer.name=sgdw", "optimizer.name=sgdw must be one of sgd, eamsgd, adamw"),
        ("+experiment=lstm easgd.fragments=0", "easgd.fragments=0 must be a whole number of at least 1, or auto"),
        ("+experiment=lstm easgd.fragments=many", "easgd.fragments=many must be a whole number"),
        ("+experiment=lstm backend=gpu", "backend=gpu must be one of auto, cpu, cuda, mps"),
        ("+experiment=lstm exchange=gossip", "no config named exchange/gossip; choose from allreduce"),
        ("+experiment=lstm +task.colour=red", "colour"),
        ("+experiment=lstm task._target_=no.such.Task", "no.such.Task cannot be imported"),
        ("+experiment=lstm exchange.address=localhost:1", "together with exchange=server"),
        ("+experiment=lstm exchange=server exchange.address=localhost", "must be HOST:PORT"),
        ("+experiment=lstm exchange=server exchange.worker_id=../up", "exchange.worker_id='../up' must be"),
        ("+experiment=lstm seed", "cannot read the settings"),
        ("+experiment=lstm data.train", "cannot read the settings"),
        ("+experiment=ltsm", "no config named experiment/ltsm; choose from .*lstm"),
        ("experiment=lstm", r"\+experiment=NAME"),
        ("", r"add \+experiment=NAME"),
    ],
)
def test_a_mistake_is_named(overrides, message):
    with pytest.raises(UsageError, match=message) as refusal:
        quick_load(overrides.split())
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("easgd.alpha=0.7", "easgd.alpha=0.7 with beta=1.4 is unstable on 2 worker(s)"),
        ("eval.metric=acuracy", "eval.metric=acuracy must be one of loss, accuracy"),
        pytest.param(
            "backend=cuda",
            "use backend=cpu",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU"),
        ),
    ],
)
def test_a_setting_that_does_not_suit_the_job_is_one_line_before_any_training(tmp_path, override, message):
    for output in runs.fail(tmp_path / "run", override):
        assert message in output and len(output.splitlines()) == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.e2e
@pytest.mark.parametrize("words", ["--cfg seed=7", "--cfg job seed=7", "seed=6 --cfg seed=5 seed=7", "seed=7 --cfg"])
def test_the_flag_that_prints_the_settings_may_stand_anywhere(words):
    printer = command("easgd.train", "+experiment=quadratic", *words.split())
    assert printer.wait() == 0 and "seed: 7" in printer.output


def test_a_value_is_converted_to_its_type_before_its_limits_are_checked():
    config, _ = load(["+experiment=quadratic", "optimizer.lr=1", "train.batch_size='3'", "model.curvatures=[1,'2']"])
    assert repr([config.optimizer.lr, config.train.batch_size, config.model["curvatures"]]) == "[1.0, 3, [1.0, 2.0]]"


@pytest.mark.parametrize(
    ("key", "typed", "value"),
    [
        ("exchange.address", "[::1]:29600", None),
        ("++exchange.address", "[2001:db8::7]:29600", None),
        ("exchange.address", "'[::1]:29600'", "[::1]:29600"),
        ("data.train", "[2024] tickets.csv", None),
        ("data.text_column", "{text} (en)", None),
        ("run.name", "größe, 2", None),
        ("run.name", "a,b", None),
        ("run.name", "1e3", "1000.0"),
        ("eval.metric", "f1/Bed (动物)", None),
        ("run.dir", "${run.name}/é", "lstm/é"),
    ],
)
def test_an_address_or_a_name_needs_no_quotes_of_hydras(key, typed, value):
    config, _ = load(["+experiment=lstm", "exchange=server", f"{key}={typed}"])
    assert config.flat()[key.lstrip("+")] == (value or typed)


@pytest.mark.parametrize("generation", [0, None])
def test_the_tests_own_shortcut_gives_the_same_settings(generation):
    overrides = ["+experiment=lstm", "exchange=server", "easgd.rule=streaming", "data.train=[a] b.csv", "run.dir=/a b"]
    assert quick_load(overrides, None, generation)[0] == load(overrides, None, generation)[0]


@dataclass
class OwnModel:
    width: Annotated[int, "a remark"] = 2

    def __post_init__(self):
        if self.width % 2:
            raise UsageError("model.width must be even")


def own_task(model: OwnModel):
    return model


def test_a_dataclass_of_ones_own_keeps_its_own_checks():
    target = f"+task._target_={__name__}.own_task"
    assert load([target, "+model.width='-4'"])[1]() == OwnModel(-4)
    with pytest.raises(UsageError, match="must be even"):
        load([target, "+model.width=3"])


def test_ranks_with_different_settings_are_refused(tmp_path):
    for output in runs.fail(tmp_path / "run", per_rank=lambda rank: [f"easgd.tau={4 + rank}"]):
        assert "easgd.tau is 4 in rank 0 but 5 in rank 1" in output


def test_the_default_folder_changes_with_the_result_and_with_nothing_else():
    def folder(*overrides):
        return quick_load(["+experiment=lstm", *overrides])[0].run_dir()

    assert folder().match("outputs/lstm-????????")
    assert folder() == folder("checkpoint.every_steps=7", "backend=cpu", "log.every_steps=3", "exchange.timeout=9")
    assert folder() == folder("easgd.offload=true") == folder("easgd.fragments=1", "easgd.buffers=[]")
    assert len({folder(), folder("easgd.fragments=auto"), folder("easgd.buffers=[*.codebook]")}) == 3
    assert len({folder(), folder("seed=1"), folder("easgd.tau=3"), folder("model.hidden_size=3")}) == 4


@pytest.mark.parametrize("name", sorted(path.stem for path in (CONFIGS / "experiment").glob("*.yaml")))
def test_every_experiment_passes_the_checks(name):
    assert quick_load([f"+experiment={name}"])[0].run.name == name
