"""Several hosts: an elastic job through launch/node.sh, a misleading host name, and nodes out of reach."""

import subprocess

import pytest
from cluster import scenes

from support.processes import Child


@pytest.mark.parametrize(
    "scene",
    [
        pytest.param("elastic", marks=pytest.mark.e2e),
        pytest.param("loopback_name", marks=pytest.mark.e2e),
        "walled_off",
        "no_master",
    ],
)
def test_across_network_namespaces(tmp_path, scene):
    probe = "PATH=$PATH:/usr/sbin:/sbin unshare --net --map-root-user ip link add hub type bridge"
    if subprocess.run(probe, shell=True, capture_output=True, timeout=30, check=False).returncode:
        pytest.skip("needs Linux with user namespaces and iproute2")
    program = Child(scenes.play, getattr(scenes, scene), tmp_path)
    assert program.wait() == 0, program.output + "".join(log.read_text()[-3000:] for log in tmp_path.glob("*.log"))
