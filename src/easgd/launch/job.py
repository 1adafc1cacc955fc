"""One launch from start to end: the center, a worker on each host, the view of both, and an orderly stop."""

import asyncio
import signal
import sys
from contextlib import suppress
from typing import Any

from easgd.launch.center import Center
from easgd.launch.folder import JobFolder
from easgd.launch.hosts import Host
from easgd.launch.preparation import Cargo
from easgd.launch.session import Command, ConnectionLostError, HostError, Request
from easgd.launch.ssh import Connection
from easgd.launch.supervision import START_SECONDS, State, Verdict, judge
from easgd.launch.view import View
from easgd.launch.worker import Script, Worker
from easgd.protocol.security import Keys
from easgd.status import ask
from easgd.util.clock import SYSTEM_CLOCK
from easgd.util.errors import ExchangeError
from easgd.util.files import write_json

LOOK_SECONDS = 0.5
STATUS_SECONDS = 3.0
AFTERWORK_SECONDS = 1800.0
"""How long scripts may go on after the job has ended, for example to evaluate or upload the model."""
HOW_TO_JOIN = "It must train with ElasticTrainer, ElasticOptimizer or easgd.train, and name no server of its own."


class Job:
    def __init__(self, script: Script, center_host: Host, folder: JobFolder, cargo: Cargo) -> None:
        self._script = script
        self._folder = folder
        self._cargo = cargo
        self._view = View()
        self._center = Center(center_host, folder, cargo, self._view)
        self._workers: dict[str, tuple[Worker, asyncio.Task[None]]] = {}
        self._status: dict[str, Any] | None = None
        self._silences: dict[str, float] = {}
        """The seconds since the center last heard from each worker that it has not lost."""
        self._signal: int | None = None

    async def run(self, hosts: list[Host]) -> int:
        """Returns the exit code, or raises the reason why the job did not finish."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
                asyncio.get_running_loop().add_signal_handler(number, self._note_signal, number)
        (self._folder.path / "logs").mkdir(exist_ok=True)
        self._folder.publish(self._center.address)
        self._view.say(f"The job's folder is {self._folder.shown}. Ctrl-C stops it, and the same command resumes it.")
        center = asyncio.create_task(self._center.run())
        self._add(hosts)
        try:
            verdict = await self._supervise(center)
            if center.done() and not center.exception():
                await self._let_scripts_finish()
        finally:
            # The center goes last, so that it gets the work that the scripts deliver as they stop.
            await _stop([task for _, task in self._workers.values()])
            await _stop([center])
            self._folder.withdraw()
        try:
            if not center.cancelled():
                center.result()
        except (HostError, ConnectionLostError) as error:
            raise ExchangeError(f"the center has failed: {error}") from None
        return await self._conclude(verdict)

    async def _supervise(self, center: asyncio.Task[None]) -> Verdict | None:
        """Until the center has ended, a signal has come, or no host can go on."""
        keys = Keys.find(self._folder.private / "token")
        while not (center.done() or self._signal):
            await self._look(keys)
            self._check_starts()
            for path, hosts in self._folder.offers():
                write_json(path.with_suffix(".answer"), self._add(hosts))
                path.unlink()
            for _, task in self._workers.values():
                if task.done():
                    task.result()  # an error in the launcher itself must not pass for a host's
            verdict = judge([worker.course for worker, _ in self._workers.values()], SYSTEM_CLOCK.now())
            if verdict and not self._has_ended():
                await self._look(keys)
            if verdict and not self._has_ended():
                return verdict
            await asyncio.wait([center], timeout=LOOK_SECONDS)
        return None

    async def _look(self, keys: Keys | None) -> None:
        with suppress(ExchangeError):  # it is starting, or has just ended
            seconds = STATUS_SECONDS if self._center.is_answering.is_set() else LOOK_SECONDS * 4
            self._note_status(await asyncio.to_thread(ask, self._center.address, keys, seconds))
        self._show()

    def _note_status(self, status: dict[str, Any]) -> None:
        now = SYSTEM_CLOCK.now()
        self._status = status
        self._center.is_answering.set()
        self._center.course.hear(now)
        if status["seeded"] and not self._folder.record.has_begun:
            self._folder.record.has_begun = True
            self._folder.save()
        self._silences = {row["id"]: row["seconds_since_heard"] for row in status["workers"] if row["state"] != "lost"}
        for worker, _ in self._workers.values():
            before = worker.course.state
            for name in self._silences.keys() & worker.ids:
                worker.course.hear(now - self._silences[name])
            if worker.course.state != before:
                worker.last_failure = None
                self._view.say(f"{worker.host.label}: joined the job")

    def _check_starts(self) -> None:
        now = SYSTEM_CLOCK.now()
        if self._center.course.is_overdue(now):
            raise ExchangeError(
                f"the center has not answered in {START_SECONDS:g} s. Its last line: {self._center.log.latest}"
            )
        for worker, _ in self._workers.values():
            if worker.course.is_overdue(now) and not worker.course.detail:
                worker.course.detail = f"the script has not joined the job in {START_SECONDS:g} s"
                self._view.say(f"Warning: {worker.host.label}: {worker.course.detail}. {HOW_TO_JOIN}")

    def _has_ended(self) -> bool:
        return bool(self._status and self._status["job"] and self._status["job"]["status"] != "running")

    def _show(self) -> None:
        hosts = {label: (worker.course, worker.log.latest) for label, (worker, _) in self._workers.items()}
        if not self._center.host.is_local:
            hosts["center"] = (self._center.course, self._center.log.latest)
        self._view.show(self._status, hosts, SYSTEM_CLOCK.now())

    def _add(self, hosts: list[Host]) -> list[str]:
        """Starts those that are not taking part, or no longer, and returns their labels."""
        added = []
        for host in hosts:
            if host.label not in self._workers or self._workers[host.label][1].done():
                worker = Worker(host, self._script, self._center, self._folder, self._cargo, self._view)
                self._workers[host.label] = (worker, asyncio.create_task(worker.run()))
                added.append(host.label)
        return added

    async def _let_scripts_finish(self) -> None:
        """Only those that saw the job's end. Any other would wait for a center that has gone."""
        deadline = SYSTEM_CLOCK.now() + AFTERWORK_SECONDS

        def saw_the_end(worker: Worker) -> bool:
            return worker.course.state == State.RUNNING and bool(self._silences.keys() & worker.ids)

        while not self._signal and SYSTEM_CLOCK.now() < deadline:
            await _stop([task for worker, task in self._workers.values() if not saw_the_end(worker)])
            if all(task.done() for _, task in self._workers.values()):
                return
            self._show()
            await asyncio.sleep(LOOK_SECONDS / 2)

    async def _conclude(self, verdict: Verdict | None) -> int:
        folder = self._folder
        if (summary := folder.summary()) and folder.is_finished():
            self._say_what_scripts_left()
            self._view.say(summary.describe(folder.shown))
            return 0
        if self._signal:
            self._view.say(f"Stopped. Run the same command again to resume from {folder.shown}.")
            return 128 + self._signal
        self._view.say("")
        workers = [worker for worker, _ in self._workers.values()]
        if verdict == Verdict.SCRIPT_FAILS:
            worker = next(worker for worker in workers if worker.course.is_failing)
            raise ExchangeError(f"{verdict}. The end of {worker.log.path}:\n\n{worker.last_failure}")
        if verdict == Verdict.NO_HOST:
            causes = "".join(f"\n  {worker.host.label}: {worker.course.detail}" for worker in workers)
            raise ExchangeError(f"{verdict}:{causes}")
        if summary:
            raise ExchangeError(f"{verdict}, but the job is not finished. The same command resumes it.")
        if not (folder.path / "snapshots" / "last.pt").exists():
            raise ExchangeError(
                f"{verdict} without joining the job. {HOW_TO_JOIN} Its output is in {folder.shown / 'logs'}."
            )
        self._say_what_scripts_left()
        await self._export()
        return 0

    def _say_what_scripts_left(self) -> None:
        """The job has finished, but a script may have failed after its training, or saved files of its own."""
        for worker, _ in self._workers.values():
            if worker.last_failure is not None:
                self._view.say(f"Warning: the script failed on {worker.host.label}. The end of {worker.log.path}:")
                self._view.say(worker.last_failure)
            if worker.folder:
                self._view.say(f"{worker.host.label}: any files that the script wrote stay there, in {worker.folder}")
            else:
                self._view.say(f"Warning: {worker.host.label} took no part ({worker.course.state}).")

    async def _export(self) -> None:
        """A loop without `ElasticSampler` has no budget at the center. Its job is over when its scripts are."""
        folder = self._folder
        arguments = ["-m", "easgd.pull", str(folder.path), "--output", str(folder.path / "model")]
        request = Request([Command([sys.executable, "-P", *arguments])])
        async with Connection(sys.executable, self._center.log).run(request) as session:
            if await session.wait():
                raise ExchangeError(f"the model could not be exported:\n{session.last_words()}")
        folder.record.is_exported = True
        folder.save()
        self._view.say(f"The script has ended on every host. The model is in {folder.shown / 'model'}.")

    def _note_signal(self, number: int) -> None:
        if self._signal is None:
            self._signal = number
            self._view.say(
                "Stopping, once the scripts and the center have saved. Another Ctrl-C does not wait for that."
            )
        elif number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)  # the keepers see their lifelines close, and do the rest
            signal.raise_signal(number)


async def _stop(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
