import pytest

from support import hub


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return hub.save_base(tmp_path_factory.mktemp("base"))
