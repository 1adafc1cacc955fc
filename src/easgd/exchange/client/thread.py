"""The thread that carries a worker's messages, so that the training thread never touches the link."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

from easgd.exchange.client.session import Session, SessionEndedError
from easgd.util.errors import ExchangeError

T = TypeVar("T")

# A link that says nothing for this long is treated as down, and training goes on without it.
PATIENCE_SECONDS = 2.0


class ClientThread:
    """Runs tasks in order, and sends a heartbeat in between. After one failure, every task fails with it."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.failure: Exception | None = None
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="easgd-client", daemon=True)
        self._thread.start()

    def submit(self, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        if self._closing:
            future.set_exception(self.failure or ExchangeError("this worker has left the center"))
        else:
            self._tasks.put((task, future))
        return future

    def report_soon(self) -> None:
        if not self.session.report_now:
            self.session.report_now = True
            self._tasks.put(None)

    def is_responsive(self) -> bool:
        quiet_since = self.session.quiet_since
        is_quiet = quiet_since is not None and time.monotonic() - quiet_since > PATIENCE_SECONDS
        return not (self.failure or self.session.is_down or is_quiet)

    def wait_while_responsive(self, future: Future[Any]) -> bool:
        while not future.done() and self.is_responsive():
            wait([future], timeout=0.02)
        return future.done()

    def close(self, seconds: float = 2.0) -> None:
        """Say goodbye if that takes no longer than `seconds`, and end the thread."""
        self.session.deadline = min(self.session.deadline, time.monotonic() + seconds)
        self._closing = True
        self._tasks.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(seconds + 1)

    def _run(self) -> None:
        session = self.session
        while not (self._closing and self._tasks.empty()):
            joined = session.number and not self.failure
            try:
                entry = self._tasks.get(timeout=max(0.0, session.seconds_to_report()) if joined else None)
            except queue.Empty:
                entry = None
            if entry:
                self._attempt(*entry)
                del entry  # or it would keep a dropped optimizer alive
            elif joined and session.seconds_to_report() <= 0:
                self._attempt(session.report, Future())
        if session.number:
            self._attempt(session.leave, Future())
        with suppress(Exception):
            session.link.close()

    def _attempt(self, task: Callable[[], Any], future: Future[Any]) -> None:
        try:
            if self.failure:
                raise self.failure
            future.set_result(task())
        except SessionEndedError:
            future.set_result(None)
        except Exception as error:  # the training thread raises it
            self.failure = error
            future.set_exception(error)
