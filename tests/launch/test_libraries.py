"""The check of a host's torch and GPUs, on a stand-in for a CUDA build."""

import json
import subprocess
import sys

from easgd.launch.remote.libraries import PACKAGES
from easgd.launch.session import REPLY, source_of

TORCH = """
class cuda:
    is_available = lambda: True
    device_count = lambda: 2
    get_device_name = lambda index: "RTX 3090"
"""


def test_it_names_what_is_missing_or_too_old_and_finds_the_visible_gpus(tmp_path):
    def check(version):
        (tmp_path / "torch" / "version.py").write_text(f"__version__ = {version!r}\ncuda = '13.0'")
        command = [sys.executable, "-SBc", source_of("libraries")]
        environment = {"CUDA_VISIBLE_DEVICES": "3,5"}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=30)

    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").write_text(TORCH)
    assert "lacks pyzmq" in check("2.13.0").stderr
    for module in PACKAGES.keys() - {"torch"}:
        (tmp_path / f"{module}.py").touch()
    assert "needs 2.11 or later" in check("2.9.1+cu128").stderr
    reply = json.loads(check("2.13.0a0+git1").stdout.removeprefix(REPLY))
    assert (reply["gpu_names"], reply["devices"]) == (["RTX 3090"] * 2, ["3", "5"])
