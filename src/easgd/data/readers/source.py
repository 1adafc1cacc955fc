"""A file that a user named, and how to speak about it."""

import bz2
import gzip
import hashlib
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from easgd.util.errors import UsageError
from easgd.util.extras import import_extra


def _open_zstd(file: IO[bytes]) -> IO[bytes]:
    return io.BufferedReader(import_extra("pyarrow", "tables", "zstd").input_stream(file, compression="zstd"))


# By a file's first bytes, since a Parquet file is often named after the compression within it.
UNPACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
}
PACKED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")


def unpacked(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in PACKED_SUFFIXES else path


@dataclass
class Source:
    key: str
    """The setting or argument that named it."""
    name: str
    option_format: str = "data.{}="
    """How the command at hand spells an option."""
    notes: list[str] = field(default_factory=list)
    """Whatever was guessed or left out, for the user to see."""
    tally: dict[str, tuple[int, str]] = field(default_factory=dict)
    """How often each remark applies, and where first. The files of a folder or a pattern share it."""

    @property
    def path(self) -> Path:
        return Path(self.name).expanduser()

    @property
    def suffix(self) -> str:
        return unpacked(self.path).suffix.lower()

    @contextmanager
    def open(self, encoding: str | None = None, **options: Any) -> Iterator[IO[Any]]:
        """As text if it is given an encoding. A compressed file is unpacked as it is read."""
        try:
            with self.path.open("rb") as file:
                unpack = next((UNPACKERS[magic] for magic in UNPACKERS if file.peek().startswith(magic)), None)
                stream = unpack(file) if unpack else file
                with io.TextIOWrapper(stream, encoding, **options) if encoding else stream as opened:
                    yield opened
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise self.error(f"is damaged or cut short: {error}") from None

    def option(self, name: str, value: str) -> str:
        return self.option_format.format(name if "=" in self.option_format else name.replace("_", "-")) + value

    def error(self, problem: str) -> UsageError:
        return UsageError(f"{self._subject()} {problem}")

    def note(self, remark: str) -> None:
        if (note := f"{self._subject()} {remark}") not in self.notes:
            self.notes.append(note)

    def count(self, remark: str, row: int | None = None) -> None:
        """`remark` is about this file or one of its rows, and follows a number, as in "3 empty row(s)"."""
        count, first = self.tally.get(remark, (0, f"row {row} of {self.name}" if row else self.name))
        self.tally[remark] = count + 1, first

    def counted(self) -> list[str]:
        return [f"{self.key} has {count:,} {remark} (first: {first})" for remark, (count, first) in self.tally.items()]

    def require_size(self, limit: float, advice: str = "") -> None:
        try:
            size = self.path.stat().st_size
            if not self.path.is_file():
                raise self.error("is a folder or a pipe, not a file")
            self.path.open("rb").close()
        except OSError as error:
            raise self.error(f"cannot be read: {error.strerror}") from None
        if size > limit:
            raise self.error(f"is larger than the limit of {limit / 1e6:,.0f} MB{advice}")

    def digest(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _subject(self) -> str:
        return f"{self.key}={self.name}" if self.key else self.name
