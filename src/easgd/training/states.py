"""Everything that a checkpoint holds, by name."""

from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from easgd.core.layout import plain_name
from easgd.tasks import Stateful
from easgd.util.errors import UsageError

RESERVED = ("format_version", "center", "step", "final", "workers", "identity", "settings", "has_lazy_order")
PLAIN_TYPES = (type(None), bool, int, float, str, bytes, torch.dtype)


def portable(state: dict[str, Any]) -> dict[str, Any]:
    """`state` as it can be opened with `weights_only=True` and no GPU. A tensor that stands twice is kept once."""
    moved: dict[int, Tensor] = {}

    def convert(value: Any, entry: str) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in moved:
                moved[id(value)] = value.detach().cpu()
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
        portable({name: component.state_dict()})  # fail now, and not at the first checkpoint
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
        names = [name for name in self._model.state_dict() if name not in self._left_out]
        self._model.load_state_dict({name: state[plain_name(name)] for name in names}, strict=not self._left_out)


class Fields:
    """The fields of a dataclass."""

    def __init__(self, instance: Any) -> None:
        self._instance = instance

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._instance)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self._instance).update(state)


class RandomState:
    """Torch's generators, from which dropout, gradient noise and augmentation draw."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def state_dict(self) -> dict[str, Any]:
        state = {"cpu": torch.get_rng_state()}
        if self._device.type == "cuda":
            state["cuda"] = torch.cuda.get_rng_state(self._device)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        torch.set_rng_state(state["cpu"])
        if self._device.type == "cuda" and "cuda" in state:
            torch.cuda.set_rng_state(state["cuda"], self._device)
