"""Both Compose stacks, to the end and through faults, on the engine that DOCKER_HOST names."""

import json
import os
import shutil
import subprocess
import time
import uuid

import pytest

from support.processes import TESTS, wait_until

pytestmark = pytest.mark.timeout(1800)
PATIENCE = 600


def run(*command, env=None, check=True):
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=1500, check=False)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done.stdout


class Stack:
    def __init__(self, profile):
        program = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
        flags = ["-f", TESTS.parent / "docker/compose.yaml", "-p", f"easgd-test-{uuid.uuid4().hex[:8]}"]
        self._command = [*program, *flags, "--profile", profile]
        job = "+experiment=lstm checkpoint.every_steps=50 exchange.timeout=90"
        self._env = os.environ | {"IMAGE": "easgd-test", "TENSORBOARD_PORT": "0", "JOB": job}
        self._run = "job-center" if profile == "server" else "job-allreduce"

    def compose(self, *arguments, check=True):
        return run(*self._command, *arguments, env=self._env, check=check)

    def containers(self, *services):
        return json.loads(run("docker", "inspect", *self.compose("ps", "--all", "--quiet", *services).split()))

    def beside_tensorboard(self, code):
        """From inside, since the engine's loopback need not be this machine's."""
        time.sleep(1)
        return json.loads(self.compose("exec", "-T", "tensorboard", "python", "-c", code, check=False) or "null")

    def curve(self, name, tag):
        url = f"http://127.0.0.1:6006/data/plugin/scalars/scalars?run={self._run}/tensorboard/{name}&tag={tag}"
        points = self.beside_tensorboard(f"import urllib.request as u; print(u.urlopen({url!r}).read().decode())")
        return [(step, value) for _, step, value in points or []]

    def wait_for_workers(self, count):
        def live():
            return [value for _, value in self.curve("center", "center/live_workers")[-1:]]

        wait_until(lambda: live() == [count], f"{count} live worker(s)", PATIENCE)

    def summary(self):
        return self.beside_tensorboard(f"print(open('/runs/{self._run}/summary.json').read())")

    def finish(self, *services):
        def states():
            time.sleep(1)
            return [container["State"] for container in self.containers(*services)]

        wait_until(lambda: all(state["Status"] == "exited" for state in states()), "the job to end", PATIENCE)
        assert {state["ExitCode"] for state in states()} == {0}, self.compose("logs", "--tail", "40")
        summary = self.summary()
        assert summary["status"] == "completed" and summary["resumed_from_step"] > 0
        assert summary["metrics"]["test"]["accuracy"] >= 0.73
        wait_until(lambda: self.curve("job", "final/test_accuracy"), "TensorBoard to show the result")
        steps, accuracies = zip(*self.curve("center", "center/val_accuracy"), strict=True)
        assert list(steps) == sorted(steps) and max(accuracies) > 0.7


@pytest.fixture
def stack(request):
    stack = Stack(request.param)
    try:
        yield stack
    finally:
        print(stack.compose("logs", "--tail", "60", check=False))
        stack.compose("down", "--volumes", "--timeout", "1")


def assert_locked_down(stack):
    for container in stack.containers():
        ports = [bind for binds in (container["HostConfig"]["PortBindings"] or {}).values() for bind in binds]
        assert [bind["HostIp"] for bind in ports] == ["127.0.0.1"] * ("tensorboard" in container["Name"])
        assert container["Config"]["User"] == "easgd"


@pytest.mark.parametrize("stack", ["allreduce"], indirect=True)
def test_the_allreduce_stack_outlives_a_killed_node_and_a_stop(stack):
    stack.compose("up", "--build", "--detach")
    assert_locked_down(stack)
    wait_until(lambda: stack.curve("center", "center/val_accuracy"), "the first evaluation", PATIENCE)
    stack.compose("kill", "node")
    stack.compose("start", "node")
    wait_until(lambda: "Resuming at step" in stack.compose("logs", "node"), "the nodes to resume", PATIENCE)
    stack.compose("stop")
    stack.compose("start", "tensorboard")
    assert stack.summary()["status"] == "interrupted"
    stack.compose("up", "--detach")
    stack.finish("rendezvous", "node")
    assert stack.curve("worker-1", "worker/loss")


@pytest.mark.parametrize("stack", ["server"], indirect=True)
def test_the_server_stack_is_scaled_and_outlives_a_killed_worker_a_center_restart_and_a_stop(stack):
    stack._env["JOB"] += " train.epochs=60"  # to outlast all that follows
    stack.compose("up", "--build", "--detach")
    assert_locked_down(stack)
    stack.wait_for_workers(2)
    stack.compose("up", "--detach", "--scale", "island=1")
    stack.wait_for_workers(3)
    run("docker", "kill", stack.containers("worker")[0]["Id"])
    stack.wait_for_workers(2)
    stack.compose("restart", "--no-deps", "center")
    wait_until(lambda: "has joined it again" in stack.compose("logs", "worker"), "the workers to reconnect", PATIENCE)
    stack.compose("up", "--detach", "--scale", "worker=1", "--scale", "island=0")
    stack.wait_for_workers(1)
    stack.compose("stop")
    stack.compose("start", "tensorboard")
    assert stack.summary()["status"] == "interrupted"
    stack.compose("up", "--detach")
    stack.finish("center", "worker")
    token = (TESTS.parent / "docker/secrets/token").read_text().strip()
    assert token not in stack.compose("logs") + json.dumps(stack.containers())
