"""The tensors that never travel: frozen weights and most buffers. The center is one model only while all workers agree
on them, so they are compared when a worker joins, and watched for changes."""

import importlib
import logging
import math
import random
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from easgd.core import sharding
from easgd.core.codec import DEVICE_TILE
from easgd.core.fingerprint import Fingerprint
from easgd.core.layout import Layout, buffer_slots, flat_slices, other_tensors, plain_name, some_values
from easgd.util.memory import digest

logger = logging.getLogger("easgd")

_PROBE = random.Random(0).choices((-1.0, 1.0), k=1021)
# Masks hold the lowest number of their type, or an infinity. Cut off here, they are the same in every type.
LARGEST = 6e4


def fingerprint_of(tensor: Tensor) -> Fingerprint:
    tensor = sharding.whole(tensor)
    dense = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_sparse().coalesce().values()
    dense = torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense
    if not dense.is_floating_point():
        return Fingerprint(tuple(tensor.shape), (float(int(digest(dense)[:12], 16)),), 0.0)
    probe = torch.tensor(_PROBE, dtype=torch.float32, device=dense.device)
    total = torch.zeros(3, dtype=torch.float64, device="cpu")
    length = DEVICE_TILE // len(probe) * len(probe)
    for start in range(0, dense.numel(), length):
        parts = flat_slices(dense, start, min(dense.numel(), start + length))
        values = torch.cat(
            [
                *(part.flatten().float() for part in parts),
                probe.new_zeros(-sum(map(Tensor.numel, parts)) % len(probe)),
            ]
        )
        rows = values.nan_to_num_().clamp_(-LARGEST, LARGEST).view(-1, len(probe))
        # Weighting the rows as well tells a tensor from one with its rows in another order.
        by_row = (rows * probe).sum(dim=1)
        signs = probe.repeat(-(-len(rows) // len(probe)))[: len(rows)]
        total += torch.stack([rows.square().sum(), (by_row * signs).sum(), (rows * probe.flip(0)).sum()]).cpu()
    squares, *projections = total.tolist()
    return Fingerprint(tuple(tensor.shape), (math.sqrt(squares), *projections), torch.finfo(dense.dtype).eps)


def _dequantized_fingerprint(parameter: Any) -> Fingerprint:
    """Of a bitsandbytes 4-bit weight. Its codes depend on the type in which the model was loaded.

    Rounding to that type moves a share of the values, about its epsilon, by a whole level. So their norm moves by about
    the root of that epsilon.
    """
    functional = importlib.import_module("bitsandbytes.functional")
    found = fingerprint_of(functional.dequantize_4bit(parameter.data, parameter.quant_state))
    return found._replace(epsilon=1.5 * math.sqrt(found.epsilon))


def is_counter(tensor: Tensor) -> bool:
    """A single whole number or flag, such as a count of batches, may rightly be a worker's own."""
    return tensor.dim() == 0 and not (tensor.is_floating_point() or tensor.is_complex())


def compare_constants(
    ours: Mapping[str, Fingerprint], theirs: Mapping[str, Fingerprint], here: str, there: str
) -> tuple[str | None, str | None]:
    """A reason to refuse, and a warning."""
    differing = [name for name in ours if name in theirs and ours[name].conflicts_with(theirs[name])]
    firm = [name for name in differing if ours[name].is_firm and theirs[name].is_firm]
    if not differing:
        return None, None
    others = f" (and {len(firm or differing) - 1} more)" * (len(firm or differing) > 1)
    text = f"'{(firm or differing)[0]}'{others} differs between {here} and {there}, and never travels"
    if firm:
        return f"{text}. Every worker needs the same base model, from the same files or the same seed", None
    return None, f"{text}. The center is therefore not the same model on both"


def architecture_of(model: nn.Module | None) -> dict[str, str]:
    """The class of the model and of each of its innermost modules, which tells networks of the same shapes apart."""
    modules = getattr(model, "_orig_mod", model).named_modules() if model is not None else ()
    return {
        plain_name(f"{path}.").removesuffix(".") or "the model": _class_name(module)
        for path, module in modules
        if not path or next(module.children(), None) is None
    }


def _class_name(module: nn.Module) -> str:
    return type(module).__name__.removeprefix("FSDP" if sharding.is_fsdp_module(module) else "")


class Constants:
    """Built with the optimizer, so that it can tell what has changed by the first step, and so is not constant."""

    def __init__(self, layout: Layout) -> None:
        # Parameters that want gradients but are not this optimizer's may be another's, as in a GAN.
        others = {name: tensor for name, tensor in _parameters(layout).items() if tensor.requires_grad}
        buffers = {name: buffer for name, (buffer, _) in _buffers(layout).items()}
        self._at_first = {name: fingerprint_of(tensor) for name, tensor in (others | buffers).items()}
        self._watched: dict[str, Fingerprint] = {}
        self._known: set[str] | None = None

    def fingerprints(self, layout: Layout, has_trained: bool) -> dict[str, Fingerprint]:
        """For comparing with other workers. From now on, those that belong to the model's state are watched."""
        found = {}
        watched = []
        for name, parameter in _parameters(layout).items():
            if getattr(parameter, "quant_state", None) is not None:
                # Under a name of its own, since a job of an earlier release has a hash of the codes under `name`.
                found[f"{name}, dequantized"] = _dequantized_fingerprint(parameter)._replace(is_firm=not has_trained)
                continue
            now = fingerprint_of(parameter)
            first = self._at_first.get(name)
            if first is None or name in layout.frozen:
                found[name] = now._replace(is_firm=not has_trained)
                watched.append(name)
            elif first.matches(now) and not has_trained:
                found[name] = now._replace(is_firm=False)
        for name, (buffer, is_saved) in _buffers(layout).items():
            now = fingerprint_of(buffer)
            first = self._at_first.get(name)
            is_constant = first is not None and first.matches(now)
            if is_saved or is_constant:
                is_firm = is_constant and not (has_trained or is_counter(buffer))
                found[name] = now._replace(is_firm=is_firm, may_be_a_cache=not is_saved)
            if is_saved and not is_counter(buffer):
                watched.append(name)
        self._watched = _samples(layout, watched)
        self._known = set(_parameters(layout))
        return found

    def warn_of_changes(self, layout: Layout) -> None:
        now = _samples(layout, self._watched)
        changed = [name for name in now if not self._watched[name].matches(now[name])]
        if self._known is not None:
            changed += [name for name in _parameters(layout) if name not in self._known]
            self._known.update(changed)
        if changed:
            logger.warning(
                "These tensors have changed since the first step but do not travel, so the center has each worker's "
                "own: %s. To average floating-point ones like weights, name them in `buffers`.",
                ", ".join(f"'{name}'" for name in changed[:8]) + f" and {len(changed) - 8} more" * (len(changed) > 8),
            )
        self._watched = {name: then for name, then in self._watched.items() if name not in changed}


def _samples(layout: Layout, names: Iterable[str]) -> dict[str, Fingerprint]:
    """Frozen weights may be billions, and are looked at with every checkpoint. So only a few values of each count."""
    tensors = {name: some_values(tensor) for name, tensor in _parameters(layout).items() if tensor.numel()}
    tensors |= {name: buffer for name, (buffer, _) in _buffers(layout).items()}
    return {name: fingerprint_of(tensors[name]) for name in names if name in tensors}


def _parameters(layout: Layout) -> dict[str, Tensor]:
    """Those that do not travel."""
    others = other_tensors(layout.model, layout.tensors)
    found = {name: tensor for name, tensor in others if isinstance(tensor, nn.Parameter)} | layout.frozen
    # Beside a head that it trains, PEFT keeps the random one that it began with, and never uses that.
    return {name: tensor for name, tensor in found.items() if ".original_module." not in name}


def _buffers(layout: Layout) -> dict[str, tuple[Tensor, bool]]:
    """Those that do not travel, and for each, whether it is part of the model's `state_dict`."""
    return {
        name: (buffer, attribute not in module._non_persistent_buffers_set)
        for name, module, attribute in buffer_slots(layout.model)
        if name not in layout.named
        and attribute != "num_batches_tracked"
        and not (buffer := getattr(module, attribute)).is_meta
    }
