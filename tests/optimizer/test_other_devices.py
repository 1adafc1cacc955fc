"""What real devices and their libraries do that the CPU does not."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import easgd
from easgd.core.constants import Constants, compare_constants
from easgd.core.layout import Layout
from easgd.exchange.collective import agreement
from easgd.exchange.collective.group import RankGroup
from easgd.optim.local import LocalStep
from easgd.optim.meter import Meter
from easgd.optim.streaming import StreamingStepper
from easgd.training.launch import Launch, choose_device
from support.devices import local_center
from support.models import flat, mlp, take_steps
from support.pretend import pretend_gpu
from support.pretend.gpu import MPS
from support.pretend.nccl import OrderError
from support.processes import run_ranks


class Quantized(torch.optim.SGD):
    """Like bitsandbytes' 8-bit optimizers, it keeps a code book in each parameter's state."""

    def step(self):
        for weight in self.param_groups[0]["params"]:
            if not self.state[weight]:
                self.state[weight].update(qmap=torch.linspace(-1, 1, 256), moment=torch.zeros_like(weight))
            self.state[weight]["moment"] += 1


def test_a_reset_keeps_the_constants_of_a_state_that_was_loaded_before_wrapping():
    weight = torch.ones(3, requires_grad=True)
    (optimizer := Quantized([weight], lr=0.1)).step()
    LocalStep(optimizer).forget()
    optimizer.step()
    assert optimizer.state[weight]["qmap"][-1] == 1 and optimizer.state[weight]["moment"].tolist() == [1, 1, 1]


def test_a_loss_is_read_as_it_was_although_its_memory_is_used_again():
    meter, loss = Meter(easgd.EASGD([torch.ones(1, requires_grad=True)], 0.1, 2)), torch.zeros(())
    for value in (1, 3):
        meter.add_figures({"loss": loss.fill_(value)})
        meter.add_step(1, 0.1)
    assert meter.read(0.0)["worker/loss"] == pytest.approx(2)


def beside_a_trainers_gathers(rank, settings, forces_nccl=False):
    """As under `Trainer`, which gathers its loss on another group. Only rank 1's first step is slow."""
    with pretend_gpu("only") as gpu, pytest.MonkeyPatch.context() as patch:
        patch.delenv("GLOO_SOCKET_IFNAME")
        patch.setenv("MASTER_ADDR", "127.0.0.1")
        if forces_nccl:
            patch.setattr(RankGroup, "replaced_by_gloo", lambda ranks: ranks)
            patch.setattr(agreement, "choose_device", lambda ranks, own, may_use_nccl: own)
        model = mlp().to(gpu.device)
        optimizer = easgd.EASGD(model.parameters(), 0.1, rule="streaming", timeout=60, **settings)
        try:
            for step in range(6):
                with pytest.MonkeyPatch.context() as slow:
                    if rank and not step:
                        slow.setattr(StreamingStepper, "_may_send", lambda _: False)
                    take_steps(model, optimizer, 1)
                dist.all_reduce(torch.ones(1, device=gpu.device))
        except OrderError as error:
            return str(error)
        optimizer.finish()
        center = flat(optimizer.center()).tolist()
    return list(gpu.faults), center


def each_period(rank):
    found = [beside_a_trainers_gathers(rank, settings) for settings in ({}, {"tau": 2})]
    return found, beside_a_trainers_gathers(rank, {}, forces_nccl=True)


def test_streaming_ranks_call_nccl_in_one_order_and_the_stand_in_notices_if_they_do_not():
    (ours, forced), (theirs, _) = run_ranks(2, each_period)
    assert ours == theirs and [faults for faults, _ in ours] == [[], []]
    assert "NCCL is called out of order" in forced


@pytest.mark.parametrize("has_server", [False, True])
@pytest.mark.parametrize("settings", [{"momentum": 0.5}, {"rule": "delayed", "delay": 1, "wire": "int8"}])
def test_only_the_training_thread_uses_mps(settings, has_server):
    def train(device):
        torch.manual_seed(0)
        model = mlp().float().to(device)
        with local_center() as server:
            optimizer = easgd.EASGD(model.parameters(), 0.1, 2, server=server if has_server else None, **settings)
            for _ in range(5):
                optimizer.zero_grad()
                sum(weight.square().sum() for weight in model.parameters()).backward()
                optimizer.step()
            optimizer.state_dict()
            optimizer.finish()
        return flat(optimizer.center()).tolist()

    with pretend_gpu(device=MPS) as gpu:
        center = train(MPS)
    assert gpu.launches and not gpu.faults and center == train("cpu")


def test_a_gpu_that_torch_cannot_use_is_named_and_a_macs_is_chosen(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    alone = Launch(0, 1, 0, 1)
    assert choose_device("cpu", alone).type == "cpu" and not caplog.text
    assert (
        choose_device("auto", alone).type == "cpu" and "on the CPU, although CUDA_VISIBLE_DEVICES is 3" in caplog.text
    )
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert choose_device("auto", alone) == MPS


def test_a_4_bit_base_is_the_same_in_whichever_type_it_was_loaded(monkeypatch):
    def fingerprints(seed, dtype):
        blocks = torch.randn(4096, 64, generator=torch.Generator().manual_seed(seed)).to(dtype).float()
        scales = blocks.abs().amax(1, keepdim=True) / 7
        model = torch.nn.Linear(1, 1)
        model.base = torch.nn.Parameter((blocks / scales).round().to(torch.int8), requires_grad=False)
        model.base.quant_state = scales, dtype
        layout = Layout(dict(model.named_parameters()), model)
        return Constants(layout).fingerprints(layout, has_trained=False)

    library = SimpleNamespace(dequantize_4bit=lambda codes, state: (codes * state[0]).to(state[1]))
    monkeypatch.setitem(sys.modules, "bitsandbytes.functional", library)
    ours = fingerprints(0, torch.bfloat16)
    assert compare_constants(ours, fingerprints(0, torch.float16), "a", "b") == (None, None)
    for dtype in (torch.bfloat16, torch.float16):
        assert "the same base model" in compare_constants(ours, fingerprints(1, dtype), "a", "b")[0]
