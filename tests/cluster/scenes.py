"""Jobs across hosts made of network namespaces. Each scene runs in a process that is cut off from the real network."""

import os
import sys
from pathlib import Path

import psutil

from benchmarks.lab import Lab, isolate, shell, wait_until
from support import runs

ENDLESS = ["train.epochs=600", "checkpoint.every_steps=10", "eval.every_epochs=200"]


def output(lab, name):
    return (lab.folder / f"{name}.log").read_text()


def elastic(lab):
    """The nodes share no disk."""
    hosts = [lab.host() for _ in range(2)]

    def start(number):
        folder = lab.folder / f"run-{number}"
        script = ["launch/node.sh", f"{hosts[0].address}:29400", "1:3", 1, *runs.TOY, f"run.dir={folder}", *ENDLESS]
        return lab.start(
            f"node-{number}", *hosts[number].prefix, *script, env=runs.toy_environment(folder, step_seconds=0.03)
        )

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
    head.wait(30)
    summary = runs.summary(lab.folder / "run-0")
    assert "on 2 worker(s)" in output(lab, "node-0") and "starts from the saved center" in output(lab, "node-1")
    assert summary["workers"] == 1 and summary["resumed_from_step"] >= 35, summary


def start_ranks(lab, hosts, masters, **env):
    job = [sys.executable, "-m", "easgd.train", *runs.TOY, f"run.dir={lab.folder / 'run'}"]
    launch = {"MASTER_PORT": "29500", "WORLD_SIZE": str(len(hosts)), **env}
    return [
        lab.start(f"rank-{rank}", *host.prefix, *job, env=launch | {"RANK": str(rank), "MASTER_ADDR": master})
        for rank, (host, master) in enumerate(zip(hosts, masters, strict=True))
    ]


def loopback_name(lab):
    """The master's name means loopback to the master itself, as on Debian."""
    hosts = [lab.host() for _ in range(2)]
    assert [rank.wait(150) for rank in start_ranks(lab, hosts, ["localhost", hosts[0].address])] == [0, 0]
    assert runs.summary(lab.folder / "run")["workers"] == 2


def walled_off(lab):
    """Two nodes reach the master, but not each other."""
    hosts = [lab.host() for _ in range(3)]
    for host in hosts[1:]:
        shell(f"bridge link set dev v{host.holder} isolated on")
    assert [rank.wait(150) for rank in start_ranks(lab, hosts, [hosts[0].address] * 3)] == [1, 1, 1]
    for rank in range(3):
        said = output(lab, f"rank-{rank}")
        assert f"{hosts[1].address} cannot reach {hosts[2].address}:" in said and "firewall" in said


def no_master(lab):
    job = [sys.executable, "-m", "easgd.train", *runs.TOY, f"run.dir={lab.folder / 'run'}", "exchange.timeout=2"]
    launch = {"MASTER_ADDR": "localhost", "MASTER_PORT": "29500", "WORLD_SIZE": "2", "RANK": "1"}
    assert lab.start("rank", *job, env=launch).wait(150) == 1
    assert "cannot reach rank 0's node at localhost:29500" in output(lab, "rank") and "--local-addr" in output(
        lab, "rank"
    )


if __name__ == "__main__":
    isolate("cluster.scenes")
    del os.environ["GLOO_SOCKET_IFNAME"]
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with Lab(Path(sys.argv[2])) as lab:
        globals()[sys.argv[1]](lab)
