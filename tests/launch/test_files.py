"""What is copied, what is installed, and which job a folder holds."""

import asyncio
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from easgd.cli.launched import running_center
from easgd.launch import project
from easgd.launch.folder import JobFolder
from easgd.launch.preparation import Cargo, Libraries, Machine, Site, furnish
from easgd.launch.remote import arrange
from easgd.launch.requirements import requirements_of
from easgd.launch.ssh import Connection
from easgd.protocol.security import Address
from easgd.reporting.summary import Summary
from easgd.util.errors import UsageError


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def listed(root, *includes):
    return {str(path) for path in project.list_files(root, list(map(Path, includes))) if path.name != ".gitignore"}


def test_gitignore_decides_and_include_overrides_it(tmp_path):
    root = tmp_path / "project"
    write(tmp_path, {".git/HEAD": "", ".gitignore": ".env\n", "elsewhere/rows.csv": ""})
    write(root, {".gitignore": "\ufeff/data/\r\n*.log\r\n!keep.log\r\n", "deep/.gitignore": "!also.log\n"})
    kept = {"train.py", "keep.log", "deep/also.log", "deep/data/x"}
    dropped = {
        ".env",
        "a.log",
        "data/rows.log",
        "env/pyvenv.cfg",
        "__pycache__/a.pyc",
        "job/.launch/token",
        "job/model",
    }
    write(root, dict.fromkeys(kept | dropped, ""))
    (root / "linked").symlink_to(tmp_path / "elsewhere")
    (root / "deep" / "loop").symlink_to(root)
    (root / "dangling").symlink_to(tmp_path / "nothing")
    assert listed(root) == kept | {"linked/rows.csv"}
    assert listed(root, "data/", ".env") - listed(root) == {"data/rows.log", ".env"}
    assert listed(root, "job") - listed(root) == {"job/model"}
    arguments = ["--rows=data/rows.log", "./deep", "1e-3", "x" * 5000, "."]
    assert project.left_behind(root, project.list_files(root, []), arguments) == ["data/rows.log"]
    for include, cause in [("../elsewhere", "outside"), ("typo", "does not exist")]:
        with pytest.raises(UsageError, match=cause):
            listed(root, include)


def test_the_home_folder_is_never_copied(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "me"))
    for root in (tmp_path / "me", tmp_path):
        with pytest.raises(UsageError, match="home folder"):
            listed(root)


def test_a_file_of_the_last_job_is_not_taken_for_one_of_the_same_size_and_time(tmp_path):
    for job, rate in [("first", "1e-4"), ("second", "2e-4")]:
        write(tmp_path, {"stage/project/rate": rate, "stage/project/rows": bytes(2**21), "stage/manifest.json": "[]"})
        for name in ("rate", "rows"):
            os.utime(tmp_path / "stage" / "project" / name, (1, 1))
        machine = Machine(str(tmp_path / job), ["first"] * (job == "second"), 0, "")
        site = Site(machine, sys.executable, Libraries("", [], [], False))
        asyncio.run(furnish(Connection(sys.executable, print), site, Cargo(job, tmp_path / "stage", 0, ""), print))
        assert (tmp_path / job / "project" / "rate").read_text() == rate
    assert (tmp_path / "first/project/rows").samefile(tmp_path / "second/project/rows")


def test_a_late_host_gets_the_script_as_it_was_and_a_resume_drops_deleted_files(tmp_path):
    root = tmp_path / "project"
    stage = tmp_path / "stage"
    write(root, {"train.py": "rate = 1", "old.py": ""})
    project.set_aside(root, project.list_files(root, []), "", stage)
    write(root, {"train.py": "rate = 2"})
    assert (stage / "project" / "train.py").read_text() == "rate = 1"
    assert (stage / "lib" / "easgd" / "configs" / "config.yaml").exists()
    twin = stage / "project_gpu1"
    arrange.main(stage, [str(twin)])
    write(stage, {"project/checkpoint": "", "manifest.json": '["project/train.py"]'})
    arrange.main(stage, [str(twin)])
    assert [(path.name, path.read_text()) for path in twin.iterdir()] == [("train.py", "rate = 1")]
    assert sorted(path.name for path in (stage / "project").glob("[!.]*")) == ["checkpoint", "train.py"]


def test_requirements_name_neither_easgd_nor_the_project(tmp_path):
    assert f"torch=={torch.__version__.partition('+')[0]}" in requirements_of(tmp_path).splitlines()
    text = "six==1.16.0 \\\r\n  --hash=sha256:0  # pinned\r\n-r more/base.txt\r\n-e .[plot]\r\neasgd-extras\r\n"
    declared = '[project]\ndependencies = ["easgd[hf]>=0.3"]\noptional-dependencies.plot = ["seaborn"]'
    write(tmp_path, {"requirements.txt": text.encode("utf-16"), "more/base.txt": "idna", "pyproject.toml": declared})
    lines = requirements_of(tmp_path).splitlines()
    assert lines[:4] == ["six==1.16.0", "idna", "seaborn", "easgd-extras"]
    names = {line.partition(">")[0].partition("<")[0] for line in lines[4:]}
    assert {"torch", "pyzmq", "transformers"} <= names and not {"pyarrow", "pytest", "easgd"} & names
    write(tmp_path, {"more/base.txt": "-r ../requirements.txt"})
    with pytest.raises(UsageError, match="includes itself"):
        requirements_of(tmp_path)


def test_a_folder_holds_one_job_once_that_has_begun(tmp_path):
    def start(*command, digest="a"):
        folder = JobFolder(tmp_path, list(command), digest)
        assert folder.try_to_lock()
        folder.publish(Address("127.0.0.1", 1))
        assert running_center(tmp_path)[0].port == 1
        assert not JobFolder(tmp_path, list(command), digest).try_to_lock()
        folder.release()
        assert running_center(tmp_path) is None
        return folder

    mistyped = start("a.py", "--rat")
    first = start("a.py", "caf\udce9")
    assert first.record.job != mistyped.record.job
    write(tmp_path, {"snapshots/last.pt": ""})
    resumed = start("a.py", "caf\udce9", digest="edited")
    assert resumed.record.job == first.record.job and resumed.token != first.token and resumed.script_has_changed
    with pytest.raises(UsageError, match="holds another job"):
        start("a.py", "tea")
    Summary("completed", 1, 1, 0, 1, 1.0, 1, metrics={"val": {"loss": float("nan")}}).write(tmp_path)
    (tmp_path / "model").mkdir()
    assert "loss nan" in first.summary().describe(tmp_path)
    with pytest.raises(UsageError, match="before it was edited"):
        start("a.py", "caf\udce9", digest="edited")
    shutil.rmtree(tmp_path / ".launch")
    with pytest.raises(UsageError, match="no launch began"):
        start("a.py")


def test_a_record_of_the_first_format_resumes(tmp_path):
    (tmp_path / ".launch").mkdir()
    shutil.copy(Path(__file__).with_name("launch-format-1.json"), tmp_path / ".launch" / "launch.json")
    assert JobFolder(tmp_path, ["-m", "easgd.train", "+experiment=lstm"], None).record.job == "5f0c1b7e9a42"
