"""Where all-reduces run while training goes on: on a thread, or on a CUDA stream. Both take their tasks in order."""

import queue
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Protocol

import torch
from torch import Tensor

from easgd.core.staging import Staging, wait_for
from easgd.util.clock import Timer


class Running(Protocol):
    def done(self) -> bool: ...

    def result(self) -> float:
        """Waits for the task, and gives the seconds that it ran."""


class BackgroundRunner(Protocol):
    def start(self, task: Callable[[], None], uses: Iterable[Tensor]) -> Running:
        """The task follows all that the training thread has queued so far. `uses` are the tensors that it touches."""


class ThreadRunner:
    """For collectives in host memory, which block. After one task has failed, the later ones fail with it."""

    def __init__(self, staging: Staging) -> None:
        self._staging = staging
        self._tasks: _Tasks = queue.SimpleQueue()
        thread = threading.Thread(target=_work, args=(self._tasks,), name="easgd-exchange", daemon=True)
        thread.start()
        weakref.finalize(self, _end, self._tasks, thread)

    def start(self, task: Callable[[], None], uses: Iterable[Tensor]) -> Running:
        future = Future[float]()
        self._tasks.put((self._staging.barrier(), task, future))
        return future


class StreamRunner:
    """For NCCL, which only queues work. It needs no thread, so every rank issues its collectives in program order."""

    def __init__(self, staging: Staging, timeout: float) -> None:
        self._staging = staging
        self._timeout = timeout
        self._stream = torch.cuda.Stream(staging.device)

    def start(self, task: Callable[[], None], uses: Iterable[Tensor]) -> Running:
        for tensor in uses:
            if tensor.is_cuda:
                tensor.record_stream(self._stream)  # or dropping the optimizer would free it in mid-exchange
        if (queued := self._staging.record_event()) is not None:
            self._stream.wait_event(queued)
        began = self._stream.record_event(torch.cuda.Event(enable_timing=True))
        with torch.cuda.stream(self._stream):
            task()
        return _Queued(began, self._stream.record_event(torch.cuda.Event(enable_timing=True)), self._timeout)


class _Queued:
    def __init__(self, began: torch.cuda.Event, ended: torch.cuda.Event, timeout: float) -> None:
        self._began = began
        self._ended = ended
        self._timeout = timeout

    def done(self) -> bool:
        return bool(self._ended.query())

    def result(self) -> float:
        wait_for(self._ended, self._timeout)
        return float(self._began.elapsed_time(self._ended)) / 1e3


_Tasks = queue.SimpleQueue[tuple[Callable[[], None], Callable[[], None], Future[float]] | None]


def _work(tasks: _Tasks) -> None:
    failure: Exception | None = None
    while entry := tasks.get():
        barrier, task, future = entry
        try:
            if failure:
                raise failure
            barrier()
            timer = Timer()
            task()
            future.set_result(timer.seconds)
        except Exception as error:  # raised again in the thread that waits
            future.set_exception(failure := error)
        del entry, barrier, task, future  # or they would keep their exchange alive


def _end(tasks: _Tasks, thread: threading.Thread) -> None:
    """A Gloo wait that returns during interpreter shutdown aborts the process, so let it return now.

    The wait is short, because a rank that is exiting on an error should not hold up the others' restart.
    """
    tasks.put(None)
    if thread is not threading.current_thread():
        thread.join(5)
