"""The worker's side of the protocol: joining, retrying, and moving chunks. All of it runs on the link's thread."""

import logging
import re
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import TypeVar

import msgspec
import torch
from torch import Tensor

from easgd.core.codec import Codec
from easgd.exchange.client.leases import LeaseQueue
from easgd.protocol import messages as m
from easgd.protocol.links import Link, LinkDownError
from easgd.protocol.reference import Reference
from easgd.util.errors import ExchangeError, UsageError
from easgd.util.memory import bytes_of

logger = logging.getLogger("easgd")
R = TypeVar("R", bound=m.Reply)

REPORT_SECONDS = 1.0
RETRY_SECONDS = 0.2


class SessionEndedError(Exception):
    """The center no longer knows this session, and whatever was under way is void."""


@dataclass(frozen=True)
class Fetched:
    session: int
    version: int
    workers: int
    seconds: float


class Session:
    """The training thread reads the public attributes, and sets `pulse`, the step counts and `report_now`."""

    def __init__(self, link: Link, worker: str, timeout: float) -> None:
        self.link, self.worker, self.timeout = link, worker, timeout
        self.leases: LeaseQueue | None = None
        self.plan: m.Plan | None = None
        self.number = 0
        self.unfit_since = 0
        """The newest session that began with the order to start from the center."""
        self.is_down = self.report_now = False
        self.quiet_since: float | None = None
        """When the wait for the reply that is now awaited began."""
        self.deadline = float("inf")
        """After this, nothing is waited for."""
        self.pulse = self.steps = self.bytes_sent = 0
        self.steps_per_second = 0.0
        self._instance, self._report_numbers = uuid.uuid4().hex, count()
        self._resume_info: m.ResumeInfo | None = None
        self._active_at = time.time()  # the wall clock, which runs on while a laptop sleeps
        self._reported_at, self._reported_steps = 0.0, 0
        self._window, self._sequence = 1, 0
        self._references: list[Reference] = []

    def resume_info(self) -> m.ResumeInfo | None:
        return self._resume_info and msgspec.structs.replace(
            self._resume_info, seconds_away=max(0.0, time.time() - self._active_at)
        )

    def remember(self, resume_info: m.ResumeInfo) -> None:
        """Take up where an earlier process of this worker left off."""
        self._resume_info, self._active_at = resume_info, time.time() - resume_info.seconds_away

    def join(self, identity: m.Identity, center: Tensor) -> None:
        """`center` is the worker's latest copy, on the CPU. It seeds a center that has none, now or later."""
        self._identity, self._center = identity, center
        self._rejoin(reason=None)

    def fetch(self, source: m.Source, into: Tensor, codec: Codec | None = None) -> Fetched:
        while True:
            with suppress(SessionEndedError):
                began = time.monotonic()
                first, *_ = self._fetch_chunks(source, into, codec)
                return Fetched(self.number, first.version, first.workers, time.monotonic() - began)

    def _fetch_chunks(self, source: m.Source, into: Tensor, codec: Codec | None) -> Iterator[m.Chunk]:
        parts = into.split(m.CHUNK_VALUES)
        if codec and not self._references:
            self._references = [Reference(torch.empty_like(part)) for part in parts]
        wire, known = codec.wire if codec else None, [reference.generation for reference in self._references]
        requests = (
            (m.Fetch(self._sender(), source, index * m.CHUNK_VALUES, wire, known[index] if codec else 0), b"")
            for index in range(len(parts))
        )
        for index, (chunk, payload) in enumerate(self._transfer(requests, m.Chunk)):
            if codec:
                self._references[index].rebuild(parts[index], codec, chunk.generation, payload)
            elif len(payload) == parts[index].nbytes:
                bytes_of(parts[index])[:] = memoryview(payload).cast("B")
            else:
                raise ExchangeError(f"{self.link.name} sent {len(payload)} bytes instead of {parts[index].nbytes}")
            yield chunk

    def push(self, gap: Tensor, codec: Codec | None, rate: float, distance: float, fetched_version: int) -> None:
        """With a codec, `gap` is already encoded."""
        sender, sequence, wire = self._sender(), self._sequence, codec.wire if codec else None
        chunks = _chunks(gap, codec.bytes_for(m.CHUNK_VALUES) if codec else m.CHUNK_VALUES)
        self._send((m.Push(sender, sequence, at, rate, fetched_version, distance, wire), part) for at, part in chunks)
        self._sequence += 1

    def admit_divergence(self) -> None:
        self._send([(m.Diverged(self._sender(), self.leases.spent() if self.leases else []), b"")])

    def upload(self, ticket: int, session: int, folder: Path) -> None:
        def parts() -> Iterator[tuple[m.Request, m.Buffer]]:
            for path in sorted(path for path in folder.rglob("*") if path.is_file()):
                name = path.relative_to(folder).as_posix()
                if not re.fullmatch(m.FILE_PATTERN, name):
                    raise UsageError(
                        f"the task exported {name!r}; a center takes only letters, digits and ._- in a name"
                    )
                with path.open("rb") as file:
                    for offset in range(0, max(1, path.stat().st_size), m.CHUNK_VALUES):
                        yield m.Upload(self._sender(), ticket, name, offset), file.read(m.CHUNK_VALUES)

        if session == self.number:
            self._send(parts())

    def seconds_to_report(self) -> float:
        return 0.0 if self.report_now else self._reported_at + REPORT_SECONDS - time.monotonic()

    def report(self) -> None:
        self.report_now, self._reported_at = False, time.monotonic()
        fields = self.leases.compose() if self.leases else {}
        report = m.Report(
            self._sender(), next(self._report_numbers), self.pulse, self.steps, self.steps_per_second, **fields
        )
        ((reply, _),) = self._call([(report, b"")], m.ReportReply)
        self._window = reply.window
        if report.steps != self._reported_steps:
            self._resume_info, self._active_at, self._reported_steps = reply.resume_info, time.time(), report.steps
        if self.leases:
            self.leases.absorb(report, reply)

    def leave(self) -> None:
        self.report()
        self._call([(m.Leave(self._sender()), b"")], m.Ok, rejoin=False)

    def _sender(self) -> tuple[str, str, int]:
        return self.worker, self._instance, self.number

    def _rejoin(self, reason: str | None) -> None:
        if reason:
            logger.warning("%s restarts from the center: %s", self.worker, reason)
        self.number += 1
        self._sequence, self._references, began = 0, [], time.monotonic()
        if reason:
            self.unfit_since = self.number
        if self.leases:
            self.leases.begin_session(self.number)
        while True:
            hello = m.Hello(*self._sender(), self._identity, self.plan, self.resume_info())
            ((welcome, _),) = self._call([(hello, b"")], m.Reply)
            if isinstance(welcome, m.Welcome):
                break
            if time.monotonic() > min(began + self.timeout, self.deadline):
                raise ExchangeError(f"another worker has been seeding {self.link.name} for {self.timeout:g} s")
            time.sleep(RETRY_SECONDS)
        if self.number > 1 and self._resume_info and self._resume_info.incarnation != welcome.resume_info.incarnation:
            logger.warning("%s has restarted; %s has joined it again", self.link.name, self.worker)
        if welcome.start == "adopt":
            self.unfit_since = self.number
        self.plan = welcome.plan
        if welcome.start == "seed":
            try:
                self._send(((m.Seed(self._sender(), at), part) for at, part in _chunks(self._center)), report=False)
            except SessionEndedError:
                return  # and the join that followed has seen to it
        self._resume_info, self._active_at, self.report_now = welcome.resume_info, time.time(), True

    def _send(self, requests: Iterable[tuple[m.Request, m.Buffer]], report: bool = True) -> None:
        for _ in self._transfer(requests, m.Ok, report):
            pass

    def _transfer(
        self, requests: Iterable[tuple[m.Request, m.Buffer]], expected: type[R], report: bool = True
    ) -> Iterator[tuple[R, m.Buffer]]:
        """A few chunks at a time, with reports in between so that a long transfer starves no lease."""
        remaining = iter(requests)
        while some := list(islice(remaining, self._window)):
            yield from self._call(some, expected)
            if report and self.seconds_to_report() <= 0:
                self.report()

    def _call(
        self, requests: list[tuple[m.Request, m.Buffer]], expected: type[R], rejoin: bool = True
    ) -> list[tuple[R, m.Buffer]]:
        replies: list[tuple[R, m.Buffer]] = []
        for frames in self._deliver([m.encode(*request) for request in requests]):
            try:
                reply, payload = m.decode_reply(frames)
            except m.ProtocolError as error:
                raise ExchangeError(f"cannot talk to {self.link.name}: {error}") from None
            if isinstance(reply, m.Refused):
                raise ExchangeError(f"{self.link.name} refused {self.worker}: {reply.reason}")
            if isinstance(reply, m.Rejoin):
                if rejoin:
                    self._rejoin(reply.reason)
                raise SessionEndedError
            if not isinstance(reply, expected):
                raise ExchangeError(f"{self.link.name} answered with {type(reply).__name__} out of turn")
            replies.append((reply, payload))
        return replies

    def _deliver(self, requests: list[list[m.Buffer]]) -> list[m.Frames]:
        """Every request may be repeated safely, so those without a reply are simply sent again."""
        replies: list[m.Frames] = []
        self.quiet_since = time.monotonic()
        failing_since = float("inf")

        def give_up() -> bool:
            return time.monotonic() > min(failing_since + self.timeout, self.deadline)

        while len(replies) < len(requests):
            try:
                self.bytes_sent += sum(len(frame) for request in requests[len(replies) :] for frame in request)
                for reply in self.link.call(requests[len(replies) :], give_up):
                    replies.append(reply)
                    if self.is_down:
                        logger.info("%s has reached %s", self.worker, self.link.name)
                    self.is_down, self.quiet_since, failing_since = False, time.monotonic(), float("inf")
            except LinkDownError as error:
                # From the first failure, not the last reply: this process may itself have been frozen in between.
                failing_since = min(failing_since, time.monotonic())
                if give_up():
                    outage = time.monotonic() - failing_since
                    raise ExchangeError(
                        f"{self.link.name} has been out of reach for {outage:.0f} s ({error}). "
                        "Check that it is running, and that this machine can reach its port."
                    ) from None
                if not self.is_down:
                    logger.warning(
                        "Cannot reach %s (%s); trying again for up to %g s", self.link.name, error, self.timeout
                    )
                self.is_down = True
                time.sleep(RETRY_SECONDS)
        self.quiet_since = None
        return replies


def _chunks(values: Tensor, length: int = m.CHUNK_VALUES) -> Iterator[tuple[int, m.Buffer]]:
    """Each chunk's offset in the center, and its bytes."""
    for index, part in enumerate(values.split(length)):
        yield index * m.CHUNK_VALUES, bytes_of(part)
