"""Launches through lost connections, crashes and hosts that come late."""

import os
import signal
import subprocess
import sys

import pytest

from support.launches import wait_until_gone
from support.processes import TESTS, Program, free_port

pytestmark = pytest.mark.e2e

# At full speed, it would take a whole core for as long as the test waits for other processes to start.
PACED_TASK = """
import time
from easgd.tasks.quadratic import Quadratic

class Paced(Quadratic):
    def loss(self, model, batch):
        time.sleep(0.05)
        return super().loss(model, batch)
"""


def test_across_namespaces_with_a_link_cut_and_a_host_killed(tmp_path):
    if os.geteuid() or subprocess.run(["unshare", "--net", "true"], capture_output=True, timeout=30).returncode:
        pytest.skip("needs root and network namespaces")
    paths = {"PYTHONPATH": os.pathsep.join(map(str, [TESTS, TESTS.parent]))}
    program = Program(sys.executable, "-m", "launch.long.walled", tmp_path, env=paths)
    assert program.wait() == 0, program.output


def test_the_trainer_outlasts_a_cut_tunnel_and_crashes_takes_an_added_host_and_resumes(rig):
    rig.host("attic")
    (rig.project / "paced.py").write_text(PACED_TASK)
    command = ["-m", "easgd.train", "+experiment=quadratic", "task._target_=paced.Paced", "train.epochs=1000000"]
    launcher = rig.launch("attic", *command)
    rig.wait_for(launcher, "attic: joined the job")

    before = rig.running("easgd.train", launcher, "attic")
    rig.servers.cut("attic")
    rig.wait_for(launcher, "attic: joined the job", times=2)
    wait_until_gone(before)

    for process in rig.running("easgd.center", launcher) + rig.running("easgd.train", launcher, "attic"):
        process.kill()
    rig.wait_for(launcher, "The center is restarting")
    rig.wait_for(launcher, "attic: restarting: it was killed by signal 9")
    rig.wait_for(launcher, "attic: joined the job", times=3)

    rig.servers.define("late", free_port())
    assert rig.launch("attic", *command).wait() == 2
    adding = rig.launch("attic,late", *command)
    assert adding.wait() == 0 and "Added late to" in adding.output
    rig.wait_for(launcher, "late: away")

    steps = rig.wait_for_progress()
    processes = rig.processes(launcher, "attic")
    launcher.process.send_signal(signal.SIGINT)
    assert launcher.wait() == -signal.SIGINT, launcher.output
    wait_until_gone(processes)
    assert rig.summary()["status"] == "interrupted" and rig.summary()["steps"] >= steps
    other = rig.launch("attic", "tiny.py", 5, 0)
    assert other.wait() == 2 and "holds another job" in other.output
    launcher = rig.launch("attic,late", *command)
    rig.wait_for(launcher, "attic: joined the job")
    assert rig.steps() >= steps
    assert rig.easgd("control", rig.job, "finish").wait() == 0
    assert launcher.wait() == 0, launcher.output
    assert rig.summary()["status"] == "stopped_early" and "late took no part" in launcher.output
    assert rig.easgd("status", rig.job).wait() == 0


def test_a_center_on_another_host_is_dialled_directly_and_its_files_come_back(rig):
    for name in ("attic", "hub"):
        rig.host(name)
    command = ["tiny.py", 100_000, 0.02]
    launcher = rig.launch("attic", *command, options=["--center", "hub"])
    rig.wait_for(launcher, "attic: joined the job")
    steps = rig.wait_for_progress()
    (center,) = rig.running("easgd.center", launcher, "hub")
    assert rig.script_on("attic").environ()["EASGD_SERVER"] in center.cmdline()
    assert not list(rig.servers.home("hub").rglob("tiny.py"))
    launcher.process.send_signal(signal.SIGINT)
    assert launcher.wait() == -signal.SIGINT, launcher.output
    wait_until_gone([center])
    assert rig.summary()["steps"] >= steps

    rig.servers.kill("hub")  # for good, so the job goes on with its center on the worker's host
    launcher = rig.launch("attic", *command, options=["--center", "attic"])
    rig.wait_for(launcher, "attic: joined the job")
    assert rig.steps() >= steps
    assert rig.easgd("control", rig.job, "finish").wait() == 0
    assert launcher.wait() == 0, launcher.output
    assert (rig.job / "model" / "model.safetensors").exists() and list((rig.job / "tensorboard").rglob("events*"))
