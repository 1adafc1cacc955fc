"""`easgd.train backend=cuda`, over both exchanges."""

import pytest
import torch

from support import runs
from support.centers import Center

pytestmark = pytest.mark.gpu

GPUS = torch.cuda.device_count()
LSTM = ["+experiment=lstm"]


@pytest.mark.parametrize(("workers", "precision"), [(1, "fp16"), (2, "bf16")])
def test_a_run_survives_a_kill_and_resumes_on_the_cpu(tmp_path, workers, precision):
    # NCCL does not notice a rank that dies on the same machine, so the survivor waits out the timeout.
    folder, settings = tmp_path / "run", ["backend=cuda", f"train.precision={precision}", "exchange.timeout=30"]
    runs.fail(folder, *settings, workers=workers, one_node=True, faults=[[0, 25, "kill"]])
    output = runs.train(folder, *settings, workers=workers, one_node=True)
    assert ("NCCL" if workers <= GPUS else "Gloo") in output
    assert runs.summary(folder)["resumed_from_step"] == 20
    assert runs.summary(folder)["metrics"]["test"]["accuracy"] > 0.8
    runs.train(folder, "backend=cpu", "train.epochs=5", workers=workers)


@pytest.mark.parametrize(
    ("workers", "settings"),
    [(1, ["easgd.offload=true", "train.precision=bf16"]), (2, []), (2, ["exchange=server"])],
    ids=["nccl with offload in bf16", "allreduce", "server"],
)
def test_the_main_job_reaches_73_percent(tmp_path, workers, settings):
    runs.train(tmp_path, "backend=cuda", "easgd.fragments=4", *settings, workers=workers, one_node=True, job=LSTM)
    assert runs.summary(tmp_path)["metrics"]["test"]["accuracy"] >= 0.73


def test_a_transformer_learns_with_muon_in_bf16(tmp_path):
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog\n" * 2000)
    settings = ["backend=cuda", f"data.train={tmp_path / 'text'}", "train.precision=bf16", "train.steps=200"]
    runs.train(tmp_path / "run", *settings, one_node=True, job=["+experiment=gpt"])
    assert runs.summary(tmp_path / "run")["metrics"]["test"]["perplexity"] < 1.5


def test_a_worker_on_a_gpu_and_one_on_the_cpu_share_a_standalone_center(tmp_path):
    center, settings = Center(tmp_path / "center"), ["easgd.rule=delayed", "easgd.wire=int8", "train.epochs=20"]
    workers = [
        center.train(tmp_path / "workers", *settings, *own, rank=rank, step_seconds=0.02)
        for rank, own in enumerate([["backend=cuda", "easgd.fragments=4", "easgd.offload=true"], ["backend=cpu"]])
    ]
    assert [worker.wait() for worker in workers] == [0, 0] and center.process.wait() == 0
    assert runs.summary(center.folder)["metrics"]["test"]["accuracy"] > 0.8
