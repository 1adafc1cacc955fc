"""The transfers that take files to a center: a job's export, and its template."""

import re
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from easgd.exchange.client.session import Session
from easgd.exchange.client.transfers import Call
from easgd.protocol import messages as m
from easgd.util.errors import UsageError
from easgd.util.memory import digest, tensor_of

Excerpts = Mapping[int, m.Excerpt]
"""What the center already has of a file, by offset."""


@dataclass
class Parcel:
    """An export on its way."""

    folder: Path
    known: Mapping[Path, Excerpts]
    is_intact: bool = True
    """Whether the center's copy is the same so far."""

    def note_reply(self, reply: m.Uploaded, _: m.Buffer) -> None:
        self.is_intact &= reply.is_intact


def upload(session: Session, ticket: int, parcel: Parcel) -> Iterator[Call]:
    paths = sorted(path for path in parcel.folder.rglob("*") if path.is_file())
    sent = 0
    total = max(1, sum(path.stat().st_size for path in paths))
    for path in paths:
        name = path.relative_to(parcel.folder).as_posix()
        if not re.fullmatch(m.FILE_PATTERN, name):
            raise UsageError(f"the task exported {name!r}; a center takes no backslash or control character in a name")
        with path.open("rb") as file:
            for offset, size, excerpts in _parts(path.stat().st_size, parcel.known.get(path, {})):
                data = file.read(size)
                proof = digest(tensor_of(data)) if excerpts else None
                payload = b"" if excerpts else data
                request = m.Upload(session.sender, ticket, name, offset, excerpts, proof)
                yield Call(request, payload, len(payload) // 4, m.Uploaded, parcel.note_reply, reached=sent / total)
                sent += size


def _parts(size: int, excerpts: Excerpts) -> Iterator[tuple[int, int, list[m.Excerpt]]]:
    """Each request's offset and size in a file, and the excerpts that make it up, if any. An empty file has one."""
    ahead = deque(sorted(excerpts))
    start = 0
    while True:
        run: list[m.Excerpt] = []
        stop = start
        room = m.CHUNK_VALUES
        while len(run) < m.MAX_EXCERPTS and (excerpt := excerpts.get(stop)) and excerpt.size <= room:
            run.append(excerpt)
            room -= excerpt.size
            stop += excerpt.size * m.EXCERPT_BYTES[excerpt.dtype]
            ahead.popleft()
        if not run:
            stop = min(start + m.CHUNK_VALUES, ahead[0] if ahead else size)
        yield start, stop - start, run
        if stop >= size:
            return
        start = stop


def upload_template(session: Session, template: bytes) -> Iterator[Call]:
    size = max(1, len(template))
    for offset in range(0, size, m.CHUNK_VALUES):
        data = template[offset : offset + m.CHUNK_VALUES]
        yield Call(m.UploadTemplate(session.sender, offset, len(template)), data, len(data) // 4, reached=offset / size)
