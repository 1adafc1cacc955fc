import gc
import math
import os
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
import torch

from support import forks, processes

with suppress(ImportError):  # the GPU tests run without it
    from hypothesis import HealthCheck, settings
    from hypothesis.internal.conjecture import providers

    untimed = {"deadline": None, "suppress_health_check": [HealthCheck.too_slow]}
    settings.register_profile("seeded", derandomize=True, max_examples=50, database=None, **untimed)
    settings.load_profile("seeded")
    # It also draws literals from the modules that are loaded, so its examples would depend on the tests before.
    providers._get_local_constants = lambda: providers._local_constants

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
os.environ.pop("EASGD_TOKEN", None)
torch.set_num_threads(1)


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        if "support.preload" in sys.modules:
            processes.fork_server()
        return
    # xdist's workers share it, and so prepare each data set once.
    os.environ["XDG_CACHE_HOME"] = os.environ["EASGD_TEST_SHARED"] = str(processes.scratch_folder())


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """Imports everything once, and has xdist fork its workers from this process."""
    from execnet.gateway_base import ThreadExecModel

    import support.preload  # noqa: F401

    ThreadExecModel.subprocess = SimpleNamespace(Popen=forks.Fork, PIPE=subprocess.PIPE)


def pytest_collection_modifyitems(items):
    """The longest tests go first, so that no core idles at the end."""
    items.sort(key=lambda item: not item.get_closest_marker("e2e"))


def pytest_collection_finish():
    gc.freeze()  # what has been imported stays, so the collector need not walk it again and again


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _reap_processes():
    """Ends whatever a test started, also when it fails half-way."""
    torch.manual_seed(0)
    yield
    while processes.started:
        process = processes.started.pop()
        try:
            family = [*process.children(recursive=True), process]
        except psutil.NoSuchProcess:
            continue
        for member in family:
            processes.kill(member)


@pytest.fixture
def constants():
    """`constants["easgd.module.NAME"] = value` holds in each process that the test forks from then on."""
    yield processes.constants
    processes.constants.clear()


@pytest.fixture(autouse=True)
def _patient_workers(constants, monkeypatch):
    """On a busy machine, a worker would skip exchanges with a center that answers late. The simulator tests that."""
    constants[name := "easgd.exchange.client.driver.ThreadDriver.is_responsive"] = processes.is_connected
    monkeypatch.setattr(name, processes.is_connected)


@pytest.fixture
def patient_center(constants):
    """A center takes no rows back from a slow worker, so the rows that are trained do not depend on timing."""
    constants["easgd.server.members.STRAGGLER_SECONDS"] = math.inf
