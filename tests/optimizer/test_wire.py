"""The bf16 and int8 encodings, alone and in the all-reduce."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import easgd
from easgd.core.codec import BLOCK, TILE, Codec, OffsetVector
from easgd.core.fragments import tiles
from easgd.protocol.reference import ROUNDS_BETWEEN_STEPS, Reference, read_description
from easgd.util.memory import tensor_of
from support.models import flat, mlp, poisoned, take_steps
from support.processes import run_ranks

WIRES = ["bf16", "int8"]
wires = st.sampled_from(WIRES)


@given(wire=wires, size=st.integers(1, 1200), exponent=st.integers(-30, 18), seed=st.integers(0, 99))
def test_rounding_stays_within_half_a_level(wire, size, exponent, seed):
    codec = Codec(wire)
    exact = torch.randn(size, generator=torch.Generator().manual_seed(seed)) * 10.0**exponent
    exact[: size // 3] *= 1e-3 * (seed % 2)  # some blocks are far smaller than the rest, or zero
    rounded = codec.decode(codec.encode_(exact.clone()), torch.empty(size))
    for block, block_rounded in zip(exact.split(BLOCK), rounded.split(BLOCK), strict=True):
        half_a_level = block.abs() / 256 if wire == "bf16" else block.abs().max() / 254
        assert ((block - block_rounded).abs() <= 1.001 * half_a_level + 1e-37).all()


@pytest.mark.parametrize("wire", WIRES)
def test_working_in_tiles_changes_no_byte(wire):
    codec, values = Codec(wire), torch.randn(2 * TILE + 300)
    whole, total = codec.encode_(values.clone()), torch.zeros_like(values)
    data = torch.cat([codec.encode_(values[span]) for span in tiles(len(values))])
    codec.add_(total, data)
    assert torch.equal(data, whole) and torch.equal(total, codec.decode(whole, values))


@given(wire=wires, pauses=st.lists(st.integers(0, 3 * ROUNDS_BETWEEN_STEPS), min_size=1, max_size=8))
def test_a_fetched_center_is_rounded_by_its_progress_and_not_by_its_weights(wire, pauses):
    codec, center = Codec(wire), torch.randn(300, dtype=torch.float64)
    shared, own = Reference(center.clone(), generation=1), Reference(torch.empty_like(center))
    for pause in pauses:
        for _ in range(pause):  # other workers move the center and fetch it
            center += 1e-6 * torch.randn_like(center)
            shared.describe(center, codec, shared.generation, workers=1)
        payload = shared.describe(center, codec, own.generation, workers=1)
        answer, offset = read_description(codec, 300, 8, own.generation, shared.generation, payload)
        if answer:
            answer.apply_(own.values)
        own.generation = shared.generation
        fetched = OffsetVector(own.values, tensor_of(offset), codec).read(slice(0, 300))
        assert (fetched - center).abs().max() < 2e-7


def walk(rank, wire, size, device="cpu"):
    """Known moves, so the conserved sum is known too."""
    torch.manual_seed(rank)
    x = torch.zeros(size, dtype=torch.float64, device=device, requires_grad=True)
    optimizer, walked = easgd.EASGD([x], lr=1.0, tau=2, wire=wire), 0
    for _ in range(40 - 7 * rank):
        x.grad = torch.randn_like(x)
        walked -= x.grad
        optimizer.step()
    optimizer.finish()
    remainders = optimizer.state_dict()["elastic"]["remainders"].values()
    return flat(optimizer.center()), flat([walked - x]), flat([x[:0], *remainders]), optimizer.stats()


def each_wire(rank, size):
    return {wire: walk(rank, wire, size) for wire in (None, *WIRES)}


@pytest.mark.parametrize(("workers", "size"), [(1, 700), (3, 5), (3, 30_000)])
def test_what_rounding_drops_is_not_lost(workers, size):
    results = run_ranks(workers, each_wire, size)
    exact_center, *_, exact_stats = results[0][None]
    for wire, ratio in zip(WIRES, (2, 4), strict=True):
        centers, given_up, remainders, stats = zip(*(result[wire] for result in results), strict=True)
        assert all(torch.equal(center, centers[0]) for center in centers)
        carried = 0.9 / workers * torch.cat(remainders)[:size]
        torch.testing.assert_close(centers[0] + carried, sum(given_up), rtol=0, atol=1e-9)
        assert 0 < (centers[0] - exact_center).abs().max() < 0.1
        if size > 10_000:  # the exact run is in float64, at twice the bytes of float32
            assert exact_stats.bytes_sent / 2 / stats[0].bytes_sent == pytest.approx(ratio, rel=0.05)


def resumed(rank):
    def build():
        model = mlp()
        return model, easgd.EASGD(model.parameters(), 0.1, 2, wire="int8")

    (model, optimizer), (twin, twin_optimizer) = build(), build()
    take_steps(model, optimizer, 5, rank)
    twin.load_state_dict(model.state_dict()), twin_optimizer.load_state_dict(optimizer.state_dict())
    take_steps(model, optimizer, range(5, 12), rank), take_steps(twin, twin_optimizer, range(5, 12), rank)
    return flat(optimizer.center()), flat(twin_optimizer.center())


def test_an_encoded_run_resumes_bit_for_bit():
    assert all(torch.equal(*centers) for centers in run_ranks(2, resumed))


def test_a_nan_does_not_get_through_an_encoding():
    for center, own, warnings, error in run_ranks(2, poisoned, [5], "cpu", {"wire": "int8"}):
        assert center.isfinite().all() and own.isfinite().all() and error is None and "rank 1" in warnings[0]


def mismatched(rank):
    with pytest.raises(ValueError, match="wire is bf16 in rank 0 but int8 in rank 1"):
        easgd.EASGD(mlp().parameters(), 0.1, 2, wire=WIRES[rank])


def test_ranks_with_different_encodings_are_refused():
    assert run_ranks(2, mismatched) == [None, None]
