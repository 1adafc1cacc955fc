"""The files that every export has, and preparing one to cross a link: without its frozen weights, or as a template."""

import json
import logging
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from easgd import __version__
from easgd.core import sharding
from easgd.core.layout import Layout
from easgd.core.staging import CPU
from easgd.exchange.island.group import Island
from easgd.leasing import template
from easgd.util.errors import ExchangeError, UsageError
from easgd.util.files import write_json

logger = logging.getLogger("easgd")

WHOLE_FORMAT = 1
WITHOUT_FROZEN_FORMAT = 2
TRAINED_WEIGHTS = "trained.safetensors"


def label_export(folder: Path, task: str, format_version: int = WHOLE_FORMAT) -> None:
    write_json(folder / "easgd.json", {"format_version": format_version, "easgd": __version__, "task": task})
    for path in folder.rglob("*.safetensors"):  # the library lets only their owner read them
        shutil.copymode(folder / "easgd.json", path)


def find_export(folder: Path) -> Path:
    """Given the export itself, or the folder of its run."""
    if (folder / "model").is_dir():
        return folder / "model"
    if (folder / "workers").is_dir() or (folder / "snapshots").is_dir():
        raise UsageError(
            f"{folder} holds no model yet. A center writes it to its own folder when the job ends; before that, or on "
            "another machine, get it with: easgd pull HOST:PORT --output DIR"
        )
    return folder


def whole_center(layout: Layout, center: Tensor, island: Island) -> dict[str, Tensor]:
    """A collective under FSDP2. Only the leader gets the tensors."""
    shaped = dict(zip(layout.named, layout.shaped(center, CPU), strict=True))
    return sharding.on_host(shaped, is_kept=island.is_leader)


def save_center(path: Path, layout: Layout, center: Tensor, island: Island) -> None:
    """A collective under FSDP2. The leader writes the file."""
    tensors = whole_center(layout, center, island)
    if island.is_leader:
        save_file(tensors, path, metadata={"format": "pt"})


def has_frozen_weights(layout: Layout) -> bool:
    return any(not parameter.requires_grad for parameter in layout.model.parameters()) if layout.model else False


def leave_out_frozen(folder: Path, layout: Layout, center: Tensor, island: Island) -> None:
    """The rest gets another file name, or a loader would take it for the whole model and fill the gaps at random."""
    whole = [*folder.glob("model.safetensors*"), *folder.glob("model-*-of-*.safetensors")]
    if not (has_frozen_weights(layout) and island.decide("exporting", lambda: bool(whole))):
        return
    save_center(folder / TRAINED_WEIGHTS, layout, center, island)
    if island.is_leader:
        for path in whole:
            path.unlink()
        label_export(folder, json.loads((folder / "easgd.json").read_bytes())["task"], WITHOUT_FROZEN_FORMAT)


def template_of(
    export: Callable[[Tensor, Path], None], layout: Layout, island: Island, beat: Callable[[], None]
) -> bytes:
    """A collective, which gives the leader the result. It is empty if the export cannot be made into a template."""
    why = "it keeps its weights in no safetensors file, or its other files are too large"
    with ExitStack() as cleanup:
        try:
            made_folders: list[str] = []
            _together(island, lambda: made_folders.append(cleanup.enter_context(tempfile.TemporaryDirectory())))
            name = made_folders[0]
            exports = Path(name, "0"), Path(name, "1")
            probes = Path(name, "probe-0"), Path(name, "probe-1")
            for number, folder in enumerate(exports):
                probe = template.fill_with_probe_(layout.empty(), 2 * island.rank + number)
                for action in (
                    folder.mkdir,
                    partial(export, probe, folder),
                    partial(leave_out_frozen, folder, layout, probe, island),
                    partial(save_center, probes[number], layout, probe, island),
                ):
                    _together(island, action)
                    beat()
            if not island.is_leader:
                return b""
            if made := template.make(exports, probes, beat):
                return made
        except ExchangeError:
            raise
        except Exception as error:  # a full disk, say, which need not end the training
            why = str(error)
    if island.is_leader:
        logger.warning("`easgd pull` will give only this job's weights, and not its whole export: %s", why)
    return b""


def _together(island: Island, action: Callable[[], None]) -> None:
    """If it fails on one rank, all give up, or the others would wait for that one in their next collective."""
    failure = None
    try:
        action()
    except ExchangeError:
        raise
    except Exception as error:
        failure = repr(error)
    if cause := next(filter(None, island.poll("making a template", lambda: failure)), None):
        raise RuntimeError(cause)
