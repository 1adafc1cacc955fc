import pytest

from support.simulation import Simulation


@pytest.fixture
def world():
    with Simulation() as simulation:
        yield simulation
