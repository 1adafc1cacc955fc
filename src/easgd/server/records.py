"""A center's folder: curves, the exported model and the summary, written off the request path."""

import logging
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from easgd.protocol.messages import Plan
from easgd.reporting.board import show_changes, show_job, show_result
from easgd.reporting.curves import Curves
from easgd.reporting.summary import Summary
from easgd.server.steering import Changes
from easgd.util.files import atomic_folder, write_text

logger = logging.getLogger("easgd")


class FolderRecords:
    def __init__(self, folder: Path) -> None:
        self._folder, self._incoming = folder, folder / ".model.incoming"
        self._curves = Curves(folder / "tensorboard", resumed_at=0)
        self._ticket: int | None = None
        self._failure: Exception | None = None
        self._writer = ThreadPoolExecutor(1, "easgd-records")

    def begin(self, plan: Plan, resumed_at: int) -> None:
        self._curves = Curves(self._folder / "tensorboard", resumed_at)
        self._in_background(write_text, self._folder / "config.yaml", plan.config)
        self._in_background(show_job, self._curves, plan.config, plan.metric)

    def note_change(self, plan: Plan, at: int, changes: Changes, reopens: bool) -> None:
        self._in_background(write_text, self._folder / "config.yaml", plan.config)
        self._in_background(show_changes, Curves(self._folder / "tensorboard"), at, changes)
        if reopens:  # or it would say that the job is over
            self._in_background((self._folder / "summary.json").unlink, True)

    def add_points(self, run: str, step: int, scalars: dict[str, float]) -> None:
        self._in_background(self._curves.add, run, step, scalars)

    def add_to_export(self, ticket: int, name: str, offset: int, data: bytes) -> None:
        self._in_background(self._write_part, ticket, name, offset, data)

    def conclude(self, ticket: int, summary: Summary) -> Callable[[], Summary | None]:
        published = self._writer.submit(self._publish, ticket, summary)
        return lambda: published.result() if published.done() else None

    def close(self) -> None:
        self._writer.shutdown()

    def _in_background(self, action: Callable[..., object], *arguments: object) -> None:
        def run() -> None:
            try:
                action(*arguments)
            except Exception as error:  # nobody reads the future
                logger.warning("The center could not write to %s: %r", self._folder, error)

        self._writer.submit(run)

    def _write_part(self, ticket: int, name: str, offset: int, data: bytes) -> None:
        if ticket != self._ticket:  # another worker began this export and was lost
            shutil.rmtree(self._incoming, ignore_errors=True)
            self._ticket, self._failure = ticket, None
        path = self._incoming / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("r+b" if path.exists() else "wb") as file:
                file.seek(offset)
                file.write(data)
        except Exception as error:
            self._failure = error

    def _publish(self, ticket: int, summary: Summary) -> Summary:
        try:
            if self._failure or ticket != self._ticket:
                raise self._failure or OSError("no files arrived")
            with atomic_folder(self._folder / "model") as folder:
                for path in self._incoming.iterdir():
                    path.rename(folder / path.name)
            self._incoming.rmdir()
            show_result(self._curves, summary, self._folder / "model")
            summary.write(self._folder)
        except Exception as error:
            cause = f"the center could not write the model to {self._folder} ({error}); mend that, and start it again"
            return replace(summary, status="failed", error=cause)
        return summary
