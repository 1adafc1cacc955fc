"""BatchNorm's running variances follow the data, whatever its scale."""

import pytest
import torch
from torch import nn

import easgd
from benchmarks.simulator.network import Route

SCALES = torch.logspace(-1.5, 2, 8)


def train(world, name, steps, scale_at, **options):
    torch.manual_seed(0)
    model, noise = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 1)), torch.Generator().manual_seed(ord(name))
    server = world.connector(name, Route(20_000, 0.02))
    optimizer = easgd.EASGD(model.parameters(), 0.02, model=model, server=server, **options)
    for step in range(steps):
        world.clock.sleep(0.05)
        optimizer.zero_grad()
        inputs = torch.randn(256, 8, generator=noise)
        (model(inputs * scale_at(step)) - inputs[:, :1]).square().mean().backward()
        optimizer.step()
    optimizer.finish()
    with optimizer.use_center():
        return model[0].running_var.clone()


@pytest.mark.parametrize("wire", ["auto", "int8"])
def test_a_large_variance_does_not_swamp_a_small_one_on_a_rounded_wire(world, wire):
    options = {"rule": "streaming", "wire": wire}
    workers = [world.clock.start(lambda n=name: train(world, n, 150, lambda _: SCALES, **options)) for name in "ab"]
    for variances in map(world.clock.result, workers):
        torch.testing.assert_close(variances, SCALES**2, rtol=0.2, atol=0)


def test_a_run_outlives_a_change_in_the_scale_of_its_data(world):
    variances = train(world, "a", 150, lambda step: 3000 if step > 50 else 1, tau=4)
    torch.testing.assert_close(variances, torch.full((8,), 9e6), rtol=0.2, atol=0)
