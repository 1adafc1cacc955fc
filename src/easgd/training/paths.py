"""Saving the paths of all workers and of the center, and drawing those of a model with two weights."""

import logging
from pathlib import Path

import torch
from torch import Tensor

from easgd.exchange.collective.group import RankGroup
from easgd.reporting.board import show_picture
from easgd.reporting.curves import Curves
from easgd.training.worker import Worker
from easgd.util.tensor_files import save_tensors

logger = logging.getLogger("easgd")

PATHS_FORMAT = 1


def save_paths(worker: Worker, ranks: RankGroup, folder: Path) -> None:
    """A collective, if the run records its paths."""
    if worker.recorder is None:
        return
    own = worker.recorder.paths()
    shares = ranks.gather({name: path.tolist() for name, path in own.items()}, "gathering the paths")
    if ranks.rank:
        return
    paths = [{name: torch.tensor(path, dtype=own[name].dtype) for name, path in share.items()} for share in shares]
    save_tensors(folder / "paths.pt", {"format_version": PATHS_FORMAT, "workers": paths})
    if (
        worker.layout.size == 2
        and worker.task.size("val")
        and (paths := [path for path in paths if len(path["steps"])])
    ):
        from easgd.reporting.pictures import paths_figure  # matplotlib is slow to import

        rows = torch.arange(min(worker.task.size("val"), worker.config.eval.batch_size))

        def loss(point: Tensor) -> float:
            return worker.metrics(worker.measure(point, "val", rows), len(rows))["loss"]

        # A worker sees the center only while it trains, and any of them may have come late.
        center = max((path["center"] for path in paths), key=len)
        paths_figure([path["worker"] for path in paths], center, loss).savefig(folder / "paths.png")
        show_picture(Curves(folder / "tensorboard"), folder / "paths.png")
        logger.info("The paths are drawn in %s", folder / "paths.png")
