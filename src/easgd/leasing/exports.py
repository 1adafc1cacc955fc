"""The files that every export has, and leaving its frozen weights out before it crosses a link."""

import json
import shutil
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from easgd import __version__
from easgd.core import sharding
from easgd.core.layout import Layout
from easgd.core.staging import CPU
from easgd.exchange.island.group import Island
from easgd.util.files import write_json

WHOLE_FORMAT, WITHOUT_FROZEN_FORMAT = 1, 2
TRAINED_WEIGHTS = "trained.safetensors"


def label_export(folder: Path, task: str, format_version: int = WHOLE_FORMAT) -> None:
    write_json(folder / "easgd.json", {"format_version": format_version, "easgd": __version__, "task": task})
    for path in folder.rglob("*.safetensors"):  # the library lets only their owner read them
        shutil.copymode(folder / "easgd.json", path)


def save_center(path: Path, layout: Layout, center: Tensor, island: Island) -> None:
    """A collective under FSDP2. The leader writes the file."""
    shaped = dict(zip(layout.named, layout.shaped(center, CPU), strict=True))
    tensors = sharding.on_host(shaped, is_kept=island.is_leader)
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
