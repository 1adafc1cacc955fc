"""Requests over a link that may fail. Every request is safe to repeat, so those without a reply are sent again."""

import math
import time
from collections import deque
from collections.abc import Callable

from easgd.protocol import messages as m
from easgd.protocol.links import Link, LinkDownError
from easgd.util.errors import ExchangeError

RETRY_SECONDS = 0.2


class OutOfReachError(ExchangeError):
    pass


class Connection:
    """Used by one thread. Others may read its attributes, and bring its `deadline` forward."""

    def __init__(
        self,
        link: Link,
        sender: str,
        timeout: float,
        on_outage: Callable[[LinkDownError | None], None] = lambda _: None,
    ) -> None:
        """`on_outage` is given the cause when the link goes down, and None when it is back."""
        self.link, self._sender, self._timeout, self._on_outage = link, sender, timeout, on_outage
        self.deadline = math.inf
        """After this, nothing is waited for."""
        self.bytes_sent = 0
        self._unanswered: deque[m.Frames] = deque()
        self._on_their_way = 0
        self._down_since: float | None = None

    @property
    def is_down(self) -> bool:
        return self._down_since is not None

    def send(self, request: m.Request, payload: m.Buffer = b"") -> None:
        self._unanswered.append(m.encode(request, payload))
        if not self.is_down:
            try:
                self._send_the_rest()
            except LinkDownError as error:
                self._note_failure(error)

    def receive(self, seconds: float) -> tuple[m.AnyReply, m.Buffer] | None:
        """The reply to the oldest request without one, or None if it takes longer."""
        try:
            self._send_the_rest()
            if (frames := self.link.receive(seconds)) is None:
                if time.monotonic() > self.deadline:
                    raise LinkDownError("no reply")
                return None
            reply, payload = m.decode_reply(frames)
        except LinkDownError as error:
            self._note_failure(error)
            return None
        except m.ProtocolError as error:
            raise ExchangeError(f"cannot talk to {self.link.name}: {error}") from None
        self._unanswered.popleft()
        self._on_their_way -= 1
        if self.is_down:
            self._down_since = None
            self._on_outage(None)
        if isinstance(reply, m.Refused):
            raise ExchangeError(f"{self.link.name} refused {self._sender}: {reply.reason}")
        return reply, payload

    def call(self, request: m.Request) -> tuple[m.AnyReply, m.Buffer]:
        self.send(request)
        while (answer := self.receive(0.1)) is None:
            pass
        return answer

    def abandon(self) -> None:
        """Give up the requests without a reply."""
        if self._unanswered:
            self.link.reset()
        self._unanswered.clear()
        self._on_their_way = 0

    def close(self) -> None:
        self.link.close()

    def _send_the_rest(self) -> None:
        while self._on_their_way < len(self._unanswered):
            self.link.send(request := self._unanswered[self._on_their_way])
            self._on_their_way += 1
            self.bytes_sent += sum(map(len, request))

    def _note_failure(self, error: LinkDownError) -> None:
        self._on_their_way, now = 0, time.monotonic()
        # From the first failure, not the last reply: this process may itself have been frozen in between.
        began = now if self._down_since is None else self._down_since
        if now > min(began + self._timeout, self.deadline):
            raise OutOfReachError(
                f"{self.link.name} has been out of reach for {now - began:.0f} s ({error}). "
                "Check that it is running, and that this machine can reach its port."
            ) from error
        was_down, self._down_since = self.is_down, began
        if not was_down:
            self._on_outage(error)
        time.sleep(RETRY_SECONDS)
