import pytest

from support import hub
from support.shared import once


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return once("base model", lambda: hub.save_base(tmp_path_factory.mktemp("base")))
