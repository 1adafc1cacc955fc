"""Two hosts in network namespaces that cannot dial the launcher. One loses its link silently, and one is killed."""

import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from benchmarks.lab import HUB, Lab, isolate, shell
from support.launches import Rig, wait_until_gone


def can_dial(host, port):
    program = f"import socket; socket.create_connection(({HUB!r}, {port}), 5)"
    return not subprocess.run([*host.prefix, sys.executable, "-Sc", program], capture_output=True).returncode


def main(folder):
    with Lab(folder) as lab, closing(Rig(folder)) as rig, socket.create_server((HUB, 0)) as listener:
        hosts = {"attic": lab.host(), "rented": lab.host()}
        for name, host in hosts.items():
            assert can_dial(host, listener.getsockname()[1])
            for rule in ("priority 1 ipproto tcp sport 22 lookup main", f"priority 2 to {HUB} ipproto tcp prohibit"):
                shell(f"{' '.join(host.prefix)} ip rule add {rule}")
            assert not can_dial(host, listener.getsockname()[1])
            rig.servers.define(name, 22, host.address, prefix=host.prefix)
            rig.servers.start(name)
        launcher = rig.launch("attic,rented", "tiny.py", 100_000, 0.05)
        rig.wait_for(launcher, "joined the job", times=2)

        cut_off = rig.script_on("attic")
        hosts["attic"].plug(False)
        rig.servers.kill("rented")
        rig.wait_for(launcher, "rented: away")
        rig.servers.start("rented")
        rig.wait_for(launcher, "rented: joined the job", times=2)
        rig.wait_for_progress()
        rig.wait_for(launcher, "attic: away")
        hosts["attic"].plug(True)
        rig.wait_for(launcher, "attic: joined the job", times=2)
        wait_until_gone([cut_off], 1)

        scripts = [rig.script_on(name) for name in hosts]
        assert rig.easgd("control", rig.job, "finish").wait() == 0
        assert launcher.wait() == 0, launcher.output
        assert (rig.job / "model" / "model.safetensors").exists()
        wait_until_gone(scripts)


if __name__ == "__main__":
    isolate("launch.long.walled", as_root=True)
    main(Path(sys.argv[1]))
