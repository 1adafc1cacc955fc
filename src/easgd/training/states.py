"""Everything that a checkpoint holds, by name."""

from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from easgd.core import sharding
from easgd.core.layout import Layout, plain_name
from easgd.core.staging import CPU
from easgd.exchange.collective.group import RankGroup
from easgd.reporting.scoreboard import Best
from easgd.tasks import Stateful
from easgd.util.errors import UsageError

RESERVED = ("format_version", "center", "step", "final", "workers", "identity", "settings", "has_lazy_order")
PLAIN_TYPES = (type(None), bool, int, float, str, bytes, torch.dtype)


def portable(state: dict[str, Any], is_kept: bool = True) -> dict[str, Any]:
    """`state` as it can be opened with `weights_only=True` and no GPU. A tensor that stands twice is kept once.

    Sharded tensors are gathered. A rank that only helps with that keeps None in place of each tensor.
    """
    moved: dict[int, Tensor | None] = {}

    def convert(value: Any, entry: str) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in moved:
                moved[id(value)] = sharding.on_host({entry: value}, is_kept).get(entry)
            return moved[id(value)]
        if isinstance(value, dict):
            return {convert(key, entry): convert(item, entry) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(convert(item, entry) for item in value)
        if isinstance(value, np.generic):
            return value.item()
        if type(value) not in PLAIN_TYPES:
            raise UsageError(
                f"the state '{entry}' holds a {type(value).__name__}, which a checkpoint could not load safely; "
                "use tensors, numbers, strings, and lists and dicts of them"
            )
        return value

    return {entry: convert(value, entry) for entry, value in state.items()}


class States:
    def __init__(self) -> None:
        self._components: dict[str, Stateful] = {}

    def register(self, name: str, component: Stateful) -> None:
        if name in self._components or name in RESERVED:
            raise UsageError(f"checkpoints already have an entry named '{name}'; register the state under another")
        portable({name: component.state_dict()}, is_kept=False)  # fail now, and not at the first checkpoint
        self._components[name] = component

    def state_dict(self) -> dict[str, Any]:
        return {name: component.state_dict() for name, component in self._components.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A component that is newer than the checkpoint, or was switched off then, starts afresh."""
        for name, component in self._components.items():
            if state.get(name):
                component.load_state_dict(state[name])


class Weights:
    """A model's state, under the names that it has without `torch.compile`."""

    def __init__(self, model: nn.Module, with_frozen: bool = True) -> None:
        self._model = model
        parameters = () if with_frozen else model.named_parameters(remove_duplicate=False)
        self._left_out = {name for name, parameter in parameters if not parameter.requires_grad}

    def state_dict(self, keep_vars: bool = False) -> dict[str, Any]:
        entries = self._model.state_dict(keep_vars=keep_vars).items()
        return {plain_name(name): value for name, value in entries if name not in self._left_out}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        own = {name: value for name, value in self._model.state_dict().items() if name not in self._left_out}
        values = {name: sharding.sharded_like(state[plain_name(name)], value) for name, value in own.items()}
        self._model.load_state_dict(values, strict=not self._left_out)


class Fields:
    """The fields of a dataclass."""

    def __init__(self, instance: Any) -> None:
        self._instance = instance

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._instance)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self._instance).update(state)


class WholeBest:
    """The best center, which a checkpoint holds whole even if the ranks hold shards."""

    def __init__(self, best: Best, layout: Layout, is_leader: bool) -> None:
        self._best, self._layout, self._is_leader = best, layout, is_leader

    def state_dict(self) -> dict[str, Any]:
        state, layout = self._best.state_dict(), self._layout
        if layout.is_sharded and state["center"] is not None:
            tensors = sharding.on_host(dict(enumerate(layout.shaped(state["center"], CPU))), self._is_leader)
            state["center"] = torch.cat([tensor.flatten() for tensor in tensors.values()]) if tensors else None
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._layout.is_sharded and state["center"] is not None:
            state = state | {"center": self._layout.collect([(0, state["center"])])}
        self._best.load_state_dict(state)


class RandomState:
    """Torch's generators, from which dropout, gradient noise and augmentation draw."""

    def __init__(self, device: torch.device, island: RankGroup) -> None:
        self._device, self._island = device, island

    def state_dict(self) -> dict[str, Any]:
        state = {"cpu": torch.get_rng_state()}
        if self._device.type != "cpu":
            state[self._device.type] = torch.get_device_module(self._device).get_rng_state(self._device)
        if self._island.size == 1:
            return dict(state)
        _, *others = self._island.gather({kind: values.tolist() for kind, values in state.items()}, "saving")
        return {**state, "other_ranks": [{k: torch.ByteTensor(v) for k, v in other.items()} for other in others]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._island.rank > len(state.get("other_ranks", ())):  # the island has grown
            return
        state = state["other_ranks"][self._island.rank - 1] if self._island.rank else state
        torch.set_rng_state(state["cpu"])
        if self._device.type != "cpu" and self._device.type in state:
            torch.get_device_module(self._device).set_rng_state(state[self._device.type], self._device)
