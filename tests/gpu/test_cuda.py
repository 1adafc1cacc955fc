"""CUDA and NCCL. NCCL refuses two ranks on one GPU, so with a single one several workers share it over Gloo."""

import time

import pytest
import torch
import torch.distributed as dist

import easgd
from support.devices import SETTINGS, local_center, train_on
from support.models import backward, flat, follow, mlp, poisoned, take_steps
from support.paper import assert_follows_paper
from support.processes import Child, run_ranks

pytestmark = pytest.mark.gpu

# A difference in the last bit between the devices' arithmetic can move a value by a whole level of an encoding.
TOLERANCE = 5e-3
GPUS = torch.cuda.device_count()
GROUPS = [
    ("nccl", 1),
    ("gloo", 3),
    pytest.param("nccl", 2, marks=pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")),
]


def on_own_gpu(rank, function, *args):
    torch.cuda.set_device(rank % GPUS)
    return function(rank, *args, device="cuda")


@pytest.mark.parametrize(("backend", "workers"), GROUPS)
def test_cuda_workers_follow_the_paper(backend, workers):
    steps, settings = [17, 10, 0][:workers], {"lr": 0.05, "tau": 4, "alpha": 0.2, "beta": 0.7, "momentum": 0.9}
    assert_follows_paper(run_ranks(workers, on_own_gpu, follow, steps, settings, backend=backend), steps, settings)


def behind_a_busy_device(rank, device):
    model = mlp().to(device)
    optimizer = easgd.EASGD(model.parameters(), 0.01, 4, momentum=0.9)
    take_steps(model, optimizer, 12, rank)
    backward(model, 0)
    torch.cuda.synchronize()
    torch.cuda._sleep(4_000_000_000)  # about two seconds of work in the current period
    busy, began = torch.cuda.current_stream().record_event(), time.perf_counter()
    for _ in range(4):
        optimizer.step()
    seconds, still_busy = time.perf_counter() - began, not busy.query()
    optimizer.finish()
    return seconds, still_busy, optimizer.stats().exchanges


@pytest.mark.parametrize(("backend", "workers"), [group for group in GROUPS if group != ("gloo", 3)])
def test_a_step_never_waits_for_device_work_of_the_current_period(backend, workers):
    for seconds, still_busy, exchanges in run_ranks(workers, on_own_gpu, behind_a_busy_device, backend=backend):
        assert still_busy and seconds < 0.5 and exchanges == 5


def test_a_nan_is_zeroed_on_the_device():
    for center, own, warnings, error in run_ranks(2, on_own_gpu, poisoned, [5]):
        assert center.isfinite().all() and own.isfinite().all() and error is None and "rank 1" in warnings[0]


@pytest.mark.filterwarnings("error:RNN module weights")
def test_cudnn_keeps_its_flat_lstm_weights():
    lstm = torch.nn.LSTM(8, 8).cuda()
    optimizer = easgd.EASGD(lstm.parameters(), 0.1, 2, momentum=0.9, model=lstm)
    before = flat(lstm.parameters())
    for _ in range(5):
        optimizer.zero_grad()
        lstm(torch.randn(3, 2, 8, device="cuda"))[0].sum().backward()
        optimizer.step()
        with optimizer.use_center():
            lstm(torch.randn(3, 2, 8, device="cuda"))
    assert not torch.equal(flat(optimizer.center()), before)


def each_setting(rank, device):
    on_the_cpu = {"process_group": dist.new_group(backend="gloo")}
    found = {
        name: (
            train_on(device, rank, settings, steps=9 + rank)
            - train_on("cpu", rank, settings | on_the_cpu, steps=9 + rank)
        )
        for name, settings in SETTINGS.items()
    }
    return {name: error for name in found if not (error := float(found[name].abs().max())) < TOLERANCE}


@pytest.mark.parametrize(("backend", "workers"), [*GROUPS, ("cpu:gloo,cuda:nccl", min(2, max(1, GPUS)))])
def test_every_setting_over_an_allreduce_matches_the_cpu(backend, workers):
    assert run_ranks(workers, on_own_gpu, each_setting, backend=backend) == [{}] * workers


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_every_setting_through_a_server_matches_the_cpu(settings):
    def train(device):
        with local_center() as server:
            return train_on(device, 0, settings | {"server": server})

    torch.testing.assert_close(train("cuda"), train("cpu"), rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("rule", ["elastic", "delayed"])
def test_offload_changes_no_bit_of_a_large_model_on_a_busy_device(rule):
    """Copies that last, beside kernels that lag the host: here a missing wait between streams would show."""

    def train(offload):
        x = torch.linspace(-1, 1, 2**25, device="cuda").requires_grad_()
        optimizer = easgd.EASGD([x], 0.1, 4, rule=rule, wire="int8", fragments=8, offload=offload)
        for _ in range(16):
            torch.cuda._sleep(20_000_000)
            x.grad = (7 * x.detach()).sin()
            optimizer.step()
        optimizer.finish()
        return torch.cat([x.detach(), *optimizer.center()])

    assert torch.equal(train(offload=True), train(offload=False))


def streaming_beside_gathers(rank, device):
    """As under `Trainer` with bitsandbytes: each step waits for the whole device, and gathers on another group."""
    model = mlp().to(device)
    optimizer = easgd.EASGD(model.parameters(), 0.01, rule="streaming", timeout=60)
    for _ in range(40):
        time.sleep(0.01 * rank)
        take_steps(model, optimizer, 1, rank)
        torch.cuda.synchronize()
        dist.all_reduce(torch.ones(1, device=device))
    optimizer.finish()
    return flat(optimizer.center()).cpu()


@pytest.mark.parametrize(("backend", "workers"), GROUPS)
def test_streaming_ranks_do_not_deadlock_with_the_scripts_collectives(backend, workers):
    first, *others = run_ranks(workers, on_own_gpu, streaming_beside_gathers, backend=backend)
    assert first.isfinite().all() and all(torch.equal(first, other) for other in others)


def in_a_subgroup(rank, store):
    """With `device_id`, as Lightning gives it, torch forms new groups by splitting the communicator."""
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", f"file://{store}", world_size=2, rank=rank, device_id=torch.device("cuda", rank))
    group, model = dist.new_group([0]), mlp().cuda()
    if rank == 0:
        optimizer = easgd.EASGD(model.parameters(), 0.1, 2, process_group=group, timeout=20)
        take_steps(model, optimizer, 5)
        optimizer.finish()
    dist.barrier()
    dist.destroy_process_group()
    return flat(model.parameters())


@pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
def test_a_subgroup_needs_only_its_own_ranks(tmp_path):
    trained, untouched = (
        child.result() for child in [Child(in_a_subgroup, rank, tmp_path / "store") for rank in range(2)]
    )
    assert trained.isfinite().all() and not torch.equal(trained, untouched)
