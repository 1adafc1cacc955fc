"""Steer a standalone center's job:

    easgd control HOST:PORT set train.epochs=30 optimizer.lr=1e-4
    easgd control HOST:PORT retire WORKER
    easgd control HOST:PORT finish

`set` lasts through restarts, and a larger budget extends a job that has finished. `retire` lets one worker deliver its
work and leave. `finish` ends the job now, with its last evaluation and its export. For a job of `easgd launch`, or if
no center is running, give the job's folder in place of the address.
"""

import argparse
import sys
import uuid
from pathlib import Path
from typing import Any

from easgd.cli import owner
from easgd.cli.command import exit_code, new_parser
from easgd.cli.console import log_to_console
from easgd.protocol import messages as m
from easgd.util.errors import ExchangeError, UsageError


def order_of(action: str, words: list[str]) -> m.Order:
    if not all(word.isprintable() for word in words):
        raise UsageError("an argument has characters that cannot be printed")
    fields: dict[str, Any] = {"id": uuid.uuid4().hex, "action": action}
    if action == "set":
        if not words or not all("=" in word for word in words):
            raise UsageError("set takes one or more settings, such as train.epochs=30")
        fields["settings"] = settings = dict(word.split("=", 1) for word in words)
        if len(settings) < len(words):
            raise UsageError("a key is given twice")
    elif len(words) != (action == "retire"):
        raise UsageError("retire takes one worker's name" if action == "retire" else "finish takes no arguments")
    elif words:
        fields["worker"] = words[0]
    return m.Order(**fields)


def control(arguments: argparse.Namespace) -> None:
    order = order_of(arguments.action, arguments.words)
    center = owner.center_or_folder(arguments.center, arguments.token_file)
    if_late = "the order stands, and `easgd status` shows how it goes on"
    if isinstance(center, Path):
        from easgd.server import stopped  # it loads torch

        reply = owner.settled(lambda: stopped.carry_out(center, order), 0, if_late)
    else:
        log_to_console(leads_node=True)  # a folder's center would log what is printed anyway
        with owner.connected(*center, "easgd.control", arguments.timeout) as connection:
            reply = owner.settled(lambda: connection.call(order)[0], arguments.wait, if_late)
    if not isinstance(reply, m.Done):
        raise ExchangeError(f"the center gave no answer to the order: {reply}")
    print(owner.printable(reply.text))


def main() -> int:
    parser = new_parser("control", __doc__)
    parser.add_argument("center", metavar="HOST:PORT|DIR")
    parser.add_argument("action", choices=["set", "retire", "finish"])
    parser.add_argument("words", nargs="*", metavar="KEY=VALUE|WORKER")
    owner.add_connection_flags(parser, timeout=10.0)
    meaning = "how long to wait until the order has been carried out (default: %(default)s)"
    parser.add_argument("--wait", type=owner.positive, default=600.0, metavar="SECONDS", help=meaning)
    arguments = parser.parse_intermixed_args()
    return exit_code(lambda: control(arguments))


if __name__ == "__main__":
    sys.exit(main())
