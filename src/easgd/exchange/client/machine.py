"""A worker's client as a state machine: replies and the time go in, requests and the next deadline come out.

It has two lanes, each with a connection of its own. One carries the transfers, and the other the heartbeats. A driver
gives each lane its turns: `driver.py` on a thread, and the simulator on a virtual clock.
"""

import logging
import threading
from collections.abc import Callable

from easgd.exchange.client.heartbeat_lane import HeartbeatLane
from easgd.exchange.client.leases import LeaseQueue
from easgd.exchange.client.session import News, Session, Vitals
from easgd.exchange.client.transfer_lane import TransferLane
from easgd.protocol.channel import Channel
from easgd.protocol.links import LinkDownError

logger = logging.getLogger("easgd")

Lane = TransferLane | HeartbeatLane


class Client:
    def __init__(self, center: str, worker: str, timeout: float, wall: Callable[[], float]) -> None:
        """`center` is its name in messages. `wall` gives the date, by which a returning worker tells its absence."""
        self.center = center
        self.session = Session(worker)
        self.vitals = Vitals()
        self.news = News(wall)
        self.leases = LeaseQueue()
        channels = [Channel(center, worker, timeout, self._note_outage) for _ in range(2)]
        self.transfers = TransferLane(channels[0], self.session, self.news, self.leases, timeout)
        self.heartbeats = HeartbeatLane(channels[1], self.session, self.news, self.leases, self.vitals, self.transfers)
        self.transfers.on_news = self.heartbeats.report_soon
        self._timeout = timeout
        self._links_down = 0
        self._lock = threading.Lock()

    @property
    def failure(self) -> Exception | None:
        return self.transfers.failure

    @property
    def bytes_sent(self) -> int:
        return self.transfers.channel.bytes_sent + self.heartbeats.channel.bytes_sent

    def is_responsive(self, now: float) -> bool:
        """A link is slow, and not unresponsive, as long as bytes keep coming."""
        heartbeats = self.heartbeats
        is_late = now - heartbeats.channel.asked_at > heartbeats.patience
        is_silent = (is_late or heartbeats.channel.is_down) and not heartbeats.bytes_are_moving(now)
        return not (self.failure or self.transfers.channel.is_down or is_silent)

    def give_up_at(self, deadline: float) -> None:
        self.transfers.channel.deadline = min(self.transfers.channel.deadline, deadline)
        self.transfers.wake()

    def close(self, deadline: float) -> None:
        """Complete the transfers until then, and say goodbye."""
        self.give_up_at(deadline)
        self.heartbeats.close(deadline)
        self.transfers.close()

    def _note_outage(self, cause: LinkDownError | None) -> None:
        with self._lock:
            self._links_down += 1 if cause else -1
            if cause and self.transfers.channel.job_has_ended:
                return
            if cause and self._links_down == 1:
                logger.warning("Cannot reach %s (%s); trying again for up to %g s", self.center, cause, self._timeout)
            elif not self._links_down:
                logger.info("%s has reached %s", self.session.worker, self.center)
