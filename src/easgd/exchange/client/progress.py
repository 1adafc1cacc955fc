"""Showing the progress of any transfer that a worker's user waits for."""

import math

from easgd.exchange.client.machine import Client
from easgd.protocol import messages as m
from easgd.util.clock import Clock
from easgd.util.ticker import Ticker

PAUSE_SECONDS = 1.0
"""Transfers with a shorter pause between them are shown as one, as the fragments of a join are."""

_DOING: dict[type[m.Request], str] = {
    m.Seed: "sending the center its first weights",
    m.Push: "sending its update",
    m.Upload: "sending the export",
    m.UploadTemplate: "sending the export's other files",
}


class TransferProgress:
    def __init__(self, client: Client, clock: Clock) -> None:
        self.model_size = 1
        self.is_awaited = False
        """Exchanges that run behind the steps are routine, and are not shown."""
        self._client = client
        self._clock = clock
        self._ticker = Ticker(clock)
        self._bytes_before = 0
        self._shown_at = -math.inf

    def show(self, now: float) -> None:
        """For the transfer lane's thread."""
        if (activity := self._activity()) is None:
            return
        moved = self._client.transfers.channel.bytes_moved
        if now - self._shown_at > PAUSE_SECONDS:
            self._ticker = Ticker(self._clock)
            self._bytes_before = moved
        self._shown_at = now
        doing, share = activity
        self._ticker.show(f"{self._client.session.worker} {doing}", share, moved - self._bytes_before)

    def _activity(self) -> tuple[str, float] | None:
        """What the worker does, and how much of that is done."""
        lane = self._client.transfers
        if (seeded := lane.seeded_by_another) is not None:
            return "waits while another worker seeds the center", seeded / self.model_size
        if (call := lane.oldest_call) is None or lane.channel.is_down:
            return None
        request = call.request
        source = getattr(request, "source", None) or getattr(request, "peek_at", None) or "center"
        if isinstance(request, m.Push | m.Fetch | m.Follow) and source == "center" and not self.is_awaited:
            return None
        share = getattr(request, "offset", 0) / self.model_size if call.reached is None else call.reached
        return f"is {_DOING.get(type(request), 'fetching the center')}", share
