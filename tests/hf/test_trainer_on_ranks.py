"""`ElasticTrainer` with no server, and what it refuses on either exchange."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from easgd.hf import ElasticMixin
from support import hub, runs
from support.processes import Child, free_port


def start(base, folder, per_rank=lambda rank: {}, **options):
    """With the environment of `torchrun`, and each as if on a machine with a disk of its own."""
    folder.mkdir(exist_ok=True)
    ranks = []
    for rank, place in enumerate(runs.launch(2)):
        own = options | per_rank(rank)
        arguments = own.pop("base", base), folder / str(rank), own.pop("elastic", {}), own
        ranks.append(Child(hub.script, *arguments, env=place))
    return ranks


@pytest.mark.e2e
@pytest.mark.parametrize(
    "elastic", [{}, {"tau": 2, "delay": 1, "wire": "int8", "center_momentum": 0}], ids=["defaults", "fixed"]
)
def test_ranks_exchange_in_place_of_ddp_and_evaluate_and_save_the_center(base, tmp_path, elastic):
    sizes = {"per_device_train_batch_size": 8, "learning_rate": 0.04, "elastic": elastic}
    options = sizes | {"eval_strategy": "epoch", "save_strategy": "epoch", "logging_steps": 7}
    one, two = (rank.result() for rank in start(base, tmp_path, lambda rank: {"pace": 0.02 * rank}, **options))
    assert sorted(hub.rows_seen(tmp_path / "0") + hub.rows_seen(tmp_path / "1")) == sorted([*range(hub.ROWS)] * 2)
    for other in (two["weights"], *(hub.load_adapter(base, tmp_path / "0" / n) for n in ("final", "checkpoint-30"))):
        torch.testing.assert_close(one["weights"], other, rtol=0, atol=0)
    assert one["loss"] == one["evaluations"][-1] < 3.5

    options = {"resume": str(tmp_path / "0" / "checkpoint-15"), "eval_on_start": True, "eval_strategy": "epoch"}
    resumed = start(base, tmp_path / "again", **sizes, **options)[0].result()
    assert resumed["evaluations"][:2] == pytest.approx([one["evaluations"][0]] * 2)
    assert resumed["loss"] < one["evaluations"][0] and len(resumed["rates"]) == 15
    # With the defaults, the clock decides when the ranks exchange, and a checkpoint lacks the center's momentum.
    if elastic:
        assert resumed["loss"] == pytest.approx(one["loss"], rel=0.03)


def test_every_rank_ends_with_the_best_center_although_only_one_has_its_file(base, tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 5, "save_steps": 5, "load_best_model_at_end": True}
    options |= {"greater_is_better": True, "callbacks": [transformers.EarlyStoppingCallback(2)]}
    one, two = (rank.result() for rank in start(base, tmp_path, **options))
    torch.testing.assert_close(one["weights"], two["weights"], rtol=0, atol=0)
    assert one["state"].global_step == 15 and one["loss"] == pytest.approx(one["evaluations"][0])


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ("base", "the same base model"),
        ({"per_device_train_batch_size": 8}, "per_device_train_batch_size is 4 in rank 0 but 8 in rank 1"),
    ],
)
def test_ranks_that_differ_are_all_told_how(base, tmp_path, difference, message):
    difference = {"base": hub.save_base(tmp_path / "other", seed=1)} if difference == "base" else difference
    ranks = start(base, tmp_path / "run", lambda rank: difference if rank else {})
    assert all(rank.wait() == 1 and message in rank.output for rank in ranks)


def twice(base, folder):
    trainer = hub.build(base, folder, {}, lora=False, max_steps=10, learning_rate=0.003, save_strategy="no")
    losses = [trainer.train().training_loss for _ in range(2)]
    trainer.save_model()
    return losses, trainer.model.state_dict()


def test_one_process_trains_a_whole_model_and_can_train_it_again(base, tmp_path):
    (first, second), weights = Child(twice, base, tmp_path).result()
    assert second < 0.9 * first
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), dict(weights), rtol=0, atol=0)


class Weighted(hub.ElasticTrainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.WeightedRandomSampler([1.0] * hub.ROWS, hub.ROWS)


def refuse_each(base, folder):
    server = {"server": f"127.0.0.1:{free_port()}"}
    for elastic, options, name in (
        ({"sever": "host:1"}, {}, "no option 'sever'"),
        ({}, {"auto_find_batch_size": True}, "auto_find_batch_size"),
        ({}, {"optim": "lomo"}, "optim=lomo"),
        ({}, {"optim": "schedule_free_adamw"}, "optim=schedule_free_adamw"),
        (server, {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "epoch"}, "reduce_lr_on_plateau"),
        (server, {"kind": Weighted}, "WeightedRandomSampler"),
    ):
        with pytest.raises(ValueError, match=name):
            hub.build(base, folder, elastic, **options).train()
    for key, name in (("deepspeed", "DeepSpeed"), ("fsdp", "FSDP")):
        setattr(arguments := transformers.TrainingArguments(folder, use_cpu=True), key, True)
        with pytest.raises(ValueError, match=f"cannot use {name}"):
            hub.ElasticTrainer(torch.nn.Linear(1, 1), arguments)


def test_what_cannot_work_is_refused_by_name(base, tmp_path):
    Child(refuse_each, base, tmp_path).result()
    assert not hub.rows_seen(tmp_path)
    with pytest.raises(TypeError, match="must come before"):
        type("Backwards", (transformers.Trainer, ElasticMixin), {})
