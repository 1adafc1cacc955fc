"""A channel on a link: it carries the channel's requests out, and brings it the replies and the time."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from easgd.protocol import messages as m
from easgd.protocol.channel import Channel, Response
from easgd.protocol.links import Link, LinkDownError
from easgd.util.clock import SYSTEM_CLOCK, Clock


class Connection:
    """Used by one thread."""

    def __init__(self, link: Link, channel: Channel, clock: Clock = SYSTEM_CLOCK) -> None:
        self.link = link
        self.channel = channel
        self.clock = clock
        link.on_bytes = lambda count: channel.note_bytes(count, clock.now())

    @classmethod
    def over(cls, link: Link, sender: str, timeout: float, clock: Clock = SYSTEM_CLOCK) -> "Connection":
        """For a caller that waits for its replies itself."""
        return cls(link, Channel(link.name, sender, timeout), clock)

    def flush(self) -> None:
        if self.channel.take_hang_up():
            self.link.reset()
        try:
            while frames := self.channel.take_outgoing(self.clock.now()):
                self.link.send(frames)
        except LinkDownError as error:
            self.channel.note_failure(error, self.clock.now())

    def receive(self, seconds: float) -> Response | None:
        """The reply to the oldest request without one, or None if it takes longer."""
        try:
            if (frames := self.link.receive(seconds)) is not None:
                return self.channel.note_reply(frames)
        except LinkDownError as error:
            self.channel.note_failure(error, self.clock.now())
        else:
            self.channel.note_no_reply(self.clock.now())
        return None

    def poll(self, seconds: float = 0.1) -> Response | None:
        """Send what is due, and wait that long for a reply."""
        self.flush()
        if self.channel.expects_reply:
            return self.receive(seconds)
        self.clock.sleep(seconds)
        return None

    def call(self, request: m.Request) -> tuple[m.AnyReply, m.Buffer]:
        self.channel.send(request)
        while (response := self.poll()) is None:
            pass
        return response.reply, response.payload

    @contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """Earlier requests are abandoned, and those in the block are given up after that long."""
        self.channel.abandon()
        self.channel.deadline = self.clock.now() + seconds
        try:
            yield
        finally:
            self.channel.abandon()
            self.channel.deadline = math.inf

    def close(self) -> None:
        self.link.close()
