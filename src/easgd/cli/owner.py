"""What the commands of a job's owner share: naming a center, and asking it. None of this loads torch."""

import argparse
import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from easgd.cli.launched import running_center
from easgd.protocol import messages as m
from easgd.protocol.channel import OutOfReachError
from easgd.protocol.connection import Connection
from easgd.protocol.security import Address, Keys
from easgd.protocol.zmq_link import ZmqLink
from easgd.util.clock import wait_until
from easgd.util.errors import ExchangeError, UsageError
from easgd.util.ticker import Ticker

POLL_SECONDS = 0.2


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} must be above 0")
    return float(text)


def add_connection_flags(parser: argparse.ArgumentParser, timeout: float) -> None:
    parser.add_argument("--token-file", type=Path, metavar="FILE", help="instead of EASGD_TOKEN")
    meaning = "how long to try a center that does not answer (default: %(default)s)"
    parser.add_argument("--timeout", type=positive, default=timeout, metavar="SECONDS", help=meaning)


def center_or_folder(text: str, token_file: Path | None) -> tuple[Address, Keys | None] | Path:
    """The folder of a running launch stands for its center's address and token."""
    if (folder := Path(text).expanduser()).is_dir():
        return running_center(folder) or folder
    try:
        address = Address.parse(text)
    except UsageError:
        raise UsageError(f"{text!r} is neither a center's folder nor an address such as 127.0.0.1:29600") from None
    return address, Keys.find(token_file)


@contextmanager
def connected(address: Address, keys: Keys | None, command: str, timeout: float) -> Iterator[Connection]:
    with closing(Connection.over(ZmqLink(address, keys), command, timeout)) as connection:
        try:
            yield connection
        except OutOfReachError as error:
            raise ExchangeError(f"cannot reach {connection.link.name}: {error.__cause__}") from None


def settled(ask: Callable[[], m.Reply], seconds: float, if_late: str) -> m.Reply:
    """Ask until the center has an answer."""
    ticker = Ticker()
    reply: m.Reply = m.Ok()

    def is_settled() -> bool:
        nonlocal reply
        if isinstance(reply := ask(), m.Pending):
            ticker.show(f"Waiting, since {reply.reason}")
        return not isinstance(reply, m.Pending)

    wait_until(is_settled, seconds, POLL_SECONDS)
    if isinstance(reply, m.Pending):
        raise ExchangeError(f"after {seconds:g} s (--wait), {reply.reason}; {if_late}")
    if isinstance(reply, m.Rejected):
        raise UsageError(reply.reason)
    return reply


def printable(text: str) -> str:
    """Names and errors come from other machines, and must not move the cursor or recolour a terminal."""
    return "".join(letter if letter.isprintable() or letter == "\n" else ascii(letter)[1:-1] for letter in text)
