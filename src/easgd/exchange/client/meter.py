"""What a worker's link is doing: its speed for the status, and the progress of any transfer that its user waits for."""

import time
from collections import deque

from easgd.exchange.client.transfers import Call
from easgd.protocol import messages as m
from easgd.protocol.links import Link
from easgd.util.ticker import Ticker

REMEMBERED_TRANSFERS = 32
PAUSE_SECONDS = 1.0
"""Transfers with a shorter pause between them are shown as one, as the fragments of a join are."""


class LinkMeter:
    """For the transfers' thread."""

    def __init__(self, link: Link, worker: str) -> None:
        self._link, self._worker = link, worker
        self._speeds: deque[float] = deque([0.0], maxlen=REMEMBERED_TRANSFERS)
        self._ticker, self._bytes_before, self._shown_at = Ticker(), 0, -PAUSE_SECONDS

    @property
    def bytes_per_second(self) -> int:
        """Of the fastest recent transfer. The others queued behind something, or were held back by the center."""
        return int(max(self._speeds))

    def note_transfer(self, moved: int, seconds: float) -> None:
        if moved and seconds > 0:
            self._speeds.append(moved / seconds)

    def watch(self, call: Call, model_size: int, is_awaited: bool) -> None:
        """`call` is the oldest without a reply. Exchanges that run behind the steps are routine, and not shown."""
        request = call.request
        source = getattr(request, "source", None) or getattr(request, "peek_at", None) or "center"
        if isinstance(request, m.Push | m.Fetch | m.Follow) and source == "center" and not is_awaited:
            return
        if (now := time.monotonic()) - self._shown_at > PAUSE_SECONDS:
            self._ticker, self._bytes_before = Ticker(), self._link.bytes_moved
        self._shown_at = now
        share = getattr(request, "offset", 0) / model_size if call.reached is None else call.reached
        doing = _DOING.get(type(request), "fetching the center")
        self._ticker.show(f"{self._worker} is {doing}", share, self._link.bytes_moved - self._bytes_before)


_DOING: dict[type[m.Request], str] = {
    m.Seed: "sending the center its first weights",
    m.Push: "sending its update",
    m.Upload: "sending the export",
    m.UploadTemplate: "sending the export's other files",
}
