import math

import pytest


@pytest.fixture(autouse=True)
def _no_advice_on_tau(constants, monkeypatch):
    """A busy machine looks like a slow link, and the warning about that would come or not by chance."""
    constants[name := "easgd.rules.pacing.QUIET_SECONDS"] = math.inf
    monkeypatch.setattr(name, math.inf)
