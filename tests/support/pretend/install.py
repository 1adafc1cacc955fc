"""Putting the pretend GPU in the place of `torch.cuda`, for this thread and those that it starts."""

import gc
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import easgd
from support.pretend.gpu import DEVICE, Event, Gpu, Stream
from support.pretend.modes import Checks, Placement
from support.pretend.nccl import Nccl

BACKENDS = {None: "cpu:gloo,cuda:gloo", "only": "cuda:nccl", "with gloo": "cpu:gloo,cuda:nccl"}


@contextmanager
def pretend_gpu(nccl=None, total_memory=2**34, device=DEVICE):
    """With `nccl`, a key of `BACKENDS`, process groups claim to have NCCL, and Gloo does its work.

    With `device=MPS` it is Apple's GPU, which has no streams, and every copy to the host waits.
    """
    gpu, sleep, run = Gpu(device), time.sleep, threading.Thread.run
    nccl = Nccl(BACKENDS[nccl])

    @contextmanager
    def on_stream(stream):
        gpu.use()
        former, gpu.thread.stream = gpu.current_stream(), stream
        try:
            yield
        finally:
            gpu.thread.stream = former

    def sleep_or_wait(seconds):
        """To sleep after asking whether an event has completed is to wait for it."""
        if event := vars(gpu.thread).pop("polled", None):
            event.synchronize()
        sleep(seconds)

    def record_stream(tensor, stream):
        gpu.memory_of(tensor).recorded.add(stream)

    def run_with_modes(thread):
        with Placement(gpu), Checks(gpu, nccl):
            run(thread)

    def on_step(action):
        return lambda optimizer, *_: action() if isinstance(optimizer, easgd.ElasticOptimizer) else None

    cuda = {
        "Stream": lambda device=None: Stream(gpu),
        "Event": partial(Event, gpu),
        "stream": on_stream,
        "current_stream": gpu.current_stream,
        "synchronize": lambda device=None: [stream.synchronize() for stream in gpu.streams],
        "current_device": lambda: getattr(gpu.thread, "device", 0),
        "set_device": lambda device: setattr(gpu.thread, "device", getattr(device, "index", device)),
        "get_device_properties": lambda device: SimpleNamespace(total_memory=total_memory, uuid="pretend"),
    }
    gpu.thread.device, gpu.thread.trains = DEVICE.index, True
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(mock.patch.multiple(torch.cuda, **cuda))
        stack.enter_context(nccl.installed())
        stack.enter_context(mock.patch.object(torch.Tensor, "record_stream", record_stream))
        stack.enter_context(mock.patch.object(time, "sleep", sleep_or_wait))
        stack.enter_context(mock.patch.object(threading.Thread, "run", run_with_modes))
        stack.enter_context(register_optimizer_step_pre_hook(on_step(gpu.begin_step)))
        stack.enter_context(register_optimizer_step_post_hook(on_step(gpu.end_step)))
        stack.enter_context(Placement(gpu))
        stack.enter_context(Checks(gpu, nccl))
        yield gpu
        gc.collect(1)
