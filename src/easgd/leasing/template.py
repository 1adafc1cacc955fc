"""An export without its weights, from which any center can be made into a whole export with no model at hand.

A center knows tensors by name, and nothing of tokenizers, configurations or the names that a loader expects. So one
worker exports the model twice, with two sets of random weights called probes. A saved tensor that equals the same
weight's probe both times is a *slot*, which a pull fills from the center. Whatever is the same both times is kept as it
is. Any other file depends on the weights in a way that cannot be followed, and is left out.

The template is a zip archive of the kept files, with the slots in `SLOTS`.
"""

import filecmp
import io
import zipfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec
import torch
from safetensors import safe_open
from safetensors.torch import save, save_file
from torch import Tensor

from easgd.protocol.messages import MAX_TEMPLATE_BYTES, FileName
from easgd.util.errors import ExchangeError
from easgd.util.memory import digest

SLOTS = ".easgd-template.json"
FORMAT_VERSION = 1


class Slots(msgspec.Struct):
    format_version: int
    files: dict[FileName, dict[str, tuple[str, str]]]
    """For each saved tensor of each file, the center's name for it and the type that it is saved in."""
    left_out: list[FileName]


def fill_with_probe_(flat: Tensor, seed: int) -> Tensor:
    """These values survive a cast to 16 bits, and being positive, the clamp on variances."""
    return flat.random_(1, 256, generator=torch.Generator().manual_seed(seed)).div_(256)


def make(exports: tuple[Path, Path], probes: tuple[Path, Path], beat: Callable[[], None] = lambda: None) -> bytes:
    """From two exports, and the files with the probes that they were made of. Empty if it cannot be done."""
    weights = defaultdict(list)
    for name, key in _keys(*probes, beat).items():
        weights[key].append(name)
    slots = Slots(FORMAT_VERSION, {}, [])
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(path for path in exports[0].rglob("*") if path.is_file()):
            name = path.relative_to(exports[0]).as_posix()
            if (twin := exports[1] / name).is_file() and filecmp.cmp(path, twin, shallow=False):
                archive.write(path, name)
            elif path.suffix == ".safetensors" and twin.is_file() and (parts := _take_apart(path, twin, weights, beat)):
                slots.files[name] = parts[0]
                archive.writestr(name, parts[1])
            else:
                slots.left_out.append(name)
        archive.writestr(SLOTS, msgspec.json.encode(slots))
    return buffer.getvalue() if slots.files and buffer.tell() <= MAX_TEMPLATE_BYTES else b""


def fill(template: bytes, center: Mapping[str, Tensor], folder: Path) -> list[str]:
    """Write the export of that center. Returns the names of the files that it lacks."""
    with zipfile.ZipFile(io.BytesIO(template)) as archive:
        slots = msgspec.json.decode(archive.read(SLOTS), type=Slots)
        if slots.format_version > FORMAT_VERSION:
            raise ExchangeError(f"the job's export template has format {slots.format_version}; upgrade easgd")
        archive.extractall(folder, [name for name in archive.namelist() if name != SLOTS])
    for name, places in slots.files.items():
        with safe_open(folder / name, "pt") as file:
            tensors = {key: file.get_tensor(key).clone() for key in list(file.keys())}
            metadata = file.metadata()
        # Copies, because safetensors refuses tensors that share memory.
        tensors |= {key: center[own].to(getattr(torch, dtype), copy=True) for key, (own, dtype) in places.items()}
        save_file(tensors, folder / name, metadata)
    return slots.left_out


_Key = tuple[tuple[int, ...], str, str]


def _keys(first: Path, second: Path, beat: Callable[[], None]) -> dict[str, _Key]:
    """Each tensor's shape, and a digest of its values in each file."""
    with safe_open(first, "pt") as one, safe_open(second, "pt") as other:
        keys = {}
        for name in list(one.keys()):
            a = one.get_tensor(name)
            b = other.get_tensor(name)
            keys[name] = tuple(a.shape), digest(a.double()), digest(b.double())
            beat()
        return keys


def _take_apart(
    path: Path, twin: Path, weights: Mapping[_Key, list[str]], beat: Callable[[], None]
) -> tuple[dict[str, tuple[str, str]], bytes] | None:
    """Its slots, and the file without them."""
    slots = {}
    constants = {}
    with safe_open(path, "pt") as file:
        for name, key in _keys(path, twin, beat).items():
            if len(matches := weights.get(key, [])) == 1:
                slots[name] = matches[0], str(file.get_tensor(name).dtype).removeprefix("torch.")
            elif key[1] == key[2]:
                constants[name] = file.get_tensor(name)
            else:
                return None
        return slots, save(constants, file.metadata())
