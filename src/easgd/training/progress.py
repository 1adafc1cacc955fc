"""One progress bar for each node."""

import logging
import sys
from typing import Never

from tqdm import tqdm

from easgd.util.clock import Timer

logger = logging.getLogger("easgd")

LINE_SECONDS = 10.0
SETBACK = 0.05


class Progress:
    """A bar on a terminal, and elsewhere a plain line every few seconds."""

    def __init__(self, visible: bool) -> None:
        self._on_terminal = visible and sys.stdout.isatty()
        self._bar: tqdm[Never] | None = None
        self._first: tuple[float, float] | None = None
        self._timer = Timer()
        self._highest = 0.0
        self._last_line = -LINE_SECONDS

    def show(self, progress: float, step: int, loss: float, samples_per_second: float) -> None:
        now = self._timer.seconds
        if self._first is None or progress < self._highest - SETBACK:  # the job has been extended
            self._first, self._highest = (now, progress), progress
        (began, progress_then), self._highest = self._first, max(self._highest, progress)
        decimals = 0 if samples_per_second >= 10 else 2
        text = f"step {step:,}  loss {loss:.4f}  {samples_per_second:,.{decimals}f} samples/s"
        if progress > progress_then:
            text += f"  {tqdm.format_interval((now - began) * (1 - progress) / (progress - progress_then))} left"
        if self._on_terminal:
            if self._bar is None:
                self._bar = tqdm(total=1, bar_format="{percentage:3.0f}% |{bar}| {desc}", file=sys.stdout, leave=False)
            self._bar.n = progress
            self._bar.set_description_str(text)
        if progress > progress_then and now - self._last_line >= LINE_SECONDS:
            self._last_line = now
            logger.log(logging.DEBUG if self._on_terminal else logging.INFO, "%3.0f%%  %s", 100 * progress, text)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
