"""A center's folder: curves, the exported model and the summary, written off the request path."""

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from easgd.protocol.messages import Plan
from easgd.reporting.board import show_changes, show_job, show_result
from easgd.reporting.curves import Curves
from easgd.reporting.summary import Summary
from easgd.server.steering import Changes
from easgd.util.disk import WriteError
from easgd.util.files import atomic_folder, write_text

logger = logging.getLogger("easgd")


class FolderRecords:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._curves = Curves(folder / "tensorboard", resumed_at=0)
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

    def publish(self, files: Mapping[str, bytearray], summary: Summary) -> Future[None]:
        return self._writer.submit(self._publish, files, summary)

    def close(self) -> None:
        self._writer.shutdown()

    def _in_background(self, action: Callable[..., object], *arguments: object) -> None:
        self._writer.submit(self._write, action, *arguments)

    def _write(self, action: Callable[..., object], *arguments: object) -> None:
        """For what the job can do without."""
        try:
            action(*arguments)
        except Exception as error:
            logger.warning("The center could not write to %s: %r", self._folder, error)

    def _publish(self, files: Mapping[str, bytearray], summary: Summary) -> None:
        model = self._folder / "model"
        try:
            if not files:
                raise OSError("no files arrived")
            with atomic_folder(model) as folder:
                for name, data in files.items():
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).write_bytes(data)
            summary.write(self._folder)
        except OSError as error:
            raise WriteError(f"could not write the model to {self._folder} ({error})") from error
        self._write(show_result, self._curves, summary, model)
