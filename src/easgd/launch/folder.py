"""A launch's folder here: which job it holds, its token, and the hosts that are added while it runs."""

import os
import secrets
import shlex
import shutil
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec
from filelock import Timeout

from easgd.cli.launched import PRIVATE, launch_lock
from easgd.launch.hosts import Host
from easgd.protocol.security import Address
from easgd.reporting.summary import Summary
from easgd.util.errors import UsageError
from easgd.util.files import write_json, write_text

FORMAT_VERSION = 1
RESULTS = ("snapshots", "model", "tensorboard", "summary.json", "config.yaml")
"""What a center writes, apart from its log."""


class Record(msgspec.Struct):
    format_version: int
    job: str
    """A random name, which keeps this job's files and checkpoints apart from those of every other."""
    command: str
    script_digest: str | None
    has_begun: bool = False
    center_on: str | None = None
    """The host whose center has newer files than this folder."""
    is_exported: bool = False
    """The job had no budget, and so has no summary. Its scripts have ended, and the launcher has exported the model."""


class JobFolder:
    def __init__(self, path: Path, command: list[str], script_digest: str | None) -> None:
        """Refuses a folder that holds another job, and changes nothing."""
        self.shown = path
        self.path = path.expanduser().resolve()
        self.private = self.path / PRIVATE
        self.token = secrets.token_urlsafe()
        self._lock = launch_lock(self.path)
        # A file's name need not be UTF-8, and JSON must be.
        text = os.fsencode(shlex.join(command)).decode(errors="backslashreplace")
        self._new = Record(FORMAT_VERSION, uuid.uuid4().hex[:12], text, script_digest)
        if Path.cwd().is_relative_to(self.path):
            raise UsageError("--dir cannot be the current folder, or one above it; give a new one")
        if self.path.is_file():
            raise UsageError(f"--dir {path} is a file; give a folder")
        self.record = self._admit()

    @property
    def script_has_changed(self) -> bool:
        return self.record.script_digest != self._new.script_digest

    def try_to_lock(self) -> bool:
        """False if a launcher is running here."""
        self.private.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            self._lock.acquire(timeout=0.5)  # `easgd status` takes it for a moment
        except Timeout:
            if (running := self._read()) and running.command != self._new.command:
                raise self._refusal(running) from None
            return False
        self.record = self._admit()
        write_text(self.private / ".gitignore", "*\n")
        shutil.rmtree(self.private / "added", ignore_errors=True)
        self.save()
        return True

    def save(self) -> None:
        write_json(self.private / "launch.json", self.record)

    def publish(self, address: Address) -> None:
        """For `status`, `pull` and `control`. The token is new at each start, so no earlier worker can join."""
        (self.private / "token").touch(mode=0o600)
        (self.private / "token").write_text(self.token)
        write_text(self.private / "address", str(address))

    def withdraw(self) -> None:
        """The center has stopped."""
        for name in ("address", "token"):
            (self.private / name).unlink(missing_ok=True)

    def release(self) -> None:
        self.withdraw()
        shutil.rmtree(self.private / "files", ignore_errors=True)
        self._lock.release()

    def summary(self) -> Summary | None:
        return Summary.read(self.path)

    def note_failure(self, cause: str) -> None:
        """A center that the launcher stops knows only that it was interrupted."""
        if (summary := self.summary()) and summary.status == "interrupted":
            with suppress(OSError):  # the cause matters more than a full disk
                replace(summary, status="failed", error=cause).write(self.path)

    def is_finished(self) -> bool:
        return self._is_finished(self.record)

    def offer(self, hosts: list[Host]) -> Path:
        """Hand hosts to the running launcher. It answers in a file of this name, with the suffix .answer."""
        path = self.private / "added" / f"{uuid.uuid4().hex}.json"
        write_json(path, hosts)
        return path

    def offers(self) -> list[tuple[Path, list[Host]]]:
        paths = (self.private / "added").glob("*.json")
        return [(path, msgspec.json.decode(path.read_bytes(), type=list[Host])) for path in paths]

    def _is_finished(self, record: Record) -> bool:
        summary = self.summary()
        return (summary.succeeded if summary else record.is_exported) and (self.path / "model").is_dir()

    def _admit(self) -> Record:
        has_results = any((self.path / name).exists() for name in (*RESULTS, "checkpoints"))
        if (record := self._read()) is None:
            if has_results:
                raise UsageError(f"{self.shown} holds another job, which no launch began; give another --dir")
            return self._new
        if not (record.has_begun or (self.path / "snapshots" / "last.pt").exists()):
            return self._new  # nothing was trained, so a corrected command may have the folder
        if record.command != self._new.command:
            raise self._refusal(record)
        if record.script_digest != self._new.script_digest and self._is_finished(record):
            raise UsageError(f"{self.shown} holds another job, of this script before it was edited; give another --dir")
        return record

    def _read(self) -> Record | None:
        path = self.private / "launch.json"
        try:
            record = msgspec.json.decode(path.read_bytes(), type=Record)
        except FileNotFoundError:
            return None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise UsageError(f"{path} is damaged ({error}); give another --dir") from None
        if record.format_version > FORMAT_VERSION:
            raise UsageError(f"{path} has format {record.format_version}; upgrade easgd")
        return record

    def _refusal(self, record: Record) -> UsageError:
        return UsageError(f"{self.shown} holds another job:\n  {record.command}\nGive another --dir for this one.")
