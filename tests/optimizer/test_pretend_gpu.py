"""The CUDA path on a stand-in, which fails on races, mixed devices and waits, and counts the device's bytes."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import easgd
from easgd.core import staging
from support.devices import SETTINGS, local_center, train_on
from support.models import mlp, take_steps
from support.pretend import pretend_gpu
from support.pretend.gpu import Stream
from support.processes import run_ranks


def on_both(rank, settings, nccl=None, through_a_server=False, **run):
    """What went wrong on the pretend GPU. It does the CPU's arithmetic, so the results must be the very same."""

    def train(device, **more):
        if not through_a_server:
            return train_on(device, rank, settings, **run, **more)
        with local_center() as server:
            return train_on(device, rank, settings | {"server": server}, **run, **more)

    expected = train("cpu")
    with pretend_gpu(nccl) as gpu:
        result = train(gpu.device, before_first_step=gpu.excuse_next_step)
    assert gpu.peak_bytes and expected.isfinite().all()
    return [*gpu.faults] + ["another result"] * (not torch.equal(result, expected))


def third_of_the_settings(which):
    """Each transport takes one. In each third, every value of an option meets every value of every other."""

    def place(settings):
        wire = [None, "bf16", "int8"].index(settings["wire"])
        return (wire + ("rule" in settings) + (settings["fragments"] > 1) + settings["offload"]) % 3

    return [name for name, settings in SETTINGS.items() if place(settings) == which]


def all_settings(rank, nccl, names):
    found = {name: on_both(rank, SETTINGS[name], nccl, steps=9 + rank) for name in names}
    return {name: faults for name, faults in found.items() if faults}


@pytest.mark.parametrize(("nccl", "third"), [(None, 0), ("only", 1)], ids=["gloo", "nccl"])
def test_every_pair_of_options_over_an_allreduce(nccl, third):
    assert run_ranks(2, all_settings, nccl, third_of_the_settings(third)) == [{}, {}]


@pytest.mark.parametrize("name", third_of_the_settings(2))
def test_every_pair_of_options_through_a_server(name):
    assert on_both(0, SETTINGS[name], through_a_server=True) == []


def one_turns_nan(rank):
    names = "paper-int8-3-offload", "delayed-None-3-resident"
    return [on_both(rank, SETTINGS[name], "with gloo", steps=12, bad_step=4 if rank else None) for name in names]


def test_a_group_with_both_backends_calls_nccl_in_program_order_and_a_nan_is_zeroed_on_the_device():
    faults = [fault for found in run_ranks(2, one_turns_nan) for some in found for fault in some]
    assert all("waits" in fault and "layout.py" in fault for fault in faults)  # the reset, which copies the center in


def device_bytes(size, total_memory=2**34, **settings):
    """The most that the optimizer adds on the device, in float32 copies of the weights."""
    with local_center() as server, pretend_gpu(total_memory=total_memory) as gpu:
        weights = [torch.ones(size // 4, device=gpu.device, requires_grad=True) for _ in range(4)]
        before = gpu.peak_bytes = gpu.bytes
        optimizer = easgd.EASGD(weights, 0.1, 16, server=server, wire="int8", **settings)
        for _ in range(18):
            optimizer.step()
        with optimizer.use_center():
            optimizer.state_dict()
        optimizer.finish()
    assert not gpu.faults
    return (gpu.peak_bytes - before) / (4 * size)


@pytest.mark.parametrize("rule", [{}, {"rule": "delayed", "delay": 2}], ids=["paper", "delayed"])
def test_with_offload_the_device_holds_a_fifth_of_a_copy_through_steps_evaluation_and_checkpoint(rule):
    assert device_bytes(2**20, fragments=16, offload=True, **rule) <= 0.2


def test_offload_is_chosen_when_the_model_is_large_for_the_device():
    size, settings = 2**13, {"fragments": 4, "rule": "delayed"}
    on_a_small_one, on_a_large_one = (device_bytes(size, copies * 4 * size, **settings) for copies in (10, 100))
    assert on_a_small_one == device_bytes(size, offload=True, **settings) < on_a_large_one


@pytest.mark.parametrize("offload", [False, True])
def test_an_optimizer_can_be_dropped_in_mid_exchange(offload):
    with pretend_gpu() as gpu:
        model = mlp().to(gpu.device)
        before = gpu.bytes
        take_steps(model, easgd.EASGD(model.parameters(), 0.1, 2, wire="int8", fragments=2, offload=offload), 4)
        model.zero_grad()
    assert not gpu.faults and gpu.bytes == before


def behind_a_dead_rank(rank):
    with pretend_gpu("only") as gpu:
        model = mlp().to(gpu.device)
        optimizer = easgd.EASGD(model.parameters(), 0.1, 2, timeout=5 - 4 * rank)
        take_steps(model, optimizer, 3)
        gpu.is_stuck = True
        with pytest.raises(easgd.ExchangeError, match="lost contact with another rank while exchanging"):
            take_steps(model, optimizer, 9)


def on_the_cpu_under_nccl(rank):
    with pretend_gpu("only") as gpu:
        model = mlp().to("cpu" if rank else gpu.device)
        with pytest.raises(
            ValueError, match="the weights of rank 1 are on the cpu, but the process group has only NCCL"
        ):
            easgd.EASGD(model.parameters(), 0.1, 2).step()


def out_of_memory(rank):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with pretend_gpu("only") as gpu, pytest.raises(torch.OutOfMemoryError):
        dist.all_reduce = fail
        easgd.EASGD(mlp().to(gpu.device).parameters(), 0.1, 2).step()


@pytest.mark.parametrize(
    ("ranks", "failure"), [(1, behind_a_dead_rank), (2, on_the_cpu_under_nccl), (1, out_of_memory)]
)
def test_a_failure_under_nccl_is_named(ranks, failure):
    assert run_ranks(ranks, failure) == [None] * ranks


def test_steps_and_waits_are_timed_by_the_devices_clock(monkeypatch):
    with pretend_gpu() as gpu:
        model = mlp().to(gpu.device)
        optimizer = easgd.EASGD(model.parameters(), 0.1, 4)
        record = Stream.record_event

        def a_second_a_step(stream, event=None):
            event = record(stream, event)
            event._time = optimizer._elastic.step
            return event

        monkeypatch.setattr(Stream, "record_event", a_second_a_step)
        take_steps(model, optimizer, 12)
        assert optimizer._running.context.stopwatch.step_seconds == 1 and optimizer.stats().wait_seconds == 0


def no_op(*_, **__):
    pass


def barrier_on_gpu_0(self):
    event = self.record_event()
    return lambda: staging.wait_for(event, 5)


def read_the_norm(gap, squares, limit):
    return torch.stack(squares).sum().sqrt().cpu()


def forget_to_stage(self, tensor, **_):
    return nullcontext(tensor)


PLANTED = {
    "no wait between streams": ("support.pretend.gpu.Stream.wait_stream", no_op, "a race between"),
    "a buffer used again too soon": ("support.pretend.gpu.Stream.wait_event", no_op, "a race between"),
    "no wait on the background thread": ("easgd.core.staging.Staging.barrier", lambda self: no_op, "on the host"),
    "a thread on GPU 0": ("easgd.core.staging.Staging.barrier", barrier_on_gpu_0, "opens a context"),
    "a value read in step()": ("easgd.optim.stepper.screen_gap_", read_the_norm, "step() waits"),
    "state left on the host": ("easgd.core.staging.Staging.on_device", forget_to_stage, "mixes the device"),
    "memory that is not pinned": (
        "easgd.core.staging.Staging.empty",
        lambda self, size, dtype, device: torch.empty(size, dtype=dtype, device=device),
        "step() waits",
    ),
}


@pytest.mark.parametrize(("target", "replacement", "expected"), PLANTED.values(), ids=PLANTED)
def test_a_planted_fault_is_caught(monkeypatch, target, replacement, expected):
    with local_center() as server, pretend_gpu() as gpu:
        monkeypatch.setattr(target, replacement)
        train_on(gpu.device, 0, SETTINGS["delayed-int8-3-offload"] | {"server": server})
    assert any(expected in fault for fault in gpu.faults), gpu.faults


def test_a_missing_record_stream_is_caught():
    with pretend_gpu() as gpu, mock.patch.object(torch.Tensor, "record_stream", no_op):
        model = mlp().to(gpu.device)
        take_steps(model, easgd.EASGD(model.parameters(), 0.1, 2), 3)
    assert any("memory is freed" in fault for fault in gpu.faults), gpu.faults


def test_eamsgd_under_a_scaler_copies_only_a_few_tensors_at_a_time(monkeypatch):
    monkeypatch.setattr("easgd.optim.local.DEVICE_TILE", 1000)
    with pretend_gpu() as gpu:
        weights = [torch.ones(1000, device=gpu.device, requires_grad=True) for _ in range(20)]
        optimizer = easgd.EASGD(weights, 0.1, 100, momentum=0.5)
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        optimizer.step()
        before = gpu.peak_bytes = gpu.bytes
        optimizer.found_inf = torch.ones((), device=gpu.device)
        optimizer.step()
        assert not gpu.faults and gpu.peak_bytes - before < 0.25 * 4 * 20_000
        assert torch.cat(weights).cpu().unique().tolist() == pytest.approx([0.85])
