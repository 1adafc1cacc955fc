"""Real processes whose files cannot grow. They end with one line, and never with 0 while the weights are unsaved."""

import resource

import pytest
import torch

import easgd
from support import runs
from support.centers import Center
from support.processes import wait_until

pytestmark = pytest.mark.e2e


@pytest.mark.parametrize("exchange", ["allreduce", "server"])
def test_a_run_that_can_save_nothing_waits_for_room_and_then_fails_in_a_line(tmp_path, exchange):
    settings = f"exchange={exchange}", "exchange.timeout=4"
    (output,) = runs.fail(tmp_path / "run", *settings, workers=1, faults=[[0, 25, "fail-every-sync"]])
    assert "tries again" in output and "Traceback" not in output, output
    assert output.splitlines()[-1].startswith("easgd: error:") and "could not" in output.splitlines()[-1]


def test_a_center_that_is_stopped_with_unsaved_weights_does_not_exit_with_0(tmp_path):
    center = Center(tmp_path)
    resource.prlimit(center.process.pid, resource.RLIMIT_FSIZE, (10_000, -1))
    easgd.EASGD([torch.ones(5000, requires_grad=True)], 0.1, 1, server=center.address).finish()
    wait_until(lambda: center.status()["snapshot_error"], "a snapshot to fail")
    assert center.stop() == 1 and "could not save its newest weights" in center.process.output
