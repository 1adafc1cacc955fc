"""A sweep without --python: one environment is built, and the jobs share their files but not their state."""

import sysconfig
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from safetensors.torch import load_file

from easgd.launch.requirements import requirements_of

pytestmark = pytest.mark.e2e

# It has no sampler, and would resume from another job's checkpoint if it found one.
SCRIPT = """
import os, sys, torch, easgd, only_in_the_requirements
assert not os.path.exists("checkpoint")
open("checkpoint", "w").close()
model = torch.nn.Linear(1, 1, bias=False)
optimizer = easgd.EASGD(model.parameters(), lr=0.1, tau=4, alpha=0.2, model=model)
for _ in range(200):
    optimizer.zero_grad()
    (model.weight - float(sys.argv[1])).square().sum().backward()
    optimizer.step()
optimizer.finish()
"""


def write_wheel(folder, name, version, files=None):
    stem = f"{name.replace('-', '_')}-{version}"
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")
        for path, text in (files or {}).items():
            wheel.writestr(path, text)


def test_a_sweep_builds_one_environment_and_keeps_its_jobs_apart(rig):
    """The installer is real and needs no network: its wheels are empty, but for a path to the tests' own packages."""
    rig.host("attic", environment=f"PATH={sysconfig.get_config_var('BINDIR')}:/usr/bin:/bin")
    (rig.project / "fit.py").write_text(SCRIPT)
    (rig.project / "requirements.txt").write_text("--no-index\n--find-links wheels\neasgd\nmine\n")
    (wheels := rig.project / "wheels").mkdir()
    for line in requirements_of(rig.project).splitlines()[3:]:
        name = Requirement(line).name
        write_wheel(wheels, name, metadata.version(name))

    def launch(target, *options):
        rig.job = rig.project / f"job-{target}"
        launcher = rig.launch("attic", "fit.py", target, options=options, python=None)
        return launcher.wait(), launcher.output

    code, output = launch(1, "--check")
    assert code == 0 and "torch is yet to be installed" in output and "Mbit/s" in output
    assert not rig.job.exists() and not list(rig.servers.home("attic").iterdir())

    files = {"only_in_the_requirements.py": "", "borrowed.pth": sysconfig.get_path("purelib")}
    write_wheel(wheels, "mine", "1", files)
    for target in (1, -2):
        code, output = launch(target)
        assert code == 0, output
        assert ("building its environment" in output) == (target == 1)
        assert load_file(rig.job / "model" / "model.safetensors")["weight"].item() == pytest.approx(target, abs=0.1)
    code, output = launch(1)
    assert code == 0 and "already finished" in output
    first, second = rig.servers.home("attic").rglob("fit.py")
    assert first.samefile(second)
    assert not list(rig.servers.home("attic").rglob("job-1"))
    assert [path.name for path in (rig.servers.home("attic") / ".cache").iterdir()] == ["easgd"]
