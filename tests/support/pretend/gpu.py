"""What the pretend GPU knows: which work is ordered after which, and who has touched which bytes.

Order is kept in vector clocks. A clock maps each stream to the last of its operations that is known to come before.
"""

import sys
import threading
import time
import traceback
import weakref
from collections import Counter, deque
from dataclasses import dataclass, field

import torch

# Not GPU 0, where every new thread starts, so that a thread that never chose its device shows.
DEVICE = torch.device("cuda", 1)
MPS = torch.device("mps", 0)
# The device finishes a step's work only this many steps later, unless somebody waits for it.
LAG_STEPS = 2


def merge(clock, other):
    for stream, tick in other.items():
        clock[stream] = max(tick, clock.get(stream, 0))


def covers(clock, other):
    return all(clock.get(stream, 0) >= tick for stream, tick in other.items())


def caller():
    """The innermost line of the product on the stack."""
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        if "/src/easgd/" in (path := frame.f_code.co_filename):
            return f"{path.rpartition('/src/easgd/')[2]}:{line}"
    return "the caller's code"


class Stream:
    device = DEVICE

    def __init__(self, gpu):
        self._gpu, self.clock = gpu, {}
        gpu.streams.append(self)

    def record_event(self, event=None):
        event = event or Event(self._gpu)
        event.record(self)
        return event

    def wait_event(self, event):
        with self._gpu.lock:
            merge(self.clock, event.clock)

    def wait_stream(self, stream):
        with self._gpu.lock:
            merge(self.clock, stream.clock)

    def synchronize(self):
        self.record_event().synchronize()


class Event:
    def __init__(self, gpu, enable_timing=False):
        self._gpu, self._is_timed, self.clock = gpu, enable_timing, {}

    def record(self, stream=None):
        self._gpu.use()
        with self._gpu.lock:
            self.clock, self._time = dict((stream or self._gpu.current_stream()).clock), time.perf_counter()

    def query(self):
        gpu = self._gpu
        gpu.use()
        with gpu.lock:
            if is_done := covers(gpu.finished, self.clock):
                merge(gpu.host, self.clock)
        gpu.thread.polled = None if is_done else self
        return is_done

    def synchronize(self):
        self._gpu.wait(self.clock)

    def elapsed_time(self, later):
        if not (self._is_timed and later._is_timed and covers(self._gpu.finished, later.clock)):
            raise RuntimeError("both events must be timed, and have completed")
        return 1e3 * (later._time - self._time)


@dataclass
class Memory:
    """One storage, on the device or pinned."""

    owner: Stream | None
    """The stream that allocated it on the device, and may use it again as soon as it is freed."""
    size: int
    accesses: dict = field(default_factory=dict)
    """(first byte, end, stream, is a write) to (tick, place in the code)."""
    recorded: set = field(default_factory=set)


class Gpu:
    def __init__(self, device):
        self.device = device
        self.faults = Counter()
        self.launches = Counter()
        """The operators that have run on the device, by name."""
        self.bytes = self.peak_bytes = 0
        self.is_stuck = False
        """Nothing finishes, as when NCCL waits for a rank that has died."""
        self.lock, self.thread, self.streams = threading.RLock(), threading.local(), []
        self.main = Stream(self)
        self.finished, self.host = {}, {}
        """What the device has done, and what the host knows it to have done."""
        self._memories = {}
        self._step_ends = deque()
        self._last_step_end = None

    def fault(self, text):
        self.faults[text] += 1

    def current_stream(self, device=None):
        return getattr(self.thread, "stream", self.main)

    def use(self):
        if getattr(self.thread, "device", 0) != DEVICE.index:
            self.fault(f"a thread on GPU 0 opens a context there, at {caller()}")

    def launch(self, name, tensors):
        if name.startswith("_foreach") and name != "_foreach_copy_" and len({tensor.dtype for tensor in tensors}) > 1:
            self.launches[name] += len(tensors) // 2  # torch then goes through its lists one tensor at a time
        elif "empty" not in name:
            self.launches[name] += 1
        if self.device.type == "mps":
            if not getattr(self.thread, "trains", False):
                self.fault(f"a second thread uses MPS, at {caller()}")
            if any(self.holds(tensor) and tensor.dtype == torch.float64 for tensor in tensors):
                self.fault(f"MPS has no float64, at {caller()}")

    def wait(self, clock):
        """The host blocks until the device has got that far."""
        with self.lock:
            since = self._last_step_end if getattr(self.thread, "is_in_step", False) else None
            if self.device.type == "cuda" and since is not None and clock.get(self.main, 0) > since:
                self.fault(f"step() waits for the work of its own step, at {caller()}")
            if not self.is_stuck:
                merge(self.finished, clock)
                merge(self.host, clock)

    def begin_step(self):
        self.thread.is_in_step = True

    def end_step(self):
        with self.lock:
            self.thread.is_in_step, self._last_step_end = False, self.main.clock.get(self.main, 0)
            self._step_ends.append({stream: stream.clock.get(stream, 0) for stream in self.streams})
            if len(self._step_ends) > LAG_STEPS and not self.is_stuck:
                merge(self.finished, self._step_ends.popleft())

    def excuse_next_step(self):
        """A first step sets up, and may wait."""
        self._last_step_end = None

    def memory_of(self, tensor):
        return self._memories.get(tensor.untyped_storage()._cdata) if tensor.layout == torch.strided else None

    def holds(self, tensor):
        return (memory := self.memory_of(tensor)) is not None and memory.owner is not None

    def allocate(self, tensor, pinned=False):
        storage = tensor.untyped_storage()
        with self.lock:
            if storage._cdata in self._memories:
                return
            owner = None if pinned else self.current_stream()
            self._memories[storage._cdata] = Memory(owner, 0 if pinned else storage.nbytes())
            self.bytes += 0 if pinned else storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, self.bytes)
        weakref.finalize(storage, self._free, storage._cdata).atexit = False
        if not pinned:  # queued work of the same stream may still be using this memory under its former name
            self.enqueue(reads=[], writes=[tensor])

    def enqueue(self, reads, writes):
        """An operation on the current stream."""
        stream = self.current_stream()
        with self.lock:
            merge(stream.clock, self.host)
            stream.clock[stream] = stream.clock.get(stream, 0) + 1
            self._access(reads, writes, stream.clock, stream)

    def touch_on_host(self, reads, writes):
        with self.lock:
            self._access(reads, writes, self.host, None)

    def _access(self, reads, writes, clock, stream):
        place = None
        for tensor, is_write in [*((tensor, False) for tensor in reads), *((tensor, True) for tensor in writes)]:
            if (memory := self.memory_of(tensor)) is None or not tensor.numel():
                continue
            place = place or caller()
            first = tensor.storage_offset() * tensor.itemsize
            end = (
                first
                + (1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))) * tensor.itemsize
            )
            for key, (tick, other_place) in list(memory.accesses.items()):
                other_first, other_end, other, other_is_write = key
                if self.host.get(other, 0) >= tick:
                    del memory.accesses[key]
                elif (
                    clock.get(other, 0) < tick
                    and (is_write or other_is_write)
                    and first < other_end
                    and other_first < end
                ):
                    self.fault(f"a race between {other_place} and {place}{'' if stream else ' on the host'}")
            if stream:
                memory.accesses[first, end, stream, is_write] = clock[stream], place

    def _free(self, key):
        with self.lock:
            memory = self._memories.pop(key)
            self.bytes -= memory.size
            # Torch itself keeps pinned memory until the copies that use it have ended.
            for (_, _, stream, _), (tick, place) in memory.accesses.items() if memory.owner else ():
                known = max(memory.owner.clock.get(stream, 0), self.host.get(stream, 0))
                if known < tick and stream not in memory.recorded:
                    self.fault(f"memory is freed while another stream uses it, at {place}")
