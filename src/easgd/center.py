"""Run a standalone center, which outlives any worker:

    python -m easgd.center --listen 127.0.0.1:29600 --dir outputs/center

Any address but loopback needs a token, from EASGD_TOKEN or a file. The same command resumes from the last snapshot.
"""

import argparse
import logging
import math
import sys
import time
from contextlib import closing
from pathlib import Path

import torch

from easgd.cli.command import exit_code, new_parser
from easgd.cli.console import log_to_console
from easgd.protocol.security import Address, Keys
from easgd.server.members import Limits
from easgd.server.service import SNAPSHOT_SECONDS, Service
from easgd.server.zmq_front import ZmqFront
from easgd.util.logs import log_to_file
from easgd.util.signals import StopRequest

logger = logging.getLogger("easgd")


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} must be above 0")
    return float(text)


def parse_arguments() -> argparse.Namespace:
    parser = new_parser("center", __doc__)
    parser.add_argument("--listen", default="127.0.0.1:29600", metavar="HOST:PORT", help="default: %(default)s")
    parser.add_argument("--dir", type=Path, required=True, help="for snapshots, curves, the summary and the model")
    parser.add_argument("--token-file", type=Path, metavar="FILE", help="instead of EASGD_TOKEN")
    for flag, default, meaning in (
        ("--snapshot-every", SNAPSHOT_SECONDS, "seconds between snapshots"),
        ("--lost-after", Limits.lost_after, "seconds of silence before a worker's data is handed out again"),
        ("--absence", Limits.absence, "seconds without a step before a worker must restart from the center"),
        ("--stall", Limits.stall, "seconds without progress, with workers present, before the job ends with an error"),
        ("--linger", 5.0, "seconds to keep answering after the job has ended"),
        ("--max-workers", Limits.max_workers, "live workers"),
        ("--max-parameters", Limits.max_parameters, "values in the model"),
    ):
        parser.add_argument(flag, type=positive, default=default, metavar="N", help=f"{meaning} (default: {default:,})")
    return parser.parse_args()


def serve(arguments: argparse.Namespace) -> int:
    limits = Limits(
        arguments.lost_after,
        arguments.absence,
        int(arguments.max_workers),
        int(arguments.max_parameters),
        arguments.stall,
    )
    stop, keys = StopRequest(), Keys.find(arguments.token_file)
    ended_at = math.inf

    def is_over() -> bool:
        nonlocal ended_at
        if (outcome := service.outcome()) is None:
            return bool(stop)
        ended_at = min(ended_at, time.monotonic())
        # A job may have failed because of a worker that is stuck, and will never leave.
        is_awaiting = outcome.succeeded and service.expects_workers()
        return bool(stop) or (time.monotonic() > ended_at + arguments.linger and not is_awaiting)

    with closing(ZmqFront(Address.parse(arguments.listen), keys)) as front:
        service = Service(arguments.dir, limits, arguments.snapshot_every)
        try:
            log_to_file(arguments.dir / "logs" / "center.log")
            logger.info("The center is listening on %s (%s)", front.address, "encrypted" if keys else "no token")
            front.serve(service, until=is_over)
        finally:
            summary = service.close()
    logger.info("%s", summary.describe(arguments.dir) if summary else "The center has stopped.")
    if summary and summary.error:
        raise OSError(summary.error)
    return 0


def main() -> int:
    arguments = parse_arguments()
    log_to_console(leads_node=True)
    torch.set_num_threads(1)  # a chunk fits one core's cache, and idle threads would spin against the link's
    return exit_code(lambda: serve(arguments))


if __name__ == "__main__":
    sys.exit(main())
