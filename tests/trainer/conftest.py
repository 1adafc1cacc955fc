import pytest

from support import runs
from support.shared import once


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The toy run on two workers, with nothing going wrong: 60 steps. Tests must not change it."""

    def train():
        folder = tmp_path_factory.mktemp("unbroken") / "run"
        (folder.parent / "output").write_text(runs.train(folder))
        return folder

    return once("unbroken", train)
