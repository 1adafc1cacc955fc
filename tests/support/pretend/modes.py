"""How tensors claim a device. It belongs to their storage, so views, gradients and optimizer state have it too."""

from contextlib import contextmanager
from functools import cache

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from support.pretend.gpu import caller

COPIES = ("copy_", "_foreach_copy_")
# Their result is on the host, or its shape depends on the values.
WAITING = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_unique2")
# They take indices from the host.
INDEXING = ("index", "index_put_", "_index_put_impl_")


def tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def place_of(device):
    """Within the stand-in, either kind of GPU is called "cuda"."""
    return "cuda" if device.type == "mps" else device.type


@cache
def signature_of(operator):
    """Its name, the names of its arguments, and of those that it writes to."""
    arguments = operator._schema.arguments
    written = [argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write]
    return operator.overloadpacket.__name__, [argument.name for argument in arguments], written


class Placement(TorchFunctionMode):
    """Answers where a tensor is, and puts new ones where they are asked for."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        gpu, kwargs, name = self._gpu, dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__" and (attribute := getattr(function.__self__, "__name__", "")) in (
            "device",
            "is_cuda",
            "is_cpu",
        ):
            if gpu.holds(args[0]):
                return {"device": gpu.device, "is_cuda": gpu.device.type == "cuda", "is_cpu": False}[attribute]
        elif name == "pin_memory":
            return self._copy(args[0], "pinned")
        elif name == "one_hot" and gpu.holds(args[0]):  # it makes a tensor in C++, on what it sees as the CPU
            with self._placing("cuda"):
                return function(*args, **kwargs)
        elif name in ("to", "cpu", "cuda"):
            return self._move(name, *args, **kwargs)
        elif name in ("tolist", "numpy", "data_ptr"):
            if gpu.holds(args[0]) and name == "tolist":
                gpu.current_stream().synchronize()
            if not gpu.holds(args[0]):
                gpu.touch_on_host([args[0]], [])
        elif name != "_parse_to" and (kwargs.get("device") is not None or kwargs.get("pin_memory")):
            place = "pinned" if kwargs.pop("pin_memory", False) else place_of(torch.device(kwargs["device"]))
            if place == "cuda" and name in ("tensor", "as_tensor"):
                return self._copy(function(*args, **kwargs | {"device": "cpu"}), place)
            with self._placing(place):
                return function(*args, **kwargs | {"device": "cpu" if place in ("cuda", "pinned") else place})
        return function(*args, **kwargs)

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        own, target = "cuda" if self._gpu.holds(tensor) else "cpu", name
        dtype, non_blocking = None, False
        if name == "to":
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
            like = tensors_in(args)
            target = "cuda" if like and self._gpu.holds(like[0]) else place_of(device) if device else own
        memory_format = kwargs.get("memory_format") or torch.preserve_format
        if target == own:
            return tensor.to(dtype=dtype or tensor.dtype, copy=copy, memory_format=memory_format)
        place = "pinned" if target == "cpu" and non_blocking else target
        return self._copy(tensor, place, non_blocking, dtype=dtype, memory_format=memory_format)

    def _copy(self, tensor, place, non_blocking=False, **options):
        with self._placing(place):
            result = torch.empty_like(tensor, **options)
        return result.copy_(tensor, non_blocking=non_blocking)

    @contextmanager
    def _placing(self, place):
        self._gpu.thread.place = place
        try:
            yield
        finally:
            self._gpu.thread.place = None


class Checks(TorchDispatchMode):
    """Sees every operator, the backward pass's too, and tells the GPU what it reads and writes."""

    def __init__(self, gpu, nccl):
        super().__init__()
        self._gpu, self._nccl = gpu, nccl

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.is_view:
            return operator(*args, **kwargs or {})
        gpu, kwargs, (name, names, written) = self._gpu, kwargs or {}, signature_of(operator)
        given = dict(zip(names, args, strict=False)) | kwargs
        inputs, writes = tensors_in(list(given.values())), tensors_in([given.get(name) for name in written])
        is_on_device = any(map(gpu.holds, inputs))
        if is_on_device:
            gpu.launch(name, inputs)
        if operator.namespace == "c10d":
            self._collective(name, given["process_group"], inputs)
        elif name in COPIES:
            for target, source in zip(tensors_in(args[0]), tensors_in(args[1]), strict=True):
                self._copy(target, source, given.get("non_blocking", False))
        elif not (name.endswith("_like") or name.startswith("new_")):
            self._compute(name, inputs, writes, is_on_device)
        result = operator(*args, **kwargs)
        place = getattr(gpu.thread, "place", None) or ("cuda" if is_on_device else "cpu")
        if place in ("cuda", "pinned") and operator.namespace != "c10d":
            known = {tensor.untyped_storage()._cdata for tensor in inputs}
            for tensor in tensors_in(result):
                if tensor.untyped_storage()._cdata not in known:
                    gpu.allocate(tensor, pinned=place == "pinned")
        return result

    def _compute(self, name, inputs, writes, is_on_device):
        gpu = self._gpu
        if not is_on_device:
            return gpu.touch_on_host(inputs, writes)
        # A single number on the host may be an argument, though not a target.
        strangers = [t for t in inputs if t.dim() and name not in INDEXING] + writes
        if not all(map(gpu.holds, strangers)):
            gpu.fault(f"{name} mixes the device and the host, at {caller()}")
        gpu.enqueue(inputs, writes)
        if name in WAITING:
            gpu.current_stream().synchronize()
        return None

    def _copy(self, target, source, non_blocking):
        gpu = self._gpu
        if not (on_host := [tensor for tensor in (target, source) if not gpu.holds(tensor)]):
            gpu.enqueue([source], [target])
        elif len(on_host) == 2:
            gpu.touch_on_host([source], [target])
        else:
            gpu.enqueue([source], [target])
            # Only pinned memory can be copied in the background.
            if not non_blocking or gpu.memory_of(on_host[0]) is None:
                gpu.current_stream().synchronize()

    def _collective(self, name, group, tensors):
        """Gloo does the work at once. NCCL would queue it on the current stream."""
        gpu, group = self._gpu, self._nccl.describe(group)
        if not any(map(gpu.holds, tensors)):
            if "cpu" not in group.backends:
                gpu.fault(f"NCCL is given host memory, at {caller()}")
            return gpu.touch_on_host([], tensors)
        if group.backends.get("cuda") == "nccl":
            if not getattr(gpu.thread, "trains", False):
                gpu.fault(f"NCCL is called from a background thread, at {caller()}")
            self._nccl.check_order(group, name)
        return gpu.enqueue([], tensors)
