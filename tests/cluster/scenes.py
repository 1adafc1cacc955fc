"""Jobs across hosts made of network namespaces. Each scene runs in a process that is cut off from the real network."""

import ctypes
import os
import sys
from pathlib import Path

import psutil

from benchmarks.lab import _INSIDE, REPOSITORY, Lab, isolate, shell
from support import runs
from support.forks import Fork
from support.processes import DEADLINE, fork_torchruns_workers, wait_until

CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
ENDLESS = ["train.epochs=600", "checkpoint.every_steps=10", "eval.every_epochs=200"]


def output(lab, name):
    return (lab.folder / f"{name}.log").read_text()


def fork(lab, name, host, *arguments, env):
    """`python arguments` on that host."""
    with (lab.folder / f"{name}.log").open("ab") as log:
        options = {"env": os.environ | env, "cwd": REPOSITORY, "stdout": log, "stderr": log}
        process = Fork([sys.executable, *arguments], prepare=host.enter, **options)
    lab.adopt(process.pid)
    return process


def start_node(lab, name, host, *arguments, env):
    """The script ends in a `torchrun` that only notes how it was called. A fork of the real one takes over from it."""
    stand_in = lab.folder / name / "torchrun"
    stand_in.parent.mkdir()
    stand_in.write_text('#!/bin/sh\nprintf "%s\\0" "$@" > "$0.arguments"\nenv -0 > "$0.environment"\n')
    stand_in.chmod(0o755)
    path = os.pathsep.join(map(str, [stand_in.parent, Path(sys.executable).parent, os.environ["PATH"]]))
    env = env | {"PATH": path, "PYTHONPATH": str(REPOSITORY / "tests")}
    assert lab.start(name, *host.prefix, "launch/node.sh", *arguments, env=env).wait(DEADLINE) == 0
    flags, variables = (
        stand_in.with_suffix(end).read_text().split("\0")[:-1] for end in (".arguments", ".environment")
    )
    return fork(lab, name, host, "-m", "torch.distributed.run", *flags, env=dict(v.split("=", 1) for v in variables))


def elastic(lab):
    """The nodes share no disk."""
    hosts = [lab.host() for _ in range(2)]

    def start(number):
        folder = lab.folder / f"run-{number}"
        arguments = [f"{hosts[0].address}:29400", "1:3", 1, *runs.TOY, f"run.dir={folder}", *ENDLESS]
        environment = runs.toy_environment(folder, step_seconds=0.1)
        return start_node(lab, f"node-{number}", hosts[number], *arguments, env=environment)

    def steps(number):
        return sum(len(runs.rows_seen(lab.folder / f"run-{number}", rank)) for rank in range(2))

    head = start(0)
    wait_until(lambda: steps(0) > 15, "the first node to train alone")
    second = psutil.Process(start(1).pid)
    wait_until(lambda: steps(1) > 30, "the second node to train")
    for process in [*second.children(), second]:
        process.kill()
    wait_until(lambda: output(lab, "node-0").count("Resuming at step") == 2, "the first node to go on alone")
    before = steps(0)
    wait_until(lambda: steps(0) > before + 15, "more steps")
    head.terminate()
    head.wait(DEADLINE)
    summary = runs.summary(lab.folder / "run-0")
    assert "on 2 worker(s)" in output(lab, "node-0") and "starts from the saved center" in output(lab, "node-1")
    assert summary["workers"] == 1 and summary["resumed_from_step"] >= 35, summary


def start_ranks(lab, hosts, masters, **env):
    job = ["-m", "easgd.train", *runs.TOY, f"run.dir={lab.folder / 'run'}"]
    launch = {"MASTER_PORT": "29500", "WORLD_SIZE": str(len(hosts)), **env}
    return [
        fork(lab, f"rank-{rank}", host, *job, env=launch | {"RANK": str(rank), "MASTER_ADDR": master})
        for rank, (host, master) in enumerate(zip(hosts, masters, strict=True))
    ]


def loopback_name(lab):
    """The master's name means loopback to the master itself, as on Debian."""
    hosts = [lab.host() for _ in range(2)]
    assert [rank.wait(DEADLINE) for rank in start_ranks(lab, hosts, ["localhost", hosts[0].address])] == [0, 0]
    assert runs.summary(lab.folder / "run")["workers"] == 2


def walled_off(lab):
    """Two nodes reach the master, but not each other."""
    hosts = [lab.host() for _ in range(3)]
    for host in hosts[1:]:
        shell(f"bridge link set dev v{host.holder} isolated on")
    assert [rank.wait(DEADLINE) for rank in start_ranks(lab, hosts, [hosts[0].address] * 3)] == [1, 1, 1]
    for rank in range(3):
        said = output(lab, f"rank-{rank}")
        assert f"{hosts[1].address} cannot reach {hosts[2].address}:" in said and "firewall" in said


def no_master(lab):
    job = ["-m", "easgd.train", *runs.TOY, f"run.dir={lab.folder / 'run'}", "exchange.timeout=2"]
    launch = {"MASTER_ADDR": "localhost", "MASTER_PORT": "29500", "WORLD_SIZE": "2", "RANK": "1"}
    assert fork(lab, "rank", lab.host(), *job, env=launch).wait(DEADLINE) == 1
    assert "cannot reach rank 0's node at localhost:29500" in output(lab, "rank") and "--local-addr" in output(
        lab, "rank"
    )


def play(scene, folder):
    """For a process with one thread, which this moves into a new user namespace and a new network namespace."""
    user, group = os.getuid(), os.getgid()
    assert ctypes.CDLL(None).unshare(CLONE_NEWUSER | CLONE_NEWNET) == 0
    for name, text in {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}.items():
        Path("/proc/self", name).write_text(text)
    os.environ[_INSIDE] = "1"
    isolate(__name__)
    del os.environ["GLOO_SOCKET_IFNAME"]
    fork_torchruns_workers()
    with Lab(folder) as lab:
        scene(lab)
