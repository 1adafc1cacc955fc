"""`easgd.train` with each node as one worker."""

from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

from support import islands, runs
from support.centers import Center
from support.processes import torchrun, wait_until
from support.toy import together

KINDS = ["ddp", "fsdp2"]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "text"
    path.write_text("the quick brown fox jumps over the lazy dog\n" * 300)
    return path


def small_gpt(text, *more):
    sizes = ["model.layers=1", "model.width=18", "model.heads=3", "model.context=16", "model.vocab_size=261"]
    rule = ["easgd.rule=delayed", "easgd.wire=null", "easgd.tau=3"]
    return ["+experiment=gpt", f"data.train={text}", "backend=cpu", "train.steps=14", *sizes, *rule, *more]


def test_a_transformer_on_two_islands_ends_as_on_two_workers_with_twice_the_batch(tmp_path, text):
    plain, joined = tmp_path / "plain", tmp_path / "islands"
    runs.train(plain, "train.accumulate=2", job=small_gpt(text))
    runs.train(joined, nodes=[2, 2], per_rank=lambda rank: [f"easgd.island={KINDS[rank // 2]}"], job=small_gpt(text))
    ours, theirs = (load_file(folder / "model" / "model.safetensors") for folder in (joined, plain))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-3)  # Muon works in bfloat16
    ours, theirs = runs.summary(joined), runs.summary(plain)
    assert ours["metrics"]["test"] == pytest.approx(theirs["metrics"]["test"], rel=1e-2)
    assert (ours["workers"], ours["samples"]) == (2, theirs["samples"])


@pytest.mark.parametrize("kind", KINDS)
def test_islands_resume_exactly_after_a_kill_and_plain_workers_can_go_on_from_there(tmp_path, kind):
    calm, broken = tmp_path / "calm", tmp_path / "broken"
    job = f"easgd.island={kind}", "model.width=200", "easgd.wire=int4"  # so wide that every rank has a stripe
    job += ("train.epochs=2",)
    runs.train(calm, *job, nodes=[2, 2])
    outputs = runs.fail(broken, *job, nodes=[2, 2], faults=[[3, 12, "kill"]])
    assert all("lost contact" in output and "Traceback" not in output for output in outputs[:3]), outputs
    runs.train(broken, *job, nodes=[2, 2])
    assert runs.summary(broken)["resumed_from_step"] == 10
    runs.assert_same_center(broken, calm)
    assert runs.summary(calm)["metrics"]["val"]["rows"] == 101
    runs.train(calm, *job[1:], "train.epochs=4")
    assert runs.summary(calm)["resumed_from_step"] == 15 and runs.summary(calm)["metrics"]["test"]["accuracy"] > 0.8


@pytest.mark.e2e
def test_a_hosted_center_leases_rows_to_unlike_nodes(tmp_path, patient_center):
    folder, kinds = tmp_path / "run", ["fsdp2"] * 2 + ["ddp"] * 3 + ["null"]
    options = {"nodes": [2, 3, 1], "per_rank": lambda rank: [f"easgd.island={kinds[rank]}"]}
    options |= {"faults": together(6, steps=1), "step_seconds": 0.02}
    runs.train(folder, "exchange=server", "easgd.rule=streaming", "easgd.tau=auto", "train.epochs=8", **options)
    summary = runs.summary(folder)
    assert (summary["workers"], summary["samples"]) == (3, 8 * 240) and summary["metrics"]["test"]["accuracy"] > 0.8
    seen = [runs.rows_seen(folder, rank) for rank in range(6)]
    rows = [row for ranks in (seen[:2], seen[2:5], seen[5:]) for row in islands.rows_trained(*ranks)]
    assert seen[0] != seen[1] and Counter(rows) == dict.fromkeys(range(240), 8)


@pytest.mark.e2e
def test_an_island_that_loses_a_rank_is_restarted_and_rejoins_while_the_others_train_on(tmp_path):
    center, folder = Center(tmp_path / "center"), tmp_path / "sharded"
    job = ["easgd.rule=delayed", "train.epochs=1000", "eval.every_epochs=20"]
    dialling = ["exchange=server", f"exchange.address={center.address}", *job, "exchange.worker_id=sharded"]
    launcher = torchrun(
        *["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1", "-m", "easgd.train"],
        *[*runs.TOY, f"run.dir={folder}", *dialling, "easgd.island=fsdp2"],
        env=runs.toy_environment(folder, faults=[[1, 12, "kill"]], step_seconds=0.05),
    )
    single = center.train(tmp_path / "single", *job, "exchange.worker_id=single", step_seconds=0.1)
    wait_until(lambda: runs.rows_seen(tmp_path / "single", 0), "the other worker")
    wait_until(lambda: (tmp_path / "sharded-log" / "fault-0").exists(), "the rank to die")
    before = len(runs.rows_seen(tmp_path / "single", 0))
    wait_until(lambda: len(runs.rows_seen(folder, 1)) > 24, "the island to train again")
    wait_until(lambda: len(runs.rows_seen(tmp_path / "single", 0)) > before + 10, "the other worker to train on")
    assert single.running
    assert {worker["id"]: worker["ranks"] for worker in center.status()["workers"]} == {"sharded": 2, "single": 1}
    launcher.process.terminate()
    launcher.wait()
    assert "sharded has left the job" in launcher.output
    assert runs.checkpoint(folder / "workers" / "sharded")["step"] > 20


@pytest.mark.parametrize(
    ("nodes", "kinds", "message"),
    [
        ([2, 2], ["ddp", "fsdp2", "ddp", "ddp"], "island is ddp on rank 0 but fsdp2 on rank 1"),
        ([2, 1], ["ddp"] * 3, "needs islands of one size"),
        ([2], ["ddp"] * 2, "nobody to exchange with"),
    ],
)
def test_nodes_that_cannot_be_islands_are_all_told_why(tmp_path, nodes, kinds, message):
    outputs = runs.fail(tmp_path / "run", nodes=nodes, per_rank=lambda rank: [f"easgd.island={kinds[rank]}"])
    assert all(message in output and "Traceback" not in output for output in outputs), outputs
