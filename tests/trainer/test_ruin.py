"""A center that is ruined is never exported as a result."""

import pytest
import torch

from easgd.server.snapshots import Snapshots
from easgd.util import files
from support import runs

UNGUARDED = ["easgd.outlier_ratio=null", "gradient.clip=none"]
each_exchange = pytest.mark.parametrize("exchange", ["exchange=allreduce", "exchange=server"])


@each_exchange
def test_a_worker_that_blows_up_is_reset_and_the_run_ends_well(tmp_path, exchange):
    output = runs.train(tmp_path / "run", exchange, workers=1, faults=[[0, 25, "ruin"]], step_seconds=0.01)
    assert "far beyond the recent ones" in output and "ruined" not in output
    assert runs.summary(tmp_path / "run")["metrics"]["test"]["loss"] < 0.5


@each_exchange
def test_the_last_good_center_is_exported_and_the_ruin_reported(tmp_path, exchange):
    output = runs.train(tmp_path / "run", exchange, *UNGUARDED, workers=1, faults=[[0, 100, "ruin"]], step_seconds=0.02)
    assert "The center is ruined at step" in output and "The good one from step" in output
    assert runs.summary(tmp_path / "run")["metrics"]["test"]["loss"] < 0.5


@pytest.mark.parametrize(
    ("exchange", "val_rows"), [("allreduce", 101), ("server", 101), ("allreduce", 0), ("server", 0)]
)
def test_with_no_good_center_the_run_fails(tmp_path, exchange, val_rows):
    settings = [f"exchange={exchange}", f"task.val_rows={val_rows}", *UNGUARDED]
    (output,) = runs.fail(tmp_path / "run", *settings, workers=1, faults=[[0, 2, "ruin"]])
    assert "there is no model to export" in output and runs.summary(tmp_path / "run")["status"] == "failed"
    assert not (tmp_path / "run" / "model").exists()


def test_a_center_keeps_its_last_good_snapshot(tmp_path, caplog):
    snapshots = Snapshots(tmp_path)
    for value in (0.1, 3.0, 1e4, 1e9, 1e9):
        assert snapshots.save({"center": {"x": torch.full((4,), value)}})
    assert torch.load(tmp_path / "good.pt")["center"]["x"][0] == 3 and "probably ruined" in caplog.text


def test_an_export_is_on_disk_before_it_replaces_the_last_in_one_step(tmp_path, monkeypatch):
    synced, model = [], tmp_path / "model"
    monkeypatch.setattr(files, "_sync", lambda path: synced.append(path.name))
    for text in ("old", "new"):
        with files.atomic_folder(model) as folder:
            (folder / "weights").write_text(text)
        monkeypatch.setattr("pathlib.Path.rename", None)  # two renames would leave a moment with no model
    assert (model / "weights").read_text() == "new" and [*tmp_path.iterdir()] == [model]
    assert synced[-3:] == ["weights", ".model.tmp", tmp_path.name]
