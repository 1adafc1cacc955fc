"""A finished job's files. They stay in memory until they are on disk, so that a full disk only delays them."""

import logging
import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace

import torch
from torch import Tensor

from easgd.protocol.messages import CHUNK_VALUES, Buffer, Excerpt, ProtocolError, Upload
from easgd.reporting.summary import Summary
from easgd.util.disk import RETRY_SECONDS
from easgd.util.memory import bytes_of, digest, tensor_of

logger = logging.getLogger("easgd")

MAX_FILES = 4096

Publish = Callable[[Mapping[str, bytearray], Summary], Future[None]]


class Export:
    def __init__(self, publish: Publish) -> None:
        self._publish = publish
        self._files: dict[str, bytearray] = {}
        self._summary: Summary | None = None
        self._attempt: Future[None] | None = None
        self._tried_at = -math.inf
        self._first_failed_at = math.inf
        self._failure: Summary | None = None

    def add(self, upload: Upload, data: Buffer, center: Tensor, max_bytes: int) -> bool:
        """Returns whether that part of the file is now as the worker has it."""
        data = _excerpted(upload.excerpts, center) if upload.excerpts else data
        file = self._files.get(upload.name, bytearray())
        if upload.offset > len(file):
            raise ProtocolError(f"a part of {upload.name} was skipped")
        growth = max(0, upload.offset + len(data) - len(file))
        if len(self._files.keys() | {upload.name}) > MAX_FILES or self._size() + growth > max_bytes:
            raise ProtocolError(f"an export is at most {MAX_FILES} files and {max_bytes:,} bytes")
        file[upload.offset : upload.offset + len(data)] = data
        self._files[upload.name] = file
        return not upload.excerpts or digest(tensor_of(data)) == upload.digest

    def publish(self, summary: Summary, now: float) -> None:
        self._summary = summary
        self._tried_at = now
        self._attempt = self._publish(self._files, summary)

    def outcome(self) -> Summary | None:
        """None while the job should wait. A failure turns into success once a later try has worked."""
        if self._attempt and self._attempt.done() and not self._attempt.exception():
            self._files = {}
            return self._summary
        return self._failure

    def retry(self, now: float, patience: float) -> None:
        """Write it again if the last try failed. The job counts as failed once that has gone on for `patience`."""
        if not (self._summary and self._attempt and self._attempt.done() and (error := self._attempt.exception())):
            return
        if self._first_failed_at == math.inf:
            self._first_failed_at = now
            logger.warning("The center %s. Free some space; it tries again every %g s.", error, RETRY_SECONDS)
        if now >= self._first_failed_at + patience:
            advice = "Free some space there. If the center has stopped by then, start it and a worker again."
            self._failure = replace(self._summary, status="failed", error=f"the center {error}. {advice}")
        if now >= self._tried_at + RETRY_SECONDS:
            self.publish(self._summary, now)

    def _size(self) -> int:
        return sum(map(len, self._files.values()))


def _excerpted(excerpts: list[Excerpt], center: Tensor) -> bytes:
    if sum(one.size for one in excerpts) > CHUNK_VALUES or any(one.start + one.size > len(center) for one in excerpts):
        raise ProtocolError("an upload asks for too many of the center's values")
    parts = [center[one.start : one.start + one.size].to(getattr(torch, one.dtype)) for one in excerpts]
    return b"".join(map(bytes_of, parts))
