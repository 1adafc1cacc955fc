"""What an elastic `Trainer` says of other data, other settings, another transformers, and hooks that did not run."""

import sys

import datasets
import pytest
import torch
import transformers
from torch.utils.data import TensorDataset

import easgd
from easgd.hf import ElasticTrainer
from easgd.integrations import rows
from easgd.integrations.rows import data_digests
from support import hub
from support.centers import Center
from support.processes import Child

ROW = {"ids": [1, 2, 3], "text": "a", "chat": [{"role": "user", "content": "b"}], "score": 0.5}
EDITS = {"ids": [1, 2, 4], "text": "b", "chat": [{"role": "user", "content": "c"}], "score": 0.25}


@pytest.mark.parametrize("kind", [list, datasets.Dataset.from_list], ids=["list", "table"])
@pytest.mark.parametrize("column", EDITS)
def test_one_edited_row_changes_a_digest(kind, column):
    edited = [ROW] * 200
    edited[3] = ROW | {column: EDITS[column]}
    ours, same, theirs = (data_digests(training=kind(data)) for data in ([ROW] * 200, [ROW] * 200, edited))
    assert ours == same
    assert (ours.exact != theirs.exact, ours.inexact != theirs.inexact) == (column != "score", column == "score")


def test_the_sampled_digest_is_the_one_that_released_jobs_hold():
    data = [hub.row(number) for number in range(hub.ROWS)]
    assert data_digests(training=data).exact["the digest of some training rows"] == "950742f1f53d1e16"


def test_rows_that_are_seldom_augmented_or_slow_to_read_are_compared_by_a_sample(monkeypatch, caplog):
    class Augmented(TensorDataset):
        def __getitem__(self, row):
            return torch.randint(10**9, ()) if row == 3 else row

    assert list(data_digests(training=Augmented(torch.ones(200))).exact) == ["the digest of some training rows"]
    monkeypatch.setattr(rows, "READING_SECONDS", 0.0)
    assert len(data_digests(training=[ROW] * 200).exact) == 1 and "only 32 of them are compared" in caplog.text


def join_in_turn(base, folder, address):
    def join(name, **options):
        (folder / name).mkdir()
        hub.script(base, folder / name, {"server": address}, options | {"leave_at": 1, "save_strategy": "no"})

    join("first")
    join("second", weight_decay=0.1, adam_beta2=0.95, max_grad_norm=0.3)
    with pytest.raises(easgd.ExchangeError, match="the digest of all training rows is"):
        join("third", data=[hub.row(number + (number == 3)) for number in range(hub.ROWS)])


def test_a_machine_with_an_edited_row_is_refused_and_one_with_other_settings_is_told_which(base, tmp_path):
    (child := Child(join_in_turn, base, tmp_path, Center(tmp_path / "center").address)).result()
    for difference in ("weight_decay is 0 and 0.1 in", "betas is (0.9, 0.95) in", "max_grad_norm is 0.3 in"):
        assert child.output.count(difference) == 1


class KeepsDdp(ElasticTrainer):
    _wrap_model = transformers.Trainer._wrap_model


class KeepsItsOptimizer(ElasticTrainer):
    def training_step(self, *args, **kwargs):
        self.optimizer.optimizer = torch.optim.SGD(self.optimizer.param_groups)
        return super().training_step(*args, **kwargs)


class Generates(ElasticTrainer):
    num_generations = 4


def refuse_each(base, folder):
    def refused(cause, elastic=None, **options):
        with pytest.raises(ValueError, match=cause):
            hub.build(base, folder, elastic or {}, **options).train()

    refused("_wrap_model was not called", kind=KeepsDdp)
    refused("a step was taken without the elastic optimizer", kind=KeepsItsOptimizer)
    refused(
        "several generations for each prompt", {"server": "127.0.0.1:1"}, kind=Generates, data=hub.Stream(), max_steps=1
    )
    for name, version in (("transformers", "4.57.6"), ("transformers", "6.0.0.dev0"), ("accelerate", "1.9.0")):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys.modules[name], "__version__", version)
            refused(f"cannot work with {name} {version}; run: pip install")
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(transformers.Trainer, "_save_checkpoint")
        refused("Trainer has no method _save_checkpoint")
    spread = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1, device="meta"))
    spread.hf_device_map = {"0": 0, "1": 1}
    with pytest.raises(ValueError, match=r"spread over cpu and meta.*one worker for each GPU"):
        ElasticTrainer(spread, transformers.TrainingArguments(folder, use_cpu=True))


def test_a_trainer_that_would_not_train_elastically_is_refused_by_its_first_step(base, tmp_path):
    Child(refuse_each, base, tmp_path).result()
    assert len(hub.rows_seen(tmp_path)) == 4
