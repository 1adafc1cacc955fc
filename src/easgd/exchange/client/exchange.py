"""The asynchronous exchange with a center server: the paper's Algorithms 1 and 2.

The worker takes its gap against the center that it last fetched, and moves by exactly what it sends. The push
runs behind the next steps, and the next fetch is timed to end just before it is needed.
"""

import logging
import math
import statistics
import time
import weakref
from collections import deque
from concurrent.futures import Future
from contextlib import suppress

import torch
from torch import Tensor

from easgd.core.health import Health
from easgd.exchange.base import Counters, ExchangeOptions, Round
from easgd.exchange.client.session import Fetched, SessionEndedError
from easgd.exchange.client.staging import Staging
from easgd.exchange.client.thread import ClientThread
from easgd.protocol import messages as m

logger = logging.getLogger("easgd")


class ServerExchange:
    def __init__(
        self, client: ClientThread, center: Tensor, options: ExchangeOptions, health: Health, counters: Counters
    ) -> None:
        self.center, self.gap = center, torch.zeros_like(center)
        self._client, self._session = client, client.session
        self._coupling, self._codec, self._health, self._counters = options.coupling, options.codec, health, counters
        self._outgoing = self._codec.empty(len(center), center.device) if self._codec else self.gap
        self._staging = Staging(self.center, self._outgoing)
        self._push_seconds: float | None = None
        self._fetch: Future[Fetched] | None = None
        self._fetched = Fetched(0, 0, 1, 0.0)
        self._restarted_in = self._sent_in = 0
        self._recent_steps: deque[float] = deque(maxlen=9)
        self._step_seconds, self._last_step_at = 0.0, self._clock()
        self._bytes_before, self._warned_of_cap = counters.bytes_sent, False
        self._finalizer = weakref.finalize(self, client.close)

    @property
    def is_urgent(self) -> bool:
        return self._session.unfit_since > self._restarted_in

    def join(self, identity: m.Identity) -> bool:
        """Returns whether `center` now holds the job's, from which the worker must start."""
        upload = self._staging.center_to_host()
        try:
            with self._counters.waiting():
                self._client.submit(lambda: self._session.join(identity, upload())).result()
                self._start_fetch().result()
        except BaseException:
            self.close()
            raise
        self._last_step_at = self._clock()
        turn = self.collect(last=True)
        return turn is not None and turn.restart

    def collect(self, *, last: bool = False) -> Round | None:
        session = self._session
        with self._counters.waiting():
            while True:
                fetch = self._fetch or self._start_fetch()
                if not last and not self._client.wait_while_responsive(fetch):
                    return None
                self._fetched = fetch.result()
                if self._fetched.session == session.number:
                    break
                self._fetch = None  # of a center that has since restarted, or moved on without this worker
        self._health.workers_to_reset()
        restart = self._restarted_in < session.unfit_since <= self._fetched.session
        if restart:
            self._restarted_in = self._fetched.session
        rates = self._coupling.asynchronous_rates(self._fetched.workers)
        if rates != (asked := self._coupling.rates(rates.workers)) and not self._warned_of_cap:
            self._warned_of_cap = True
            message = "alpha=%g with beta=%g can diverge on %d asynchronous worker(s); capped at alpha=%g, beta=%g"
            logger.warning(message, asked.alpha, asked.beta, rates.workers, rates.alpha, rates.beta)
        self._rates = rates
        pushing, self._push_seconds = self._push_seconds, None
        transfer_steps = (
            (pushing + self._fetched.seconds) / self._step_seconds if pushing and self._step_seconds else None
        )
        return Round(rates, restart, transfer_steps, holds_last_gap=self._sent_in == self._fetched.session)

    def round_gap(self) -> None:
        if self._codec:
            self._codec.round_(self.gap, self._outgoing)

    def send(self, distance: Tensor, *, last: bool = False) -> None:
        session, fetched, rate, codec = self._session, self._fetched, self._rates.center_rate, self._codec
        download, leases = self._staging.gap_to_host(distance), session.leases
        covered = leases.cover() if leases else []

        def push() -> None:
            gap, norm = download()
            self._counters.distance = norm
            self._health.record([] if math.isfinite(norm) else [session.worker])
            if not math.isfinite(norm):
                if leases:
                    leases.confirm(covered)
                return session.admit_divergence()
            if fetched.session == session.number:
                with suppress(SessionEndedError):
                    began = time.monotonic()
                    session.push(gap, codec, rate, norm, fetched.version)
                    self._push_seconds = time.monotonic() - began
                    if leases and covered:
                        leases.confirm(covered)
                        session.report_now = True
                    return None
            # The center restarted. Later exchanges make up for a lost one, but none follows the last.
            while last and not self.is_urgent:
                with suppress(SessionEndedError):
                    return session.push(gap, codec, rate, norm, fetched.version)
            return None

        self._fetch, self._sent_in = None, fetched.session
        self._client.submit(push)

    def note_step(self, steps_left: int) -> None:
        if self._client.failure:
            raise self._client.failure
        session, now = self._session, self._clock()
        seconds, self._last_step_at = now - self._last_step_at, now
        self._recent_steps.append(seconds)
        # The median, because now and then the time between two steps holds an evaluation or a wait for data.
        self._step_seconds = statistics.median_low(self._recent_steps)
        session.pulse += 1
        session.steps += 1
        session.steps_per_second = 1 / max(self._step_seconds, 1e-9)
        self._counters.bytes_sent = self._bytes_before + session.bytes_sent
        if self._fetch is None and steps_left * self._step_seconds <= 1.5 * self._fetched.seconds:
            self._start_fetch()

    def latest_center(self) -> Tensor:
        """A fetch of its own, which leaves the one that the next exchange uses alone."""
        if self._client.is_responsive():
            latest = torch.empty_like(self.center, device="cpu")
            fetch = self._client.submit(lambda: self._session.fetch("latest", latest))
            if self._client.wait_while_responsive(fetch) and not fetch.exception():
                return latest.to(self.center.device)
        return self.center

    def leave(self) -> Round | None:
        self._codec = None  # the center that outlasts the run is exact
        turn = self.collect(last=True)
        self.close()
        self._counters.bytes_sent = self._bytes_before + self._session.bytes_sent
        return turn if turn and turn.restart else None

    def close(self) -> None:
        self._finalizer()

    def _clock(self) -> float:
        """It stops while the worker waits for the link, which is no part of a step's time."""
        return time.perf_counter() - self._counters.wait_seconds

    def _start_fetch(self) -> Future[Fetched]:
        session, staged = self._session, self._staging.center_from_host()

        def fetch() -> Fetched:
            with staged() as host:
                return session.fetch("center", host, self._codec)

        self._fetch = self._client.submit(fetch)
        return self._fetch
