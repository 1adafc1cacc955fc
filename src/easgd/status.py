"""Show a standalone center's workers and the job's progress:

python -m easgd.status 127.0.0.1:29600
"""

import json
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from easgd.cli.command import exit_code, new_parser
from easgd.protocol import messages as m
from easgd.protocol.connection import Connection, OutOfReachError
from easgd.protocol.security import Address, Keys
from easgd.protocol.zmq_link import ZmqLink
from easgd.reporting.summary import format_metrics
from easgd.util.errors import ExchangeError

COLUMNS = {
    "id": ("worker", ""),
    "state": ("state", ""),
    "ranks": ("ranks", ","),
    "steps_per_second": ("steps/s", ".1f"),
    "exchanges": ("exchanges", ","),
    "staleness": ("staleness", ","),
    "distance": ("distance", ".4g"),
    "resets": ("resets", ","),
    "seconds_since_heard": ("silent (s)", ".0f"),
}


def ask(address: Address, keys: Keys | None, timeout: float) -> dict[str, Any]:
    with closing(Connection(ZmqLink(address, keys), "easgd.status", timeout)) as connection:
        connection.deadline = time.monotonic() + timeout
        try:
            reply, _ = connection.call(m.StatusRequest())
        except OutOfReachError as error:
            raise ExchangeError(f"cannot reach {connection.link.name}: {error.__cause__}") from None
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
        if job["best"]:
            lines.append(f"Best center on validation: {format_metrics(job['best'])}")
    table = [[title for title, _ in COLUMNS.values()]]
    workers = [{"ranks": 1} | worker for worker in status["workers"]]  # an earlier release's center gives none
    table += [[format(worker[key], spec) for key, (_, spec) in COLUMNS.items()] for worker in workers]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    layout = "  ".join(
        f"{{:{'>' if spec else '<'}{width}}}" for (_, spec), width in zip(COLUMNS.values(), widths, strict=True)
    )
    return "\n".join([*lines, "", *(layout.format(*row) for row in table)])


def main() -> int:
    parser = new_parser("status", __doc__)
    parser.add_argument("address", metavar="HOST:PORT")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--token-file", type=Path, metavar="FILE", help="instead of EASGD_TOKEN")
    parser.add_argument("--timeout", type=float, default=5.0, metavar="SECONDS", help="default: %(default)s")
    arguments = parser.parse_args()

    def show() -> None:
        status = ask(Address.parse(arguments.address), Keys.find(arguments.token_file), arguments.timeout)
        print(json.dumps(status, indent=2) if arguments.json else render(status))

    return exit_code(show)


if __name__ == "__main__":
    sys.exit(main())
