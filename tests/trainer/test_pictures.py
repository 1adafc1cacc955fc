"""The dashboard, through TensorBoard's own HTTP API, and recorded paths."""

import doctest
import json
import urllib.request
from contextlib import suppress

import pytest
import torch

import easgd
from easgd.optim import recorder as recording
from support import runs
from support.processes import command, free_port, wait_until


def test_a_recorder_keeps_true_copies_and_leaves_the_run_alone():
    def descend(record):
        x = torch.ones(2, requires_grad=True)
        optimizer = easgd.EASGD([x], 0.1, 2)
        recorder, seen = record and easgd.Recorder(optimizer, every=3), [x.detach().clone()]
        for _ in range(7):
            x.grad = x.detach().clone()
            optimizer.step()
            seen.append(x.detach().clone())
        return recorder.paths() if record else torch.stack(seen)

    paths = descend(record=True)
    assert paths["steps"].tolist() == [0, 3, 6] and torch.equal(paths["worker"], descend(record=False)[::3])
    assert (paths["center"].diff(dim=0) < 0).all() and not doctest.testmod(recording).failed


@pytest.mark.parametrize("exchange", [pytest.param("allreduce", marks=pytest.mark.e2e), "server"])
def test_the_quadratic_is_drawn_and_the_dashboard_opens_on_its_layout(tmp_path, exchange):
    folder, port = tmp_path / "run", free_port()
    runs.train(
        folder, f"exchange={exchange}", "run.name='<b>bold</b>'", "train.epochs=0.2", job=["+experiment=quadratic"]
    )
    workers = torch.load(folder / "paths.pt", weights_only=True)["workers"]
    assert len(workers) == 2 and sum(len(path["steps"]) - 1 for path in workers if len(path["steps"])) >= 200
    # With a center server either worker may take the first step, or the last, or none.
    centers = [path["center"] for path in workers if len(path["steps"])]
    assert [-4, 2] in [center[0].tolist() for center in centers]
    assert min(center[-1].norm() for center in centers) < 1.5
    command("easgd.dashboard", folder, "--host", "127.0.0.1", "--port", port, "--load_fast", "false")

    def get(path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError), opener.open(f"http://127.0.0.1:{port}/data/{path}", timeout=10) as reply:
            return json.load(reply)

    shown = {"job", "center", *(f"worker-{rank}" for rank, path in enumerate(workers) if len(path["steps"]) > 1)}
    wait_until(lambda: {run for run, tags in (get("plugin/scalars/tags") or {}).items() if tags} >= shown, "the curves")
    wait_until(lambda: "paths" in get("plugin/images/tags").get("job", {}), "the picture")
    assert next(name for name, plugin in get("plugins_listing").items() if plugin["enabled"]) == "custom_scalars"
    tags = {tag for tags in get("plugin/scalars/tags").values() for tag in tags}
    questions = get("plugin/custom_scalars/layout")["category"]
    charts = [chart["multiline"]["tag"][0].strip("^$") for question in questions for chart in question["chart"]]
    # This job's settings were never changed, and its rule has no step length.
    assert len(questions) == 5 and set(charts) - tags == {"changes/", "center/step_length", "center/gain"}
    assert "final/test_loss" in tags
    assert "&lt;b&gt;bold" in get("plugin/text/text?run=job&tag=config")[0]["text"]
    experiment = get('plugin/hparams/experiment?request={"experimentName":""}')
    assert "easgd.tau" in [info["name"] for info in experiment["hparamInfos"]]
