"""Whole launches, against real SSH servers on loopback."""

import asyncio
import json
import random
import sys
from contextlib import suppress

import psutil
import pytest
from safetensors.torch import load_file

from easgd.launch.hosts import Host
from easgd.launch.ssh import connect
from easgd.status import show_summary
from easgd.util.errors import ExchangeError
from support.launches import wait_until_gone
from support.processes import free_port

pytestmark = pytest.mark.e2e

AWKWARD = ["it's", '"$(touch pwned)"', "; touch pwned #", "", "two\nlines", "*", "--hosts", "--", "ü\\"]
AWKWARD += ["--fail-afterwards"]


def test_a_job_runs_to_its_end_whatever_the_arguments_and_the_login(rig):
    rig.host("attic", settings=['ForceCommand printf "Welcome"; eval "$SSH_ORIGINAL_COMMAND"'])
    with rig.servers.config.open("a") as file:
        file.write("RequestTTY force\nRemoteCommand tmux\nControlMaster auto\nControlPersist yes\n")
    (rig.project / ".gitignore").write_text("*.txt\n")
    for name in ("secret.txt", "it's data.txt"):
        (rig.project / name).write_text(name)
    launcher = rig.launch("attic", "tiny.py", 100_000, 0.02, *AWKWARD, options=["--include", "it's data.txt"])
    rig.wait_for(launcher, "attic: joined the job")
    rig.wait_for_progress(40)
    assert f"arguments {json.dumps(['100000', '0.02', *AWKWARD])}" in rig.log("attic")
    assert f"easgd {rig.servers.home('attic')}/.cache/easgd/launch/" in rig.log("attic")
    assert """files ["it's data.txt"]""" in rig.log("attic")
    status = rig.easgd("status", rig.job)
    assert status.wait() == 0 and "attic" in status.output
    token = (rig.job / ".launch" / "token").read_text()
    processes = rig.processes(launcher, "attic")
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            assert token not in str([process.cmdline(), process.environ()])
    assert rig.easgd("control", rig.job, "finish").wait() == 0
    assert launcher.wait() == 0, launcher.output
    wait_until_gone(processes)
    assert not any(token in text for text in [launcher.output, *map(rig.log, ["attic", "center", "center.host"])])
    assert "They do not get secret.txt." in launcher.output
    assert "AssertionError: the upload has failed" in launcher.output.partition("the script failed on attic")[2]
    assert f"stay there, in {rig.servers.home('attic')}" in launcher.output
    assert "the script has ended" in rig.log("attic")
    assert load_file(rig.job / "model" / "model.safetensors")["weight"].mean().item() == pytest.approx(1, abs=0.3)
    assert [path.name for path in rig.servers.home("attic").iterdir()] == [".cache"]
    assert not list(rig.servers.folder.parent.rglob("pwned"))


def test_a_killed_launcher_leaves_nothing_even_of_a_stubborn_script(rig):
    rig.host("attic")
    (rig.project / "stubborn.py").write_text(
        "import os, signal, time\n"
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "if os.fork() == 0:\n"
        "    os.setsid()\n"
        "    print('daemon')\n"
        "time.sleep(600)\n"
    )
    launcher = rig.launch("attic,local", "stubborn.py")
    for host in ("attic", "local"):
        rig.wait_for_log(host, "daemon")
    processes = rig.processes(launcher, "attic")
    assert len(rig.running("stubborn.py", launcher, "attic")) == 4
    launcher.process.kill()
    wait_until_gone(processes)
    assert not list(rig.servers.home("attic").rglob("token"))


def test_bad_hosts_are_named_and_a_failing_script_ends_the_launch(rig):
    rig.host("attic")
    rig.host("stranger", is_known=False)
    rig.host("closed", settings=["AllowTcpForwarding no"])
    rig.host("full")
    (rig.servers.home("full") / ".cache").mkdir()
    (rig.servers.home("full") / ".cache" / "easgd").touch(0o700)
    rig.servers.define("off", free_port())
    with rig.servers.config.open("a") as file:
        file.write("Host *\nLogLevel QUIET\n")
    (rig.project / "broken.py").write_text("1 / 0\n")
    launcher = rig.launch("stranger,attic,closed,full,off", "broken.py")
    assert launcher.wait() == 1
    lines = launcher.output.splitlines()
    for host, cause in [("stranger", "Host key verification"), ("closed", "AllowTcpForwarding"), ("off", "refused")]:
        assert any(line.startswith(f"{host}: ") and cause in line for line in lines), launcher.output
    assert "full: failed: the copy failed" in launcher.output
    assert "the script fails on every host" in launcher.output
    assert "Traceback" in launcher.output and lines[-1] == "ZeroDivisionError: division by zero"
    assert not list(rig.servers.home("stranger").iterdir())


def test_a_script_that_fails_without_a_word_ends_the_launch_too(rig):
    (rig.project / "mute.py").write_text("raise SystemExit(3)\n")
    launcher = rig.launch("local", "mute.py")
    assert launcher.wait() == 1
    assert "the script fails on every host" in launcher.output and "Traceback" not in launcher.output
    with pytest.raises(ExchangeError, match="ended before its job"):
        show_summary(rig.job, as_json=False)


def test_a_large_file_goes_there_and_back_through_a_jump_host(rig, tmp_path):
    rig.host("gate")
    rig.host("attic")
    with rig.servers.config.open("a") as file:
        file.write("ProxyJump gate\n")
    (rig.project / "weights").write_bytes(weights := random.Random(0).randbytes(2**23))
    there = str(rig.servers.home("attic") / "a folder")

    async def copy():
        async with connect(Host("attic", "attic", sys.executable, str(rig.servers.config)), print) as connection:
            await connection.copy_to(rig.project, there, [])
            await connection.copy_from(there, tmp_path / "back", [])

    asyncio.run(copy())
    assert (tmp_path / "back" / "weights").read_bytes() == weights
    assert "Accepted publickey" in (rig.servers.folder / "gate.log").read_text()
