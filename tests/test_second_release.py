"""What the second release computed and wrote. Never regenerate these fixtures."""

import shutil

import pytest
import torch

from easgd.exchange.client import streaming
from support import runs
from support import second_release as release
from support.centers import Center
from support.devices import local_center
from support.models import flat
from support.processes import TESTS, run_ranks

FIXTURES = TESTS / "fixtures" / "second-release"
RESULTS = torch.load(FIXTURES / "results.pt", weights_only=True)
STREAMING = "easgd.rule=streaming", "easgd.tau=auto"


def assert_same(actual, expected):
    """Processors differ in the last bit of a fused multiply-add."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)


def test_every_rule_and_encoding_gives_its_results_over_the_allreduce():
    assert_same(torch.stack(list(run_ranks(3, release.results_of_a_rank)[0].values())), RESULTS["allreduce"])


@pytest.mark.parametrize("case", release.CASES)
def test_every_rule_and_encoding_gives_its_results_with_a_center(case, monkeypatch):
    monkeypatch.setattr(streaming, "QUICK_SECONDS", 1e9)  # or the machine's load would choose the last round's encoding
    with local_center() as server:
        result = release.result(release.CASES[case] | {"server": server})
    assert_same(result, RESULTS["center"][list(release.CASES).index(case)])


def test_a_center_merges_uneven_workers_as_it_did_with_a_given_momentum():
    torch.testing.assert_close(release.center_of_uneven_workers(), RESULTS["uneven"], rtol=1e-6, atol=0)


@pytest.mark.parametrize("form", ["state", "pickle"])
def test_a_streaming_optimizer_goes_on_to_the_same_center(form):
    saved = torch.load(FIXTURES / "optimizer.pt", weights_only=True)
    if form == "pickle":
        model, optimizer = torch.load(FIXTURES / "pickled.pt", weights_only=False)
    else:
        model, optimizer = release.build(release.CASES["streaming, int8"])
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    release.descend(model, optimizer, range(9, 20))
    optimizer.finish()
    assert_same(flat(optimizer.center()), saved["center_after_20_steps"])


def test_an_unfinished_streaming_run_resumes_over_the_allreduce(tmp_path):
    folder = shutil.copytree(FIXTURES / "allreduce", tmp_path / "run")
    runs.train(folder, *STREAMING)
    summary = runs.summary(folder)
    assert summary["status"] == "completed" and summary["resumed_from_step"] > 0
    assert summary["metrics"]["test"]["accuracy"] > 0.8


def test_an_unfinished_streaming_job_resumes_on_its_center(tmp_path):
    center = Center(shutil.copytree(FIXTURES / "center", tmp_path / "center"))
    worker = center.train(shutil.copytree(FIXTURES / "worker", tmp_path / "worker"), *STREAMING, "exchange.worker_id=a")
    assert worker.wait() == 0 and "a resumes at its step 50" in worker.output, worker.output
    summary = runs.summary(center.folder)
    assert summary["samples"] == 960 and summary["resumed_from_step"] > 0
    assert summary["metrics"]["test"]["accuracy"] > 0.8
