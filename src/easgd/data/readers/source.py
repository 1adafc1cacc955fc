"""A file that a user named, and how to speak about it."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from easgd.util.errors import UsageError


@dataclass
class Source:
    key: str
    """The setting or argument that named it."""
    name: str
    option_format: str = "data.{}="
    """How the command at hand spells an option."""
    notes: list[str] = field(default_factory=list)
    """Whatever was guessed or left out, for the user to see."""

    @property
    def path(self) -> Path:
        return Path(self.name).expanduser()

    def option(self, name: str, value: str) -> str:
        return self.option_format.format(name if "=" in self.option_format else name.replace("_", "-")) + value

    def error(self, problem: str) -> UsageError:
        return UsageError(f"{self._subject()} {problem}")

    def note(self, remark: str) -> None:
        if (note := f"{self._subject()} {remark}") not in self.notes:
            self.notes.append(note)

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
