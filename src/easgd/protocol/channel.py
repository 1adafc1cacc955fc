"""Requests over a link that may fail, as a state machine with no socket and no clock.

Every request is safe to repeat. So when the link breaks or falls silent, those without a reply are sent again, until
the center has been out of reach for the whole timeout.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from easgd.protocol import messages as m
from easgd.protocol.links import LinkDownError
from easgd.util.errors import ExchangeError

RETRY_SECONDS = 0.2
SILENCE_SECONDS = 10.0
"""A connection on which no byte has come for this long, while a reply is due, is given up and dialled again."""
MAX_SILENCE_SECONDS = 80.0
ENDED_TIMEOUT = 15.0
"""A center whose job has ended exits, so an outage after that is not ridden out."""


class OutOfReachError(ExchangeError):
    pass


class Response(NamedTuple):
    reply: m.AnyReply
    payload: m.Buffer
    asked_at: float
    """When its request was first sent."""


@dataclass
class _Request:
    frames: m.Frames
    first_sent: float = math.inf
    last_sent: float = math.inf


class Channel:
    """One thread drives it. Others may read its attributes, and set `deadline` and `job_has_ended`."""

    def __init__(
        self,
        center: str,
        sender: str,
        timeout: float,
        on_outage: Callable[[LinkDownError | None], None] = lambda _: None,
    ) -> None:
        """`on_outage` is given the cause when the link goes down, and None when it is back."""
        self.center = center
        self.deadline = math.inf
        """After this, nothing is waited for."""
        self.job_has_ended = False
        """The center has said so."""
        self.bytes_sent = 0
        self.bytes_moved = 0
        """The payloads that are known to have crossed, in either direction."""
        self.moved_at = -math.inf
        """When bytes last came from the center."""
        self.asked_at = math.inf
        """When the oldest request without a reply was first sent."""
        self._sender = sender
        self._timeout = timeout
        self._on_outage = on_outage
        self._unanswered: deque[_Request] = deque()
        self._on_their_way = 0
        self._must_hang_up = False
        self._silence_seconds = SILENCE_SECONDS
        self._down_since: float | None = None
        self._ended_deadline = math.inf
        """It counts from the first failure after the job's end, since the center was there to tell of that."""
        self._retry_at = -math.inf

    @property
    def is_down(self) -> bool:
        return self._down_since is not None

    @property
    def is_busy(self) -> bool:
        return bool(self._unanswered)

    @property
    def expects_reply(self) -> bool:
        return self._on_their_way > 0

    @property
    def due(self) -> float:
        """When it has something to do, if nothing arrives before."""
        if self._on_their_way:
            return min(self.deadline, max(self.moved_at, self._unanswered[0].last_sent) + self._silence_seconds)
        return self._retry_at if self._unanswered else math.inf

    def send(self, request: m.Request, payload: m.Buffer = b"") -> None:
        self._unanswered.append(_Request(m.encode(request, payload)))

    def abandon(self) -> None:
        """Give up the requests without a reply."""
        self._must_hang_up |= self.expects_reply
        self._unanswered.clear()
        self._on_their_way = 0
        self.asked_at = math.inf

    def take_hang_up(self) -> bool:
        """Whether to close the connection before sending, so that no reply to an abandoned request can come."""
        must_hang_up = self._must_hang_up
        self._must_hang_up = False
        return must_hang_up

    def take_outgoing(self, now: float) -> m.Frames | None:
        """The next request to put on the link."""
        if self._on_their_way == len(self._unanswered) or now < self._retry_at:
            return None
        request = self._unanswered[self._on_their_way]
        request.first_sent = min(request.first_sent, now)
        request.last_sent = now
        self.asked_at = self._unanswered[0].first_sent
        self._on_their_way += 1
        self.bytes_sent += sum(map(len, request.frames))
        return request.frames

    def note_bytes(self, count: int, now: float) -> None:
        """A link is judged by its bytes, and never by how long a whole message takes."""
        self.bytes_moved += count
        self.moved_at = now

    def note_reply(self, frames: m.Frames) -> Response:
        try:
            reply, payload = m.decode_reply(frames)
        except m.ProtocolError as error:
            raise ExchangeError(f"cannot talk to {self.center}: {error}") from None
        request = self._unanswered.popleft()
        self._on_their_way -= 1
        self.asked_at = self._unanswered[0].first_sent if self._unanswered else math.inf
        self._silence_seconds = max(SILENCE_SECONDS, 0.9 * self._silence_seconds)
        if self.is_down:
            self._down_since = None
            self._ended_deadline = math.inf
            self._on_outage(None)
        if isinstance(reply, m.Refused):
            raise ExchangeError(f"{self.center} refused {self._sender}: {reply.reason}")
        return Response(reply, payload, request.first_sent)

    def note_no_reply(self, now: float) -> None:
        """The link has been read, and had none. Silence is judged only then, as this process may have been frozen."""
        if now < self.due:
            return
        cause = "no reply" if now >= self.deadline else f"no reply for {self._silence_seconds:.0f} s"
        # The link may be slower than its segments allow for, so the next try is more patient.
        self._silence_seconds = min(2 * self._silence_seconds, MAX_SILENCE_SECONDS)
        self.note_failure(LinkDownError(cause), now)

    def note_failure(self, error: LinkDownError, now: float) -> None:
        self._on_their_way = 0
        self._must_hang_up = True
        self._retry_at = now + RETRY_SECONDS
        # From the first failure, not the last reply: this process may itself have been frozen in between.
        began = now if self._down_since is None else self._down_since
        if self.job_has_ended:
            self._ended_deadline = min(self._ended_deadline, now + min(self._timeout, ENDED_TIMEOUT))
        if self.job_has_ended and now >= self._ended_deadline:
            raise OutOfReachError(
                f"{self.center} has ended its job and then stopped answering ({error}), before this worker had the "
                "final model. See the center's folder and its log."
            ) from error
        if now >= min(began + self._timeout, self.deadline):
            raise OutOfReachError(
                f"{self.center} has been out of reach for {now - began:.0f} s ({error}). "
                "Check that it is running, and that this machine can reach its port. A center exits when its job ends."
            ) from error
        if not self.is_down:
            self._down_since = began
            self._on_outage(error)
