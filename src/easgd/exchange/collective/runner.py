"""Where an exchange runs while training goes on: a thread, a CUDA stream, or both."""

import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from typing import Generic, TypeVar

import torch

T = TypeVar("T")
Mark = float | torch.cuda.Event


class BackgroundRunner(Generic[T]):
    """Runs one task at a time. NCCL only queues work, so it needs no thread, and its order stays the program's."""

    def __init__(self, device: torch.device, blocks_host: bool) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] | None = None
        if blocks_host:
            self._tasks = queue.SimpleQueue()
            thread = threading.Thread(target=_work, args=(self._tasks,), name="easgd-exchange", daemon=True)
            thread.start()
            weakref.finalize(self, _end, self._tasks, thread)

    def mark(self) -> Mark:
        """Now, for the work that the calling thread has queued. On CUDA the host's clock would run ahead of it."""
        if self._stream is None:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._stream.device))
        return event

    def start(self, task: Callable[[], T]) -> Callable[[], tuple[T, float]]:
        """Returns what waits for the task's result and its seconds. That waits for no device work queued later."""
        began, done = self.mark(), Future[tuple[T, Mark]]()

        def run() -> None:
            try:
                with torch.no_grad(), torch.cuda.stream(self._stream) if self._stream else nullcontext():
                    if isinstance(began, torch.cuda.Event):
                        began.wait()
                    done.set_result((task(), self.mark()))
            except Exception as error:  # raised again in the thread that waits
                done.set_exception(error)

        def wait() -> tuple[T, float]:
            result, ended = done.result()
            return result, seconds_between(began, ended)

        if self._tasks is None:
            run()
        else:
            self._tasks.put(run)
        return wait


def seconds_between(began: Mark, ended: Mark) -> float:
    """Waits until the device has reached `ended`."""
    if isinstance(began, float):
        assert isinstance(ended, float)
        return ended - began
    assert isinstance(ended, torch.cuda.Event)
    ended.synchronize()
    return float(began.elapsed_time(ended)) / 1e3


def _work(tasks: "queue.SimpleQueue[Callable[[], None] | None]") -> None:
    while task := tasks.get():
        task()
        del task  # or it would keep its exchange alive


def _end(tasks: "queue.SimpleQueue[Callable[[], None] | None]", thread: threading.Thread) -> None:
    """A Gloo wait that returns during interpreter shutdown aborts the process, so let it return now.

    The wait is short, because a rank that is exiting on an error should not hold up the others' restart.
    """
    tasks.put(None)
    if thread is not threading.current_thread():
        thread.join(5)
