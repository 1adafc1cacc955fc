"""Tensors as bytes, without NumPy."""

import ctypes
import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor


def bytes_of(tensor: Tensor) -> memoryview:
    """A writable view of a contiguous CPU tensor's memory, which keeps the tensor alive."""
    array = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    vars(array)["owner"] = tensor
    return memoryview(array).cast("B")


def tensor_of(data: bytes | memoryview, dtype: torch.dtype = torch.uint8) -> Tensor:
    """Shares the memory of `data` if that is writable."""
    return torch.frombuffer(bytearray(data) if memoryview(data).readonly else data, dtype=dtype)


def digest(tensor: Tensor) -> str:
    """Tells whether two ranks hold the same values, which on a slow link is cheaper than sending them."""
    return digest_all([tensor])


def digest_all(tensors: Iterable[Tensor], text: str = "") -> str:
    total = hashlib.sha256(text.encode(errors="replace"))
    for tensor in tensors:
        total.update(bytes_of(tensor.detach().cpu().contiguous()) if tensor.numel() else b"")
    return total.hexdigest()[:16]
