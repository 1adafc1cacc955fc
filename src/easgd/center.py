"""Run a standalone center, which outlives any worker:

    easgd center --listen 127.0.0.1:29600 --dir outputs/center

Any address but loopback needs a token, from EASGD_TOKEN or a file. The same command resumes from the last snapshot.
"""

import argparse
import ipaddress
import logging
import re
import shlex
import socket
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
import torch

from easgd.cli.command import exit_code, new_parser
from easgd.cli.console import log_to_console
from easgd.cli.owner import positive
from easgd.protocol.messages import NAME_PATTERN
from easgd.protocol.security import Address, Keys
from easgd.server.keeper import SNAPSHOT_SECONDS
from easgd.server.members import Limits
from easgd.server.metrics import serving_metrics
from easgd.server.service import Service
from easgd.server.zmq_front import ZmqFront
from easgd.util.checks import require
from easgd.util.clock import SYSTEM_CLOCK
from easgd.util.logs import log_to_file
from easgd.util.signals import StopRequest

logger = logging.getLogger("easgd")

RECOVERY_LINGER_SECONDS = 15.0


class ExitRule:
    """A center exits once its job has ended, its weights are on disk, and nobody is waiting for them."""

    def __init__(self, service: Service, linger: float) -> None:
        self._service = service
        self._linger = linger
        self._exit_at: float | None = None
        self._has_warned = False

    def is_due(self, now: float) -> bool:
        service = self._service
        if (outcome := service.outcome()) is None:
            self._exit_at = None  # its owner may have extended it
            return False
        if cause := service.why_unsaved():
            if not self._has_warned:
                logger.warning("The job has ended, but %s. It stays up until it can; `easgd pull` gets them.", cause)
                self._has_warned = True
            # Whoever frees the space may be about to pull, and the export needs one more try.
            self._exit_at = now + max(self._linger, RECOVERY_LINGER_SECONDS)
        if self._exit_at is None:
            self._exit_at = now + self._linger
        # A job may have failed because of a worker that is stuck, and will never leave.
        is_awaited = service.is_being_pulled() or (outcome.succeeded and service.expects_workers())
        return now > self._exit_at and not is_awaited and not service.holds_unsaved_weights()


def join_lines(listening: Address, has_token: bool) -> str:
    host = listening.host
    notes = []
    if ipaddress.ip_address(host).is_unspecified:
        own = (
            entry.address
            for entries in psutil.net_if_addrs().values()
            for entry in entries
            if entry.family == socket.AF_INET
        )
        host = next((address for address in own if not ipaddress.ip_address(address).is_loopback), socket.gethostname())
        notes.append("From another network, use the address at which this machine is reached from there.")
    address = Address(host, listening.port)
    token = "EASGD_TOKEN_FILE=token " * has_token
    notes += ["The file `token` must hold this center's token."] * has_token
    return "\n".join(
        [
            "A worker joins with its experiment and data in place of the dots:",
            f"  {token}easgd train ... exchange=server {shlex.quote(f'exchange.address={address}')}",
            f'In your own script, give server="{address}".',
            *notes,
        ]
    )


def parse_arguments() -> argparse.Namespace:
    parser = new_parser("center", __doc__)
    parser.add_argument("--listen", default="127.0.0.1:29600", metavar="HOST:PORT", help="default: %(default)s")
    parser.add_argument("--dir", type=Path, required=True, help="for snapshots, curves, the summary and the model")
    parser.add_argument("--token-file", type=Path, metavar="FILE", help="instead of EASGD_TOKEN")
    parser.add_argument(
        "--metrics", metavar="[HOST:]PORT", help="serve Prometheus metrics; HOST is 127.0.0.1 if left out"
    )
    parser.add_argument("--job-id", metavar="NAME", help="name a new job, and refuse workers that resume another")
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
    is_name = arguments.job_id is None or bool(re.fullmatch(NAME_PATTERN, arguments.job_id))
    require(is_name, "--job-id", arguments.job_id, "up to 64 letters, digits, dots, dashes and underscores")
    limits = Limits(
        arguments.lost_after,
        arguments.absence,
        int(arguments.max_workers),
        int(arguments.max_parameters),
        arguments.stall,
        job_id=arguments.job_id,
    )
    stop = StopRequest()
    keys = Keys.find(arguments.token_file)
    metrics = arguments.metrics and Address.parse("127.0.0.1:" * arguments.metrics.isdigit() + arguments.metrics)
    with closing(ZmqFront(Address.parse(arguments.listen), keys)) as front, ExitStack() as cleanup:
        service = Service(arguments.dir, limits, arguments.snapshot_every)
        try:
            log_to_file(arguments.dir / "logs" / "center.log")
            logger.info("The center is listening on %s (%s)", front.address, "encrypted" if keys else "no token")
            if metrics:
                served_at = cleanup.enter_context(serving_metrics(metrics, service.describe))
                logger.info("Its metrics are at http://%s/metrics", served_at)
            if service.outcome() is None:
                logger.info("%s", join_lines(front.address, bool(keys)))
            exit_rule = ExitRule(service, arguments.linger)
            front.serve(service, until=lambda: bool(stop) or exit_rule.is_due(SYSTEM_CLOCK.now()))
        finally:
            summary = service.close()
    if cause := service.why_unsaved():
        raise OSError(f"{cause}; what it has gained since its last snapshot is lost")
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
