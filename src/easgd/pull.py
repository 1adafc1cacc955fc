"""Get the model from a center, or from its folder, while training goes on:

    easgd pull HOST:PORT --output model
    easgd pull outputs/center --output model --best

For a job of easgd.train or ElasticTrainer it is a whole export. For any other, it is model.safetensors with the weights
by name. Either way it is the center of one moment.
"""

import argparse
import json
import logging
import math
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from easgd.cli import owner
from easgd.cli.command import exit_code, new_parser
from easgd.cli.console import log_to_console
from easgd.core.layout import variances_among
from easgd.core.manifest import split
from easgd.leasing import template
from easgd.protocol import messages as m
from easgd.protocol.connection import Connection
from easgd.reporting.summary import format_metrics
from easgd.server import stopped
from easgd.server.pulls import ALIVE_SECONDS
from easgd.util.clock import Timer
from easgd.util.disk import writing
from easgd.util.errors import ExchangeError, UsageError
from easgd.util.files import atomic_folder, write_json
from easgd.util.memory import bytes_of
from easgd.util.ticker import Ticker

logger = logging.getLogger("easgd")

RECEIPT = "pulled.json"
TRIES = 3


class Pulled(NamedTuple):
    offer: m.Offer
    center: Tensor
    template: bytes


def download(connection: Connection, best: bool, wait: float) -> Pulled:
    """If the center restarts meanwhile, it begins again, since the parts would no longer belong together."""
    for _ in range(TRIES):
        start = m.PullStart(uuid.uuid4().hex, best)
        try:
            if pulled := _download_once(connection, start, wait):
                return pulled
        finally:
            with suppress(ExchangeError), connection.within(2.0):  # the center also drops a pull that has gone quiet
                connection.call(m.PullEnd(start.id))
    raise ExchangeError(f"{connection.link.name} lost track of this pull {TRIES} times; is it restarting?")


def _download_once(connection: Connection, start: m.PullStart, wait: float) -> Pulled | None:
    offer = owner.settled(lambda: connection.call(start)[0], wait, "try again later")
    if not isinstance(offer, m.Offer):
        raise ExchangeError(f"{connection.link.name} offered no model: {offer}")
    center = torch.empty(sum(math.prod(shape) for _, shape in offer.weights), dtype=getattr(torch, offer.dtype))
    files = torch.empty(offer.template_size, dtype=torch.uint8)
    parts = [(m.PullPart(start.id, "center", n), part) for n, part in enumerate(center.split(m.CHUNK_VALUES))]
    parts += [(m.PullPart(start.id, "template", n), part) for n, part in enumerate(files.split(m.CHUNK_VALUES))]
    parts = [(request, part) for request, part in parts if len(part)]
    total = center.nbytes + files.nbytes
    ticker = Ticker()
    before = connection.channel.bytes_moved
    since_alive = Timer(connection.clock)
    for request, _ in parts[: m.MAX_WINDOW]:
        connection.channel.send(request)
    for index, (_, part) in enumerate(parts):
        while (answer := connection.poll()) is None or isinstance(answer.reply, m.Ok):
            if since_alive.seconds > ALIVE_SECONDS:
                connection.channel.send(m.PullAlive(start.id))
                since_alive.restart()
            moved = connection.channel.bytes_moved - before
            ticker.show("Pulling the model", min(1.0, moved / total), moved)
        if not isinstance(answer.reply, m.Chunk) or len(answer.payload) != part.nbytes:
            return None
        bytes_of(part)[:] = answer.payload
        if index + m.MAX_WINDOW < len(parts):
            connection.channel.send(parts[index + m.MAX_WINDOW][0])
        moved = connection.channel.bytes_moved - before
        ticker.show("Pulling the model", (index + 1) / len(parts), moved)
    return Pulled(offer, center, bytes(bytes_of(files)) if len(files) else b"")


def check_output(output: Path) -> None:
    """It is replaced as a whole, so it may hold nothing that a pull has not put there."""
    for path in (output, *output.parents):
        if path.exists() and not path.is_dir():
            raise UsageError(f"{path} is a file; give a folder as --output")
    if Path.cwd().is_relative_to(output):
        raise UsageError("--output cannot be the current folder, or one above it; give a new one")
    ours: set[str] = set()
    with suppress(OSError, ValueError, KeyError, TypeError):
        ours = {RECEIPT, *json.loads((output / RECEIPT).read_bytes())["files"]}
    if others := sorted(set(_files_in(output)) - ours):
        raise UsageError(f"--output {output} holds {others[0]}, which no pull has put there; give a new folder")


def write(pulled: Pulled, best: bool, output: Path) -> None:
    offer = pulled.offer
    lacking = []
    weights = dict(zip((name for name, _ in offer.weights), split(pulled.center, offer.weights), strict=True))
    weights |= {name: weights[name].clamp(min=0) for name in variances_among(weights)}
    check_output(output)
    with writing(f"the model to {output}"), atomic_folder(output) as folder:
        if pulled.template:
            lacking = template.fill(pulled.template, weights, folder)
        else:
            save_file(
                {name: part.clone() for name, part in weights.items()}, folder / "model.safetensors", {"format": "pt"}
            )
        about = {"best": best, "exchanges": offer.exchanges, "step": offer.step, "metrics": offer.metrics}
        write_json(folder / RECEIPT, {"format_version": 1, **about, "files": _files_in(folder)})
        for path in folder.rglob("*.safetensors"):  # the library lets only their owner read them
            shutil.copymode(folder / RECEIPT, path)
    if lacking:
        logger.warning("Only a worker can make %s, so only the job's final export has that.", ", ".join(lacking))
    if offer.lacks_template:
        logger.warning("No worker has sent the center the export's other files, so these are only the weights by name.")


def _files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


@contextmanager
def _source(arguments: argparse.Namespace) -> Iterator[Connection]:
    if isinstance(source := owner.center_or_folder(arguments.center, arguments.token_file), Path):
        link, age = stopped.link_to_snapshot(source)
        logger.info("The last snapshot in %s is %s old.", source, timedelta(seconds=round(age)))
        with closing(Connection.over(link, "easgd.pull", arguments.timeout)) as connection:
            yield connection
    else:
        with owner.connected(*source, "easgd.pull", arguments.timeout) as connection:
            yield connection


def pull(arguments: argparse.Namespace) -> None:
    check_output(output := arguments.output.expanduser().resolve())
    with _source(arguments) as connection:
        pulled = download(connection, arguments.best, arguments.wait)
    write(pulled, arguments.best, output)
    offer = pulled.offer
    when = f"after {offer.exchanges:,} exchanges" if offer.step is None else f"of step {offer.step:,}"
    metrics = format_metrics({name: value for name, value in offer.metrics.items() if value is not None})
    which = ("best " if offer.keeps_best else "last evaluated ") * arguments.best
    if arguments.best and not offer.keeps_best:
        print("This job keeps no best center, as it sets neither load_best_model_at_end nor the sampler's `best`.")
    figures = f" ({metrics})" if metrics else ""
    print(owner.printable(f"The {which}center {when}{figures} is in {arguments.output}."))


def main() -> int:
    parser = new_parser("pull", __doc__)
    parser.add_argument("center", metavar="HOST:PORT|DIR")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="a new folder, or an earlier pull's")
    parser.add_argument("--best", action="store_true", help="the best center that was evaluated, not the current one")
    owner.add_connection_flags(parser, timeout=30.0)
    meaning = "how long to wait for a center that is busy (default: %(default)s)"
    parser.add_argument("--wait", type=owner.positive, default=600.0, metavar="SECONDS", help=meaning)
    arguments = parser.parse_args()
    log_to_console(leads_node=True)
    return exit_code(lambda: pull(arguments))


if __name__ == "__main__":
    sys.exit(main())
