"""One worker's share of a job: it trains on the rows that it is leased, and runs the evaluations that it is given.

Every rank of an island has one. They all carry out the actions of the leader's dispatcher, and know of the job only
what came with the last action. So they all take the same steps, at the same learning rate.
"""

import logging
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from easgd.exchange.client.driver import Driver
from easgd.exchange.client.exchange import Download
from easgd.exchange.client.leases import MAX_POINTS
from easgd.exchange.client.uploads import Excerpts, Parcel
from easgd.leasing.cutter import Cutter
from easgd.leasing.dispatcher import Assignment, Dispatcher, Evaluate, MakeTemplate, StartDownload
from easgd.leasing.excerpts import find_excerpts
from easgd.leasing.exports import leave_out_frozen, template_of, whole_center
from easgd.optim.controls import Controls
from easgd.protocol import messages as m
from easgd.reporting.summary import Summary
from easgd.util.clock import SYSTEM_CLOCK, Timer
from easgd.util.disk import WriteError, write_patiently, writing

logger = logging.getLogger("easgd")

T = TypeVar("T")


class Hooks(NamedTuple):
    """What only the loop knows."""

    follow: Callable[[m.Plan], None]
    """Take the job's settings, which are not those that this worker proposed."""
    rows: Callable[[int], Tensor]
    """Of the job's batch with that number."""
    evaluate: Callable[[Tensor, Path | None], dict[str, float]]
    """Validate a flat center. Given a folder, it is the final one: test it, and export it there."""
    export: Callable[[Tensor, Path], None] | None = None
    """Only export a flat center. It must do nothing else, since it is given weights that mean nothing."""


class _JobState(NamedTuple):
    """What comes with each action."""

    summary: Summary | None = None
    progress: float = 0.0
    evaluations_from: int | None = None
    saved: dict[str, Any] | None = None
    retires: bool = False


class _StoppedError(Exception):
    pass


def say_what_differs(own: m.Plan, job: m.Plan, has_joined: bool) -> dict[str, str]:
    """Returns the job's settings that are not this worker's."""
    differing = {key: job.settings[key] for key, value in own.settings.items() if job.settings.get(key, value) != value}
    for key, value in differing.items():
        if has_joined:
            logger.info("%s is now %s for the whole job; it was %s", key, value, own.settings[key])
        else:
            why = "A center's job keeps its settings until `easgd control` changes them."
            logger.warning("%s=%s is ignored: the job's is %s. %s", key, own.settings[key], value, why)
    return differing


class JobShare:
    """Several steps may be handed out ahead, as a `DataLoader` needs. They must be trained on in that order."""

    def __init__(
        self, controls: Controls, driver: Driver | None, plan: m.Plan, hooks: Hooks, batch_size: int, batches: int
    ) -> None:
        """`plan` holds if this worker is the job's first. A step has that many `batches`, on all ranks together."""
        self.plan = plan
        self.clock = driver.clock if driver else SYSTEM_CLOCK
        self._controls = controls
        self._island = controls.options.island
        self._hooks = hooks
        self._dispatcher = driver and Dispatcher(driver, plan, Cutter(batch_size, batches), self._follow, hooks.rows)
        self.untrained: deque[Assignment] = deque()
        self.evaluations: deque[m.Evaluation] = deque(maxlen=MAX_POINTS)
        """The job's, for the loop to take, once it has asked to `hear_of_evaluations`."""
        self.evaluated_at = 0
        """In batches: where the job stood when the center that this worker evaluates was taken."""
        self.ends_job = False
        self.wants_final_center = False
        """Then it is fetched as soon as it is chosen, while another worker exports it."""
        self.validates = True
        """If not, it downloads no center to validate, and answers with no figures."""
        self.disk_patience = 0.0
        """Seconds for which it tries to write the export. A center that outlives this worker needs none."""
        self._known = _JobState()
        self._shared_plan = plan if self._island.size == 1 else None
        self._download: Download | None = None
        self._source: m.Source | None = None
        self._template: bytes | None = None
        self._stop: object = None
        self.wait_seconds = self.evaluation_seconds = 0.0

    @property
    def summary(self) -> Summary | None:
        """Once the job has ended."""
        return self._known.summary

    @property
    def retires(self) -> bool:
        """The job's owner has asked this worker to leave, and it owes the job nothing more."""
        return self._known.retires

    @property
    def progress(self) -> float:
        """At the next step that will be trained."""
        return self.untrained[0].progress if self.untrained else self._known.progress

    @property
    def evaluations_from(self) -> int | None:
        """In batches: where those begin that the loop has not taken."""
        return self.evaluations[0].batches if self.evaluations else self._known.evaluations_from

    def hear_of_evaluations(self, first: int) -> None:
        if self._dispatcher:
            self._dispatcher.leases.evaluations_from = first

    def follow_plan(self) -> None:
        self._ask("joining the job", Dispatcher.follow_plan)

    def assignments(self, stop: object = None) -> Iterator[Assignment]:
        """It ends with the job, when `stop` turns true, or when no more can come until those handed out are trained."""
        self._stop = stop
        while action := self._next_action():
            timer = Timer(self.clock)
            if isinstance(action, Assignment):
                self._controls.join().restart_if_urgent()  # within the step, it would cost these batches' gradient
                self.untrained.append(action)
                yield action
            elif isinstance(action, StartDownload):
                if self._download:
                    self._download.drop()
                self._source = action.source
                self._download = self._controls.download(action.source) if action.source else None
            elif isinstance(action, Evaluate):
                self.evaluated_at = action.batches
                try:
                    self._evaluate(action.is_final)
                except _StoppedError:
                    return
                self.evaluation_seconds += timer.seconds
            elif isinstance(action, MakeTemplate):
                self._send_template()
                self.evaluation_seconds += timer.seconds
            else:
                if action.needs_exchange:
                    self._controls.join().exchange_all()
                self._island.lead("waiting for data", lambda: self._leader().wait_for_news())
                self.wait_seconds += timer.seconds

    def note_trained(self) -> int:
        """The oldest step that was handed out has ended. Returns its rows."""
        if not self.untrained:
            return 0
        if self._dispatcher:
            self._dispatcher.note_trained()
        return sum(map(len, self.untrained.popleft().batches))

    def record(self, figures: dict[str, float]) -> float:
        """Add them to this worker's curves. Returns the samples a second of all workers together."""
        return max(figures["speed/samples_per_second"], self._dispatcher.record(figures) if self._dispatcher else 0.0)

    def beat(self) -> None:
        """Between the parts of a long task, which may outlast the time that a signal or the center allows."""
        if self._stop is not None and any(self._island.poll("evaluating", lambda: bool(self._stop))):
            raise _StoppedError
        if self._dispatcher:
            self._dispatcher.vitals.note_alive()

    def note_held_up(self) -> None:
        """This worker is working towards its next step, and so keeps its rows, as if it waited for its link."""
        if self._dispatcher:
            self._dispatcher.vitals.note_alive(waits_for_link=True)

    def final_center(self) -> Tensor:
        """The one that the job has exported, exactly."""
        download = self._download if self._download and self._source == "best" else self._controls.download("best")
        self._download = None
        return download.center()

    def state_dict(self) -> dict[str, Any]:
        """What the worker last knew of the job. It tells whose weights are newer, and can rebuild a lost center."""
        return self._dispatcher.state_dict() if self._dispatcher else self._known.saved or {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Before joining. The plan that this worker proposes must have the state's `batch_size`, if it has one."""
        if self._dispatcher:
            self._dispatcher.load_state_dict(state)

    def _leader(self) -> Dispatcher:
        assert self._dispatcher
        return self._dispatcher

    def _next_action(self) -> Any:
        stops, ends = zip(*self._island.poll("asking for data", lambda: (bool(self._stop), self.ends_job)), strict=True)

        def choose(dispatcher: Dispatcher) -> Any:
            dispatcher.leases.ends_job = any(ends)
            has_fetched = bool(self._download and self._download.future.done())
            return None if any(stops) else dispatcher.next_action(has_fetched, self.wants_final_center, self.validates)

        return self._ask("asking for data", choose)

    def _ask(self, doing: str, question: Callable[[Dispatcher], T]) -> T:
        """The answer brings every rank what has become known of the job."""

        def ask() -> tuple[T, _JobState, list[m.Evaluation], m.Plan | None]:
            answer = question(dispatcher := self._leader())
            leases = dispatcher.leases
            saved = dispatcher.state_dict() if self._island.size > 1 else None
            with leases.lock:  # an evaluation that came twice would count against early stopping's patience
                evaluations = [leases.evaluations.popleft() for _ in range(len(leases.evaluations))]
                known = _JobState(
                    dispatcher.summary, dispatcher.progress, leases.evaluations_from, saved, dispatcher.retires
                )
            return answer, known, evaluations, None if self.plan is self._shared_plan else self.plan

        answer, self._known, evaluations, plan = self._island.decide(doing, ask)
        self.evaluations.extend(evaluations)
        if plan:
            self._follow(plan)
            self._shared_plan = self.plan
        return answer

    def _follow(self, plan: m.Plan) -> None:
        if plan != self.plan:
            self._hooks.follow(plan)
            for place, ahead in enumerate(list(self.untrained)):  # handed out under the old budget
                self.untrained[place] = replace(
                    ahead, progress=min(1.0, ahead.progress * self.plan.budget / plan.budget)
                )
            self.plan = plan

    def _evaluate(self, is_final: bool) -> None:
        assert self._download
        center = self._download.center()
        metrics = self._export(center) if is_final else self._hooks.evaluate(center, None)
        if self._dispatcher:
            self._dispatcher.answer(metrics)

    def _send_template(self) -> None:
        assert self._hooks.export
        if self._template is None:  # making it may outlast the session in which it was asked for
            self._template = template_of(self._hooks.export, self._controls.layout, self._island, self.note_held_up)
        if self._dispatcher:
            self._dispatcher.upload_template(self._template)

    def _export(self, center: Tensor) -> dict[str, float]:
        """Each rank gets a folder, and the leader's is sent."""
        metrics: dict[str, float] = {}
        folder = Path()
        with ExitStack() as cleanup:

            def write() -> None:
                nonlocal folder
                cleanup.close()
                self.beat()
                with writing("the export to its temporary folder"):
                    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
                    metrics.update(self._hooks.evaluate(center, folder))
                    leave_out_frozen(folder, self._controls.layout, center, self._island)

            def gather(own: T) -> list[T]:
                return self._island.poll("exporting", lambda: own)

            try:
                write_patiently(write, self.disk_patience, gather, lambda: False, self.clock)
            except WriteError as error:
                advice = "Free some space or set TMPDIR, and start it again; the center has the job's weights."
                raise WriteError(f"this worker {error}. {advice}") from error
            known = self._find_excerpts(folder, center)
            if not self._upload(Parcel(folder, known)):
                self._upload(Parcel(folder, known={}))
        return metrics

    def _find_excerpts(self, folder: Path, center: Tensor) -> Mapping[Path, Excerpts]:
        """A collective, which gives the leader the result."""
        tensors = list(whole_center(self._controls.layout, center, self._island).values())
        found = self._island.lead("exporting", lambda: find_excerpts(folder, tensors, self._leader().vitals.note_alive))
        return found or {}

    def _upload(self, parcel: Parcel) -> bool:
        """A collective. Returns whether the leader's files have arrived as they are."""
        uploads = [self._dispatcher.upload(parcel)] if self._dispatcher else []
        while self._island.decide("exporting", lambda: not self._leader().is_done(uploads[0])):
            self.beat()
        self._island.lead("exporting", lambda: uploads[0].result())
        return self._island.decide("exporting", lambda: parcel.is_intact)
