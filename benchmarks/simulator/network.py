"""Virtual links to a center. Like TCP, a connection delivers in order, and loses only by breaking."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, Protocol

from benchmarks.simulator.scheduler import Host, Scheduler
from easgd.protocol.links import LinkDownError
from easgd.protocol.messages import Frames
from easgd.server.center import RETRY_SECONDS

FRAMING_BYTES = 200
PACKET_OVERHEAD = 1.07
"""What ZeroMQ, CURVE and TCP add to each message, and to each byte."""
SEGMENT_SECONDS = 0.5
"""A long message is seen to move this often."""

Mishap = Literal["lost request", "lost reply", "silent loss", "late", "repeated", "reordered"]
"""
| Mishap       | What happens to the request                                                       |
|--------------|-----------------------------------------------------------------------------------|
| lost request | The connection breaks before it arrives                                           |
| lost reply   | It is carried out, and then the connection breaks                                 |
| silent loss  | It is carried out, and nothing comes back any more, so only a timeout tells       |
| late         | It is delayed, and so is all that follows it on its connection                    |
| repeated     | It arrives, and a copy arrives later                                              |
| reordered    | The connection breaks, and it still arrives later, after what has been sent since |
"""


class Server(Protocol):
    host: Host

    def answer(self, request: Frames) -> Frames: ...


@dataclass
class Pipe:
    """One direction of a link."""

    bytes_per_second: float = math.inf
    carried: int = 0
    free_at: float = 0.0

    def carry(self, frames: Frames, now: float, is_light: bool) -> float:
        """Returns when their last byte has left. TCP shares a link, so a light connection does not queue."""
        self.carried += (size := sum(map(len, frames)))
        seconds = (PACKET_OVERHEAD * size + FRAMING_BYTES) / self.bytes_per_second
        if is_light:
            return now + seconds
        self.free_at = max(now, self.free_at) + seconds
        return self.free_at


class Route:
    """From one worker's machine to the center's. Routes that share pipes compete for them."""

    def __init__(
        self, bytes_per_second: float = math.inf, round_trip: float = 0.0, pipes: tuple[Pipe, Pipe] | None = None
    ) -> None:
        self.up, self.down = pipes or (Pipe(bytes_per_second), Pipe(bytes_per_second))
        self.round_trip = round_trip
        self.is_partitioned = False
        """Then whatever is sent vanishes, and its connection stays silent for good."""
        self.mishap: Callable[[Frames], tuple[Mishap, float] | None] = lambda request: None
        """What befalls a request, with the seconds by which it or its copy is delayed."""


class VirtualLink:
    """The worker's end. `on_arrival` is called whenever something has come."""

    name = "the center"

    def __init__(self, clock: Scheduler, host: Host, route: Route, server: Server, is_light: bool) -> None:
        self.is_light = is_light
        self.on_bytes: Callable[[int], None] = lambda count: None
        self.on_arrival: Callable[[], None] = lambda: None
        self.clock = clock
        self.host = host
        self.route = route
        self.server = server
        self._socket: _Socket | None = None

    def send(self, request: Frames) -> None:
        self._socket = self._socket or _Socket(self)
        self._socket.send([bytes(frame) for frame in request])

    def receive(self, seconds: float) -> Frames | None:
        assert self._socket
        if seconds and not self._socket.inbox:
            self.clock.sleep(seconds)
        if not self._socket.inbox:
            return None
        if isinstance(arrival := self._socket.inbox.popleft(), LinkDownError):
            self.reset()
            raise arrival
        return arrival

    def reset(self) -> None:
        if self._socket:
            self._socket.is_open = False
        self._socket = None

    close = reset


class _Socket:
    """One connection, with both its ends."""

    def __init__(self, link: VirtualLink) -> None:
        self.inbox: deque[Frames | LinkDownError] = deque()
        self.is_open = True
        self._link = link
        self._clock = link.clock
        self._route = link.route
        self._center = link.server.host
        self._carries_requests = self._carries_replies = True
        self._last_request_at = self._last_reply_at = 0.0
        self._held: deque[tuple[Frames, Mishap | None]] = deque()
        """The requests that have arrived and have no reply yet."""

    def send(self, request: Frames) -> None:
        route = self._route
        self._carries_requests &= not route.is_partitioned
        if not self._carries_requests or self._link.host.is_dead:
            return
        mishap, delay = route.mishap(request) or (None, 0.0)
        at = max(self._last_request_at, self._cross(route.up, request))
        self._last_request_at = at + (delay if mishap == "late" else 0.0)
        if mishap in ("repeated", "reordered"):
            self._clock.call_at(at + delay, partial(self._link.server.answer, request), self._center)
        if mishap in ("lost request", "reordered"):
            self._carries_requests = False
            self._clock.call_at(at, partial(self._break, "it hung up"))
        else:
            self._clock.call_at(self._last_request_at, partial(self._arrive, request, mishap))

    def _cross(self, pipe: Pipe, frames: Frames) -> float:
        """Returns when they arrive. The worker sees bytes move meanwhile, whichever way they go."""
        now = self._clock.now()
        seconds = pipe.carry(frames, now, self._link.is_light) - now
        for segment in range(1, math.ceil(seconds / SEGMENT_SECONDS)):
            self._clock.call_at(now + segment * SEGMENT_SECONDS, self._note_segment, self._link.host)
        return now + seconds + self._route.round_trip / 2

    def _note_segment(self) -> None:
        is_running = not self._center.is_dead and self._center.paused_until <= self._clock.now()
        if self.is_open and self._carries_replies and is_running and not self._route.is_partitioned:
            self._link.on_bytes(0)
            self._link.on_arrival()

    def _arrive(self, request: Frames, mishap: Mishap | None) -> None:
        self._held.append((request, mishap))
        if len(self._held) == 1:
            self._answer()

    def _answer(self) -> None:
        """In order, up to the first request that the center holds back."""
        now = self._clock.now()
        if self._center.is_dead:
            self._held.clear()
            return self._break("nothing accepts connections there")
        if self._center.paused_until > now:
            return self._clock.call_at(self._center.paused_until, self._answer)
        while self._held:
            if not (reply := self._link.server.answer(self._held[0][0])):
                return self._clock.call_at(now + RETRY_SECONDS, self._answer)
            request, mishap = self._held.popleft()
            if mishap == "lost reply":
                self._carries_requests = False
                self._break("it hung up")
            self._carries_replies &= mishap != "silent loss" and not self._route.is_partitioned
            if self._carries_replies and self.is_open:
                moved = sum(map(len, [*request[1:], *reply[1:]]))
                self._deliver(reply, moved, self._cross(self._route.down, reply))
        return None

    def _break(self, cause: str) -> None:
        if self._carries_replies and not self._route.is_partitioned:
            self._deliver(LinkDownError(cause), 0, self._clock.now() + self._route.round_trip / 2)
        self._carries_replies = False

    def _deliver(self, arrival: Frames | LinkDownError, moved: int, at: float) -> None:
        def arrive() -> None:
            if self.is_open:
                self.inbox.append(arrival)
                if not isinstance(arrival, LinkDownError):
                    self._link.on_bytes(moved)
                self._link.on_arrival()

        self._last_reply_at = max(self._last_reply_at, at)
        self._clock.call_at(self._last_reply_at, arrive, self._link.host)
