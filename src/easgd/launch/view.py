"""The launcher's screen and the hosts' logs."""

import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from easgd.cli.owner import printable
from easgd.launch.supervision import Course
from easgd.status import render

REPEAT_SECONDS = 30.0
"""Between two tables, where the output is a file and not a terminal."""


class View:
    """Events scroll by. On a terminal, a table of the job and its hosts is redrawn below them."""

    def __init__(self) -> None:
        self._drawn_lines = 0
        self._shown_at: float | None = None

    def say(self, text: str) -> None:
        self._write(printable(text) + "\n")

    def show(self, status: dict[str, Any] | None, hosts: Mapping[str, tuple[Course, str]], now: float) -> None:
        """`hosts` has each one's course and the last line of its output."""
        if self._shown_at is None:
            self._shown_at = now
        if sys.stdout.isatty():
            size = shutil.get_terminal_size()
            # A line that wraps or scrolls away could not be erased.
            lines = [line[: size.columns - 1] for line in table(status, hosts).splitlines()][: size.lines - 1]
            self._write("\x1b[?7l" + "".join(f"{line}\n" for line in lines) + "\x1b[?7h")
            self._drawn_lines = len(lines)
        elif now - self._shown_at >= REPEAT_SECONDS:
            self._shown_at = now
            self._write(table(status, hosts) + "\n\n")

    def _write(self, text: str) -> None:
        erase = f"\x1b[{self._drawn_lines}F\x1b[J" if self._drawn_lines else ""
        self._drawn_lines = 0
        with suppress(OSError):  # the terminal has gone, which is no reason to lose the run
            print(erase + text, end="", flush=True)


def table(status: dict[str, Any] | None, hosts: Mapping[str, tuple[Course, str]]) -> str:
    rows = [("host", "state", "latest")]
    rows += [(name, str(course.state), course.detail or latest) for name, (course, latest) in hosts.items()]
    width = max(len(name) for name, _, _ in rows)
    lines = [f"{name:<{width}}  {state:<10}  {' '.join(latest.split())}" for name, state, latest in rows]
    return printable("\n".join(["", *lines, "", render(status) if status else "The center is not answering yet."]))


class Log:
    """One host's output, from all its starts. Without a path, only the last line is kept."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.latest = ""

    def __call__(self, line: str) -> None:
        self.latest = line
        if self.path:
            # A full disk must not end a worker, and nor must an argument that is not UTF-8.
            with suppress(OSError), self.path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(line + "\n")
