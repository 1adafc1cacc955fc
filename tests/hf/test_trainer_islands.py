"""`ElasticTrainer` with each node as one worker."""

from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

from support import hub, runs
from support.centers import Center
from support.processes import Child, wait_until

FIXED = {"rule": "delayed", "tau": 3}


def start(base, folders, kinds, elastic, size=2, **options):
    """A node for each kind."""
    return [
        Child(hub.script, base, folders[rank // size], elastic | {"island": kinds[rank // size]}, options, env=place)
        for rank, place in enumerate(runs.launch(*[size] * len(kinds)))
    ]


def assert_same(*weights):
    for other in weights[1:]:
        torch.testing.assert_close(weights[0], other, rtol=0, atol=0)


@pytest.mark.e2e
def test_islands_of_both_kinds_exchange_by_all_reduce_save_whole_models_and_resume(base, tmp_path):
    options = {"lora": False, "learning_rate": 0.003, "eval_strategy": "steps", "eval_steps": 6, "save_steps": 6}
    options |= {"max_steps": 12, "load_best_model_at_end": True, "greater_is_better": True, "logging_steps": 2}
    folders = [tmp_path / "first", tmp_path / "second"]
    results = [rank.result() for rank in start(base, folders, ["fsdp2", "ddp"], FIXED, **options)]
    best, last = results[0]["evaluations"]
    assert last < best == pytest.approx(results[0]["loss"])  # the higher loss counts as better here
    saved = [load_file(folders[0] / name / "model.safetensors") for name in ("final", "checkpoint-6")]
    assert_same(*saved, *(result["weights"] for result in results))
    assert len(set(hub.rows_seen(folders[0]) + hub.rows_seen(folders[1]))) == 12 * 4 * 4

    options |= {"resume": str(folders[0] / "checkpoint-6"), "load_best_model_at_end": False}
    resumed = [rank.result() for rank in start(base, [tmp_path / "again"] * 2, ["ddp", "fsdp2"], FIXED, **options)]
    assert resumed[0]["loss"] == pytest.approx(last, rel=0.05) and resumed[2]["rates"] == results[2]["rates"][6:]


def test_an_island_weighs_its_tokens_as_one_rank_with_twice_the_batch_does(base, tmp_path):
    data = [hub.row(number) | {"labels": [-100] * (2 + number % 6) + [5] * (7 - number % 6)} for number in range(32)]
    options = {"data": data, "num_train_epochs": 1, "save_strategy": "no", "optim": "sgd", "seeded": True}
    results = []
    for kind, size in (("fsdp2", 2), ("ddp", 2), (None, 1)):
        elastic = FIXED | {"server": Center(tmp_path / f"center-{kind}").address}
        own = options | {"per_device_train_batch_size": 8 // size}
        results.append(start(base, [tmp_path / f"{kind}"], [kind], elastic, size, **own))
    *islands, plain = (ranks[0].result()["weights"] for ranks in results)
    for weights in islands:
        torch.testing.assert_close(weights, plain, rtol=0, atol=1e-6)


@pytest.mark.parametrize("data", [None, hub.Stream()], ids=["rows", "a stream"])
def test_islands_share_a_centers_job_and_end_with_its_adapter(base, tmp_path, data, patient_center):
    center, folders = Center(tmp_path / "center"), [tmp_path / "fsdp2", tmp_path / "ddp"]
    options = {"data": data, "max_steps": 30, "eval_strategy": "steps", "eval_steps": 15, "save_steps": 4}
    options |= {"company": folders, "pace": 0.05, "accelerator_config": {"dispatch_batches": False}}
    ranks = [rank for own in folders for rank in start(base, [own], [own.name], {"server": center.address}, **options)]
    wait_until(lambda: not all(rank.running for rank in ranks), "the job")
    results = [rank.result() for rank in ranks]
    exports = center.folder / "model", folders[0] / "final", folders[1] / "final"
    assert_same(*(result["weights"] for result in results), *(hub.load_adapter(base, path) for path in exports))
    seen = Counter(hub.rows_seen(folders[0]) + hub.rows_seen(folders[1]))
    assert seen == dict.fromkeys(range(hub.ROWS), 1) and all(map(hub.rows_seen, folders))
    assert runs.summary(center.folder)["workers"] == 2 and results[0]["loss"] < 4
    assert (folders[0] / "checkpoint-4" / "easgd_job.json").exists()


@pytest.mark.parametrize(
    ("kind", "elastic", "message"),
    [("ddp", {}, "nobody to exchange with"), (None, {"server": "127.0.0.1:1"}, "give elastic island=")],
)
def test_one_node_needs_both_an_island_and_a_server_or_neither(base, tmp_path, kind, elastic, message):
    assert all(rank.wait() == 1 and message in rank.output for rank in start(base, [tmp_path], [kind], elastic))
