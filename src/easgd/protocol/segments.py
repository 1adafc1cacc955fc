"""Cutting a large payload into segments, so that both sides see its bytes move.

ZeroMQ delivers a message only once all of it has arrived, which on a slow link can take minutes. So a payload goes as
several messages. Each is a list of frames, of one of these kinds:

| Frames                                 | Sent by    | Meaning                                                     |
|----------------------------------------|------------|-------------------------------------------------------------|
| `+`, bytes                             | either     | A segment of the payload of the next request or reply       |
| `+`                                    | the center | A segment has arrived                                       |
| `= <segment> <payload>`, header, bytes | a worker   | A request, the segment size for its reply, its payload size |
| header, bytes                          | either     | A reply, or a request whose reply comes whole               |

CURVE adds 35 bytes to each frame, so a short message goes as one, with a line break between its parts.
"""

import re

from easgd.protocol.messages import MAX_FRAME_BYTES, MAX_MESSAGE_BYTES, Buffer, Frames, ProtocolError

SEGMENT = b"+"
MAX_SEGMENTS = 256
"""Of one payload."""
MAX_JOINED_BYTES = 2**14
"""In a longer message the copies would cost more than the frames."""


def envelope(reply_segment_bytes: int, request: Frames) -> bytes:
    return b"= %d %d" % (reply_segment_bytes, sum(map(len, request[1:])))


def read_envelope(frame: Buffer) -> tuple[int, int] | None:
    found = re.fullmatch(rb"= (\d{1,9}) (\d{1,9})", frame)
    return (int(found[1]), int(found[2])) if found else None


def join(message: Frames) -> Frames:
    return [b"\n".join(message)] if sum(map(len, message)) <= MAX_JOINED_BYTES else message


def split(frames: Frames) -> Frames:
    """Undoes `join`. Only a payload may contain a line break."""
    if len(frames) > 1:
        return frames
    joined = bytes(frames[0])
    return joined.split(b"\n", 2 if joined.startswith(b"=") else 1)


def cut(message: Frames, segment_bytes: int) -> list[list[Buffer]]:
    """The payload's leading segments, then the header with the rest."""
    if len(message) == 1:
        return [list(message)]
    header = message[0]
    payload = memoryview(message[1])
    size = max(min(segment_bytes, MAX_FRAME_BYTES), -(-len(payload) // MAX_SEGMENTS))
    *leading, rest = (payload[start : start + size] for start in range(0, len(payload), size))
    messages: list[list[Buffer]] = [[SEGMENT, segment] for segment in leading]
    return [*messages, [header, rest]]


class Assembly:
    """The segments of one payload, as they arrive."""

    def __init__(self) -> None:
        self._data = bytearray()

    def add(self, segment: Buffer) -> None:
        if len(self._data) + len(segment) > MAX_MESSAGE_BYTES:
            raise ProtocolError(f"a payload is at most {MAX_MESSAGE_BYTES} bytes")
        self._data += segment

    def complete(self, message: Frames) -> Frames:
        """`message` with its whole payload."""
        if not self._data or len(message) != 2:
            return message
        self.add(message[1])
        data = self._data
        self._data = bytearray()
        return [message[0], memoryview(data)]
