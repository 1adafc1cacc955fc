"""Any model can join, whatever its count of tensors and the characters in their names."""

import random

import pytest
import torch
from torch import nn

import easgd
from easgd.protocol import messages as m
from easgd.protocol import segments
from support.world import World


def crossed(frames):
    """As ZeroMQ carries them, on the fastest link."""
    *leading, last = messages = segments.cut(frames, m.MAX_SEALED_BYTES)
    assert all(len(frame) <= m.MAX_FRAME_BYTES for message in messages for frame in message)
    assembly = segments.Assembly()
    for _, segment in leading:
        assembly.add(segment)
    return assembly.complete(last)


def test_a_list_of_tensors_may_be_longer_than_a_frame_in_either_direction():
    chance, world = random.Random(0), World()
    weights = [(chance.randbytes(1500).hex(), [1]) for _ in range(4000)]

    def ask(request):
        return m.decode_reply(crossed(world.center.handle(crossed(m.encode(request)), 0.0)))[0]

    assert ask(m.Hello("a", "first", 1, m.Identity(weights, "float32"))).start == "seed"
    world.ask(m.Seed(("a", "first", 1), 0), [0.0] * len(weights))
    assert ask(m.Look(0, 1, m.Identity(weights[::-1], "float32"))).names == [name for name, _ in weights]
    assert ask(m.PullStart("1")).weights == weights


def join(world, worker, names):
    model = nn.ModuleDict({name: nn.Linear(1, 1) for name in names})
    optimizer = easgd.EASGD(model.parameters(), 0.1, 1, model=model, server=world.connector(worker))
    optimizer.step()
    return model


def test_tensors_may_have_any_names_and_a_refusal_shows_them_safely(world):
    names = ["line\nbreak", "\x1b[31m", "模型 🙂", 'a "b"/c\\', "x" * 2000]
    first, second = join(world, "a", names), join(world, "b", names[::-1])
    assert all(torch.equal(first[name].weight, second[name].weight) for name in names)
    with pytest.raises(easgd.ExchangeError, match=r"'\\x1b\[32m.weight'"):
        join(world, "c", ["\x1b[32m"])


def test_what_cannot_be_sent_is_refused_at_once_by_name(world, monkeypatch):
    with pytest.raises(ValueError, match=r"valid Unicode.*bad"):
        join(world, "a", ["bad\udc80"])
    monkeypatch.setattr(m, "MAX_MESSAGE_BYTES", 1000)
    with pytest.raises(ValueError, match=r"names of the tensors.*the limit is 1,000"):
        join(world, "a", ["x" * 1000])
    assert world.clock.now() == 0
