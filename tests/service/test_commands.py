"""Looking after a real job from the command line."""

import json
import logging
import re
import shutil
import subprocess
import sys
import urllib.request
from collections import Counter
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

import easgd
from easgd.control import order_of
from easgd.util import ticker
from support import runs
from support.centers import Center, Proxy
from support.processes import TESTS, Program, command, wait_until


def run(module, *arguments, code=0):
    process = command(f"easgd.{module}", *arguments)
    assert process.wait() == code, process.output
    assert "Traceback" not in process.output
    return process.output


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.e2e
def test_a_job_is_watched_pulled_steered_finished_and_extended(tmp_path):
    center = Center(tmp_path / "center", "--metrics", "0", "--linger", 600)  # until every watcher has seen the end
    job = ["train.epochs=500", "schedule.name=constant"]
    folder, pulled = center.folder, tmp_path / "pulled"
    workers = [center.train(tmp_path / name, *job, f"exchange.worker_id={name}", step_seconds=0.02) for name in "ab"]
    watcher = command("easgd.status", center.address, "--watch", "--every", 0.2)
    idle_watcher = command("easgd.status", center.address, "--watch", "--every", 1000)
    wait_until(lambda: all(center.worker(name).get("exchanges", 0) > 10 for name in "ab"), "both workers")
    assert f"exchange=server exchange.address={center.address}" in center.process.output
    url = re.search(r"http://127\.0\.0\.1:\d+/metrics", center.process.output)[0]
    assert (
        b"easgd_live_workers 2.0"
        in urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=20).read()
    )
    run("pull", center.address, "--output", pulled)
    assert (pulled / "easgd.json").exists()

    assert "must be a number above 0" in run(
        "control", center.address, "set", "train.epochs=900", "optimizer.lr=-1", code=2
    )
    assert "give its address instead" in run("control", folder, "finish", code=2)
    run("control", center.address, "set", "train.epochs=600", "optimizer.lr=1e-3")
    assert center.snapshot()["job"]["plan"]["budget"] == 600 * 30
    wait_until(lambda: runs.curves(folder, "worker-b")["worker/learning_rate"][-1][1] < 0.0011, "the new rate")
    assert [value for _, value in runs.curves(folder, "changes")["changes/train.epochs"]] == [500, 600]
    assert yaml.safe_load((folder / "config.yaml").read_text())["optimizer"]["lr"] == 1e-3

    assert "a has left" in run("control", center.address, "retire", "a") and workers[0].wait() == 0
    assert "--min-workers is 2" in run("status", center.address, "--min-workers", 2, code=1)
    assert "Stopped early" in run("control", center.address, "finish")
    assert workers[1].wait() == watcher.wait() == idle_watcher.wait() == center.stop() == 0
    assert re.search(r"^a +left", watcher.output, re.MULTILINE) and "Job stopped early" in watcher.output
    assert "cannot reach" in run("status", center.address, "--timeout", 0.5, code=1)

    before = files_in(folder)
    run("pull", folder, "--best", "--output", pulled)
    assert files_in(pulled).keys() == files_in(folder / "model").keys() | {Path("pulled.json")}
    ours, exported = (load_file(place / "model.safetensors") for place in (pulled, folder / "model"))
    assert [name for name in exported if not ours[name].equal(exported[name])] == ["1.num_batches_tracked"]
    assert "to extend it" in run("control", folder, "set", "optimizer.lr=1", code=2) and files_in(folder) == before
    epochs = center.snapshot()["job"]["ledger"]["next"] // 30 + 3
    run("control", folder, "set", f"train.epochs={epochs}")
    center.start()
    again = center.train(tmp_path / "b", *job, "exchange.worker_id=b")
    assert again.wait() == center.stop() == 0
    assert "optimizer.lr=0.02 is ignored: the job's is 0.001" in again.output and "from here on" not in again.output
    assert (runs.summary(folder)["status"], runs.summary(folder)["samples"]) == ("completed", epochs * 240)
    seen = Counter(row for name in "ab" for rows in runs.rows_seen(tmp_path / name, 0) for row in rows)
    assert min(seen.values()) >= epochs

    other = Center(tmp_path / "other")
    old = other.train(tmp_path / "b", *job, "exchange.worker_id=b", step_seconds=0.02)
    wait_until(lambda: "progress of the earlier one" in old.output, "the worker's warning")
    assert "This is no new job" in other.process.output


def test_a_slow_join_shows_its_progress_and_a_plain_loops_pull_has_its_weights_by_name(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(ticker, "QUIET_SECONDS", 0.0)
    monkeypatch.setattr(ticker, "LINE_SECONDS", 0.0)
    center, model = Center(tmp_path / "center"), torch.nn.Linear(300, 300)
    assert "no model yet" in run("pull", center.address, "--output", tmp_path / "model", code=2)
    with Proxy(center, bytes_per_second=500_000) as proxy, caplog.at_level(logging.WARNING, "easgd"):
        optimizer = easgd.ElasticOptimizer(
            torch.optim.SGD(model.parameters()), tau=4, model=model, server=proxy.address
        )
        optimizer.step()
        optimizer.finish()
    assert re.search(r"is sending the center its first weights: \d+%, [\d.]+ MB at", caplog.text)
    run("pull", center.address, "--output", tmp_path / "model")
    torch.testing.assert_close(load_file(tmp_path / "model" / "model.safetensors"), dict(model.state_dict()))
    assert json.loads(run("status", center.address, "--json"))["workers"][0]["state"] == "left"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("control 127.0.0.1:1 set", "such as train.epochs=30"),
        ("control 127.0.0.1:1 set a=1 a=2", "given twice"),
        ("control 127.0.0.1:1 retire", "one worker's name"),
        ("control 127.0.0.1:1 retire \udcff", "cannot be printed"),
        ("control nowhere finish", "neither a center's folder nor an address"),
        ("pull {tmp} --output /dev/null/model", "/dev/null is a file"),
        ("pull {tmp} --output {tmp}/model", "has no snapshots of a center"),
    ],
)
def test_bad_input_gets_a_short_error(tmp_path, arguments, message):
    assert message in run(*arguments.format(tmp=tmp_path).split(), code=2) and not list(tmp_path.iterdir())


def test_an_order_is_built_from_its_words():
    assert order_of("set", ["a=1"]).settings == {"a": "1"} and order_of("retire", ["attic"]).worker == "attic"


def test_the_easgd_command_asks_a_center_without_loading_torch(tmp_path):
    center, script = Center(tmp_path / "center"), Path(sys.executable).with_name("easgd")
    for arguments, code in ((["status", center.address], 0), (["control", center.address, "finish"], 2)):
        process = Program(script, *arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
        assert (
            process.wait() == code and "zmq" in process.output and not re.search(r"\| +(torch|numpy)\b", process.output)
        )


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_accepts_the_units(tmp_path):
    for unit in (TESTS.parent / "launch").glob("*.service"):
        (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/easgd/bin", str(Path(sys.executable).parent)))
    units = [tmp_path / "easgd-center.service", f"{tmp_path}/easgd-worker@0.service"]
    verdict = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True, timeout=60)
    assert verdict.returncode == 0 and "easgd" not in verdict.stderr, verdict.stderr
