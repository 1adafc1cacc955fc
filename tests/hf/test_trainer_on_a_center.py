"""`ElasticTrainer` with a server: one job, shared by unlike machines."""

import shutil
from collections import Counter
from itertools import groupby
from statistics import fmean

import datasets
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from easgd.hf import ElasticMixin
from easgd.integrations.rows import data_digests
from easgd.integrations.stream import NumberedStream
from support import hub, runs
from support.centers import Center
from support.processes import TESTS, Child, wait_until

EVALUATING = {"eval_strategy": "steps", "eval_steps": 20, "save_steps": 20}


def machine(base, center, folder, **options):
    return Child(hub.script, base, folder, {"server": center.address, "worker_id": folder.name}, options)


def assert_same(*weights):
    for other in weights[1:]:
        torch.testing.assert_close(weights[0], other, rtol=0, atol=0)


@pytest.mark.e2e
def test_unlike_machines_share_one_budget_and_end_with_one_model(base, tmp_path, patient_center):
    center, fast, slow = Center(tmp_path / "center"), tmp_path / "fast", tmp_path / "slow"
    first = machine(base, center, fast, pace=0.02, company=[slow], report_to="tensorboard", **EVALUATING)
    wait_until(lambda: (fast / "here").exists() or not first.running, "the first machine")
    unlike = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "bf16": True}
    ignored = {"num_train_epochs": 9, "learning_rate": 0.5}
    second = machine(base, center, slow, pace=0.15, dataloader_num_workers=0, **unlike, **ignored, **EVALUATING)
    one, two = first.result(), second.result()

    seen = Counter(hub.rows_seen(fast) + hub.rows_seen(slow))
    assert seen == dict.fromkeys(range(hub.ROWS), 2)
    assert "epochs=9.0 is ignored: the job's is 2.0" in second.output and "learning_rate=0.5 is ign" in second.output
    assert 0.015 < max(two["rates"]) <= 0.02 and min(one["rates"] + two["rates"]) < 0.001
    # Whichever machine gets a row, its rate is that of one schedule, which falls from 0.02 to 0.
    rows = {"fast": 4 * one["state"].global_step, "slow": 6 * two["state"].global_step}
    work = {name: own / sum(rows.values()) for name, own in rows.items()}
    assert work["fast"] * fmean(one["rates"]) + work["slow"] * fmean(two["rates"]) == pytest.approx(0.01, rel=0.15)
    assert one["evaluations"] == two["evaluations"] and len(one["evaluations"]) >= 2
    assert one["loss"] == pytest.approx(one["evaluations"][-1], rel=0.05) and one["loss"] < 3.5
    assert one["epochs"] == 2 and one["state"].epoch == two["state"].epoch == 2

    exports = center.folder / "model", fast / "final", slow / f"checkpoint-{two['state'].global_step}"
    assert_same(one["weights"], two["weights"], *(hub.load_adapter(base, folder) for folder in exports))
    assert not {"model.safetensors", "training_args.bin"} & {path.name for path in exports[0].iterdir()}
    summary = runs.summary(center.folder)
    assert (summary["status"], summary["samples"], summary["workers"]) == ("completed", 2 * hub.ROWS, 2)
    assert summary["metrics"]["val"] == {"loss": one["evaluations"][-1]}
    assert [value for _, value in runs.curves(center.folder, "center")["center/val_loss"]] == pytest.approx(
        one["evaluations"]
    )
    job_steps = [step for step, _ in runs.curves(center.folder, "center")["center/val_loss"]]
    assert one["evaluation_steps"] == two["evaluation_steps"] == job_steps
    assert job_steps[-1] == 120 > one["state"].global_step
    assert summary["work"] == pytest.approx(work, abs=0.01) and 1 < summary["throughput_over_fastest"] <= 2
    assert summary["step_length"] >= 1 and runs.curves(center.folder, "center")["center/throughput_over_fastest"]
    assert runs.curves(center.folder, "worker-fast")["worker/loss"] and list(fast.glob("runs/*/events.*"))


@pytest.mark.e2e
def test_a_killed_machines_rows_are_trained_again_and_it_resumes(base, tmp_path):
    center, stays, dies = Center(tmp_path / "center", "--lost-after", 2), tmp_path / "stays", tmp_path / "dies"
    shared = {"num_train_epochs": 1, "save_steps": 4, "resume": True, "pace": 0.05}
    steady = machine(base, center, stays, company=[dies], leave_at=12, dataloader_num_workers=0, **shared)
    assert machine(base, center, dies, company=[stays], die_at=10, **shared).wait() == -9
    assert steady.result()["state"].global_step == 12 and center.progress() < 1
    (dies / "checkpoint-10").mkdir()  # as a kill in the middle of a save leaves it
    assert machine(base, center, dies, **shared | {"pace": 0}).result()["first_step"] == 8
    assert set(hub.rows_seen(stays) + hub.rows_seen(dies)) == set(range(hub.ROWS))
    assert runs.summary(center.folder)["samples"] == hub.ROWS


def test_a_machine_alone_follows_the_schedule_of_a_plain_trainer(base, tmp_path):
    options = {"max_steps": 30, "warmup_steps": 5, "lr_scheduler_type": "cosine", "gradient_accumulation_steps": 2}
    elastic = machine(base, Center(tmp_path / "center"), tmp_path / "elastic", **options)
    plain = Child(hub.script, base, tmp_path / "plain", None, options | {"kind": transformers.Trainer})
    assert elastic.result()["rates"] == pytest.approx(plain.result()["rates"])


def test_early_stopping_ends_the_job_for_all_with_the_best_center(base, tmp_path, constants):
    """The highest loss counts as best, so that the first evaluation wins. Both run in one output_dir."""
    constants["easgd.leasing.dispatcher.LEASE_SECONDS"] = 0.0  # or on a fast machine the loss would level out before it
    center, folders = Center(tmp_path / "center"), [tmp_path / "a", tmp_path / "b"]
    options = {"num_train_epochs": 100, "load_best_model_at_end": True, "greater_is_better": True, "pace": 0.02}
    options |= {"callbacks": [transformers.EarlyStoppingCallback(2)], "output_dir": str(tmp_path / "shared")}
    machines = [machine(base, center, folder, company=folders, **options, **EVALUATING) for folder in folders]
    one, two = (child.result() for child in machines)
    assert runs.summary(center.folder)["status"] == "stopped_early" and one["state"].epoch < 20
    assert one["loss"] == pytest.approx(max(one["evaluations"]), rel=0.02) and one["loss"] > 1.1 * min(
        one["evaluations"]
    )
    assert_same(one["weights"], two["weights"], hub.load_adapter(base, one["state"].best_model_checkpoint))
    assert one["output_dir"] != two["output_dir"]


def test_a_machine_that_resumes_does_not_count_old_evaluations_against_its_patience(base, tmp_path):
    center, options = Center(tmp_path / "center"), {"eval_strategy": "steps", "eval_steps": 4, "save_steps": 4}
    options |= {"metric_for_best_model": "loss", "learning_rate": 0.002, "max_steps": 60, "pace": 0.1}
    options |= {"callbacks": [transformers.EarlyStoppingCallback(2)], "resume": True}
    first = machine(base, center, tmp_path / "a", leave_at=48, **options).result()
    (tmp_path / "a").rename(tmp_path / "b")  # and so it has another name, as it does by default
    second = machine(base, center, tmp_path / "b", **options).result()
    # Two evaluations in a row may find the center unchanged. Old ones that came again would not be in a row.
    distinct = [loss for loss, _ in groupby(second["evaluations"])]
    assert len(first["evaluations"]) > 2 and len(set(distinct)) == len(distinct), second["evaluations"]
    assert runs.summary(center.folder)["status"] == "completed"


def test_an_evaluation_without_a_loss_does_not_cost_the_run(base, tmp_path):
    center, unlabelled = Center(tmp_path / "center"), [hub.row(0) | {"labels": [-100] * 9}]
    child = machine(base, center, tmp_path / "a", max_steps=10, held_out=unlabelled, **EVALUATING)
    assert_same(child.result()["weights"], hub.load_adapter(base, center.folder / "model"))
    assert "eval_loss is nan" in child.output


def refusals(base, other_base, folder, address):
    messages = []
    for model, options in (
        (other_base, {}),
        (base, {"lora": {"lora_alpha": 99}}),
        (base, {"lora": {"r": 2}}),
        (base, {"data": [hub.row(number) for number in reversed(range(hub.ROWS))]}),
    ):
        with pytest.raises(Exception, match="refused") as error:
            hub.build(model, folder, {"server": address}, **options).train()
        messages.append(str(error.value))
    return messages


def test_another_base_adapter_or_data_set_is_refused_by_its_difference(base, tmp_path):
    center = Center(tmp_path / "center")
    machine(base, center, tmp_path / "first", leave_at=2).result()
    other = hub.save_base(tmp_path / "other-base", seed=1)
    of_base, of_alpha, of_rank, of_data = Child(refusals, base, other, tmp_path / "second", center.address).result()
    assert "embed_tokens.weight" in of_base and "the same base model" in of_base
    assert "the adapter's lora_alpha is" in of_alpha and "99" in of_alpha
    assert "the adapter's r is" in of_rank and "training rows" in of_data


def test_a_stream_is_shared_by_row_numbers(base, tmp_path, patient_center):
    center, folders = Center(tmp_path / "center"), [tmp_path / "a", tmp_path / "b"]
    options = {"data": hub.Stream(), "max_steps": 75, "company": folders, "pace": 0.02}
    assert_same(*(child.result()["weights"] for child in [machine(base, center, f, **options) for f in folders]))
    seen = [Counter(hub.rows_seen(folder)) for folder in folders]
    expected = Counter(number % hub.ROWS for number in range(300))
    assert all(seen) and seen[0] + seen[1] == expected


@given(st.integers(1, 9), st.lists(st.integers(0, 40), max_size=20))
def test_a_streams_rows_can_be_read_in_any_order(length, rows):
    stream = NumberedStream(range(length))
    assert [stream[row] for row in rows] == [row % length for row in rows]


def test_a_stream_shows_life_while_it_skips_rows():
    signs = []
    assert NumberedStream(range(9), lambda: signs.append(1))[5] == len(signs) == 5


def test_texts_tell_data_sets_apart_but_the_paths_of_files_do_not(tmp_path):
    (tmp_path / "a").touch(), (tmp_path / "b").touch()
    texts = "long " * 999, "short", str(tmp_path / "a"), str(tmp_path / "b")
    long, short, here, there = (data_digests(training=[{"text": text}]) for text in texts)
    assert long != short and here == there


def supervised(base, folder, address, batch_size):
    import peft
    import trl

    class ElasticSFTTrainer(ElasticMixin, trl.SFTTrainer):
        pass

    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    sizes = {"per_device_train_batch_size": batch_size, "num_train_epochs": 1, "learning_rate": 0.02}
    trainer = ElasticSFTTrainer(
        str(base),
        trl.SFTConfig(str(folder), use_cpu=True, bf16=False, logging_steps=5, report_to="none", **sizes),
        train_dataset=datasets.Dataset.from_list([{"messages": chat}] * 160),
        peft_config=peft.LoraConfig(target_modules="all-linear"),
        elastic={"server": address},
    )
    trainer.train()
    return hub.trained(trainer.model), [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.e2e
def test_the_mixin_makes_trls_trainer_elastic(base, tmp_path):
    center = Center(tmp_path / "center")
    weights, losses = Child(supervised, base, tmp_path / "a", center.address, 4).result()
    assert losses[-1] < 0.7 * losses[0] and runs.summary(center.folder)["samples"] == 160
    assert_same(weights, hub.load_adapter(base, center.folder / "model"))


def test_a_released_checkpoint_gives_a_center_that_lost_its_folder_the_job_again(base, tmp_path):
    shutil.copytree(TESTS / "fixtures" / "format-1" / "hf-checkpoint", tmp_path / "a" / "checkpoint-40")
    center = Center(tmp_path / "center")
    result = machine(base, center, tmp_path / "a", resume=True).result()
    assert result["first_step"] == 40 and runs.summary(center.folder)["resumed_from_step"] > 10
    assert runs.summary(center.folder)["samples"] == 2 * hub.ROWS and result["rates"][0] < 0.019
