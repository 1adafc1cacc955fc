"""An optimizer's `state_dict` when its parameters have changed order, and under `torch.distributed.checkpoint`."""

import io
import traceback
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from easgd.core import sharding

KEY = "elastic"


def is_called_by_checkpoint_helpers() -> bool:
    """`get_state_dict` and its kin keep only `state` and `param_groups`, and take a dummy step to fill an empty state.

    They give an optimizer no sign of who is calling, so the stack has to tell.
    """
    modules = (frame.f_globals.get("__name__") for frame, _ in islice(traceback.walk_stack(None), 12))
    return "torch.distributed.checkpoint.state_dict" in modules


def with_elastic(state: dict[str, Any], elastic: dict[str, Any]) -> dict[str, Any]:
    if not is_called_by_checkpoint_helpers():
        return state | {KEY: elastic}
    first, *others = state["param_groups"]
    return state | {"param_groups": [first | {KEY: elastic if "packed" in elastic else pack(elastic)}, *others]}


def pack(entries: dict[str, Any]) -> bytes:
    """A load in place needs the same keys and shapes from a fresh optimizer as from a trained one. Bytes have none."""
    torch.save(entries, stream := io.BytesIO())
    return stream.getvalue()


def unpack(packed: bytes) -> dict[str, Any]:
    entries: dict[str, Any] = torch.load(io.BytesIO(packed), weights_only=True)
    return entries


def without_elastic(state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The wrapped optimizer's state, and the elastic one if there is any."""
    groups = [dict(group) for group in state["param_groups"]]
    elastic = state.get(KEY)
    if groups and (packed := groups[0].pop(KEY, None)):
        elastic = unpack(packed) if isinstance(packed, bytes) else packed
    return {key: value for key, value in state.items() if key != KEY} | {"param_groups": groups}, elastic


def in_order_of(state: dict[str, Any], saved_names: list[str], names: list[str]) -> dict[str, Any]:
    """Torch gives each parameter the state saved at its position. This gives it the one saved under its name."""
    ids = [number for group in state["param_groups"] for number in group["params"]]
    is_permuted = saved_names != names and len(ids) == len(names) and sorted(saved_names) == sorted(names)
    if not is_permuted or not all(isinstance(number, int) for number in ids):
        return state
    by_name = dict(zip(saved_names, ids, strict=True))
    wanted = (by_name[name] for name in names)
    groups = [group | {"params": list(islice(wanted, len(group["params"])))} for group in state["param_groups"]]
    return state | {"param_groups": [{k: v for k, v in group.items() if k != "param_names"} for group in groups]}


def sharded_like(state: dict[str, Any], parameters: list[Tensor]) -> dict[str, Any]:
    """Under FSDP2, a state of whole tensors is cut as its parameters are. Torch would leave it whole, and then fail."""
    ids = [number for group in state["param_groups"] for number in group["params"]]
    by_id = dict(zip(ids, parameters, strict=False))

    def cut(number: Any, value: Any) -> Any:
        return sharding.sharded_like(value, by_id[number]) if isinstance(value, Tensor) and number in by_id else value

    entries = state["state"].items()
    return state | {"state": {number: {k: cut(number, v) for k, v in entry.items()} for number, entry in entries}}
