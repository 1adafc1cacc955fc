"""Show a standalone center's job and its workers:

    easgd status 127.0.0.1:29600 --watch
    easgd status outputs/bank        # the folder of an `easgd launch`

The exit code is a health check. It is 1 if the center does not answer, its job has failed, its snapshots fail, or it
has fewer live workers than --min-workers.
"""

import argparse
import json
import math
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any

from easgd.cli import owner
from easgd.cli.command import exit_code, new_parser
from easgd.cli.launched import PRIVATE, running_center
from easgd.protocol import messages as m
from easgd.protocol.security import Address, Keys
from easgd.reporting import gains
from easgd.reporting.summary import Summary, format_metrics
from easgd.util.errors import ExchangeError

CLEAR_SCREEN = "\x1b[H\x1b[2J"
LEFT_ALIGNED = 2
LOOK_SECONDS = 2.0
"""A center answers only briefly after its job has ended, so a watcher asks this often, whatever it prints."""
COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "id": ("worker", str),
    "state": ("state", str),
    "ranks": ("ranks", str),
    "steps_per_second": ("steps/s", "{:.3g}".format),
    "share": ("share", "{:.0%}".format),
    "period_seconds": ("period", "{:,.1f} s".format),
    "link_bytes_per_second": ("Mbit/s", lambda speed: f"{8e-6 * speed:,.1f}"),
    "waiting": ("waiting", "{:.0%}".format),
    "exchanges": ("exchanges", "{:,}".format),
    "staleness": ("staleness", "{:,}".format),
    "distance": ("distance", "{:.3g}".format),
    "resets": ("resets", "{:,}".format),
    "seconds_since_heard": ("silent", "{:,.0f} s".format),
}


def ask(address: Address, keys: Keys | None, timeout: float) -> dict[str, Any]:
    with owner.connected(address, keys, "easgd.status", timeout) as connection, connection.within(timeout):
        reply, _ = connection.call(m.StatusRequest())
    if not isinstance(reply, m.Status):
        raise ExchangeError(f"{connection.link.name} gave no status: {reply}")
    return reply.status


def render(status: dict[str, Any]) -> str:
    if not status["seeded"]:
        return "The center is waiting for its first worker."
    lines = [
        f"{status['live_workers']} live worker(s), {status['parameters']:,} weights, {status['exchanges']:,} exchanges"
    ]
    if job := status["job"]:
        lines.append(
            f"Job {job['status'].replace('_', ' ')}: {job['progress']:.0%}, epoch {job['epoch']:.1f} of "
            f"{job['epochs']:.1f}, {job['samples']:,} samples"
        )
        if (left := job.get("seconds_left")) is not None:
            left = timedelta(seconds=round(min(left, 1e10)))
            lines.append(f"{job['samples_per_second']:,.1f} samples/s, about {left} left")
        if job["best"]:
            kind = "Best" if job.get("keeps_best", True) else "Last"
            lines.append(f"{kind} center on validation: {format_metrics(job['best'])}")
    if status["live_workers"] > 1 and (throughput := status.get("throughput_over_fastest")):
        lines.append(gains.describe(throughput, status["step_length"], status["gain"]))
    if advice := status.get("advice"):
        lines.append(advice)
    table = [[title for title, _ in COLUMNS.values()]]
    for worker in status["workers"]:
        table.append(["-" if worker.get(key) is None else show(worker[key]) for key, (_, show) in COLUMNS.items()])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    layout = "  ".join(f"{{:{'<' if place < LEFT_ALIGNED else '>'}{width}}}" for place, width in enumerate(widths))
    return owner.printable("\n".join([*lines, "", *(layout.format(*row) for row in table)]))


def check_health(status: dict[str, Any], min_workers: int) -> None:
    job = status["job"] or {}
    if error := job.get("error"):
        raise ExchangeError(owner.printable(f"the job has failed: {error}"))
    if error := status.get("snapshot_error"):
        raise ExchangeError(owner.printable(f"the center cannot save its snapshots: {error}"))
    if status["live_workers"] < min_workers and job.get("status", "running") == "running":
        raise ExchangeError(f"there are {status['live_workers']} live worker(s), and --min-workers is {min_workers}")


def _has_ended(status: dict[str, Any]) -> bool:
    return bool(status["job"]) and status["job"]["status"] != "running"


def _is_launch_over(folder: Path) -> bool:
    """A launcher outlives its center for as long as the scripts go on. Any other summary may be an earlier launch's."""
    if not folder.is_dir():
        return False
    return running_center(folder) is None or bool((summary := Summary.read(folder)) and summary.succeeded)


def watch(
    status: dict[str, Any], address: Address, keys: Keys | None, folder: Path, arguments: argparse.Namespace
) -> None:
    """Until the job ends. A center that has answered once may be restarting, so it is asked again."""
    text = ""
    while True:
        text = text or (json.dumps(status) if arguments.json else f"{time.strftime('%X')}  {render(status)}\n")
        print(CLEAR_SCREEN * (sys.stdout.isatty() and not arguments.json) + text, flush=True)
        if _has_ended(status):
            return check_health(status, arguments.min_workers)
        for _ in range(looks := math.ceil(arguments.every / LOOK_SECONDS)):
            time.sleep(arguments.every / looks)
            try:
                status, text = ask(address, keys, arguments.timeout), ""
            except ExchangeError as error:
                if _is_launch_over(folder):
                    return show_summary(folder, arguments.json, indent=None)
                text = json.dumps({"error": str(error)}) if arguments.json else f"{time.strftime('%X')}  {error}\n"
                break
            if _has_ended(status):
                break


def show_summary(folder: Path, as_json: bool, indent: int | None = 2) -> None:
    """With no launch running there, only a finished job is healthy."""
    if summary := Summary.read(folder):
        text = json.dumps({"job": asdict(summary)}, indent=indent) if as_json else summary.describe(folder)
        print(owner.printable(text))
    if summary and summary.succeeded:
        return
    if summary and summary.error:
        raise ExchangeError(owner.printable(f"the job has failed: {summary.error}"))
    if (folder / PRIVATE).is_dir():
        raise ExchangeError(f"the launch has ended before its job; each host's output is in {folder / 'logs'}")
    raise ExchangeError(f"no launch is running in {folder}; for a center that you started, give its address")


def main() -> int:
    parser = new_parser("status", __doc__)
    parser.add_argument("address", metavar="HOST:PORT|DIR")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--watch", action="store_true", help="keep showing it, until the job ends or Ctrl-C")
    meaning = "between two tables with --watch (default: %(default)s)"
    parser.add_argument("--every", type=owner.positive, default=2.0, metavar="SECONDS", help=meaning)
    parser.add_argument("--min-workers", type=int, default=0, metavar="N", help="fewer in a running job are unhealthy")
    owner.add_connection_flags(parser, timeout=5.0)
    arguments = parser.parse_args()

    def show() -> None:
        if isinstance(center := owner.center_or_folder(arguments.address, arguments.token_file), Path):
            return show_summary(center, arguments.json)
        address, keys = center
        folder = Path(arguments.address).expanduser()
        try:
            status = ask(address, keys, arguments.timeout)
        except ExchangeError:
            if _is_launch_over(folder):
                return show_summary(folder, arguments.json)
            raise
        if arguments.watch:
            return watch(status, address, keys, folder, arguments)
        print(json.dumps(status, indent=2) if arguments.json else render(status), flush=True)
        return check_health(status, arguments.min_workers)

    return exit_code(show)


if __name__ == "__main__":
    sys.exit(main())
