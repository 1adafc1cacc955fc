"""What real devices and their libraries do that the CPU does not."""

import pytest
import torch

import easgd
from easgd.optim.local import LocalStep
from easgd.optim.meter import Meter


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
