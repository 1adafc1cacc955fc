"""The package's version, and the advice for a missing extra."""

import shlex
import tomllib
from pathlib import Path

import pytest

from easgd import __version__
from easgd.__main__ import main
from easgd.util.errors import UsageError
from easgd.util.extras import import_extra


def test_the_command_prints_its_version(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["easgd", "--version"])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert capsys.readouterr().out == f"easgd {__version__}\n"


@pytest.mark.parametrize("extra", ["tables", "hf"])
def test_the_command_installs_the_extra_without_a_checkout(extra):
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    with pytest.raises(UsageError, match="no_such_module") as caught:
        import_extra("no_such_module", extra, "This")
    command = shlex.split(str(caught.value).partition("run: ")[2])
    assert command == ["pip", "install", *project["optional-dependencies"][extra]]
