"""Requests to stop, turned into a flag that the work looks at when it is safe to."""

import os
import signal
from types import FrameType


class StopRequest:
    """Set by SIGTERM, SIGINT or SIGHUP, or when the `torchrun` that started this process has gone."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # respect nohup
                signal.signal(number, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.signal = number

    def __bool__(self) -> bool:
        return self.signal is not None or self._launcher not in (None, os.getppid())

    @property
    def exit_code(self) -> int:
        """Not zero, or `torchrun` and schedulers would take an interrupted run for a finished one."""
        return 128 + (self.signal or signal.SIGTERM)
