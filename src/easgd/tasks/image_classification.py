"""`+experiment=cifar`: classify images that are sorted into a folder for each class."""

import json
from dataclasses import asdict, dataclass
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from easgd.data.cache import cached
from easgd.data.labels import HeldOutShare, Targets, stratified_split
from easgd.data.readers.images import listing, read_images
from easgd.data.readers.source import Source
from easgd.tasks.base import Split
from easgd.tasks.classification import Classification
from easgd.tasks.models.convnet import ConvNet, ConvNetConfig
from easgd.util.errors import UsageError
from easgd.util.files import write_json
from easgd.util.memory import digest_all

MAX_PIXEL_BYTES = 8e9
SPLIT_FOLDERS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}

Examples = list[tuple[str, PurePosixPath, Tensor]]
"""Class, path and pixels."""


@dataclass
class ImageData:
    """`configs/experiment/cifar.yaml` explains each field."""

    train: str | None = None
    val: str | None = None
    test: str | None = None
    balance: bool = False
    val_share: HeldOutShare = 0.1
    test_share: HeldOutShare = 0.1
    seed: int = 0


class ImageClassification(Classification):
    def __init__(self, model: ConvNetConfig, data: ImageData) -> None:
        if data.train is None:
            raise UsageError("this experiment needs images: add data.train=FOLDER, with a folder in it for each class")
        names: dict[Split, str | None] = {"train": data.train, "val": data.val, "test": data.test}
        sources = {split: Source(f"data.{split}", name) for split, name in names.items() if name}
        key = [asdict(data) | {"balance": None}, model.image_size, list(map(listing, sources.values()))]
        self._prepared = cached("images-v1", key, lambda: _prepare(sources, data, model.image_size))
        self._config = model
        super().__init__(Targets(**self._prepared["targets"]), data.balance, self._prepared["notes"])

    def build_model(self) -> nn.Module:
        return ConvNet(self._config, len(self._names))

    def inputs(self, split: Split, rows: Tensor) -> tuple[Tensor, ...]:
        return (self._prepared["images"][split][rows],)

    def fingerprint(self) -> str:
        return str(self._prepared["fingerprint"])

    def export(self, model: nn.Module, folder: Path) -> None:
        super().export(model, folder)
        write_json(folder / "config.json", asdict(self._config))


def load_model(folder: Path, classes: int) -> tuple[ConvNet, int]:
    """From an export: the model, and the size of its images."""
    config = ConvNetConfig(**json.loads((folder / "config.json").read_bytes()))
    model = ConvNet(config, classes).eval()
    model.load_state_dict(load_file(folder / "model.safetensors"))
    return model, config.image_size


def _prepare(sources: dict[Split, Source], data: ImageData, size: int) -> dict[str, Any]:
    splits: dict[Split, Examples] = {}
    for split, source in sources.items():
        found = _read(source, size, split)
        if split not in found:
            raise source.error(f"has no {split} images")
        splits |= found if split == "train" else {split: found[split]}
    shares: dict[Split, float] = {"val": data.val_share, "test": data.test_share}
    train, missing = splits["train"], {split: share for split, share in shares.items() if split not in splits}
    for split, rows in stratified_split([(label,) for label, _, _ in train], missing, data.seed).items():
        splits[split] = [train[row] for row in rows]
    names = sorted({label for examples in splits.values() for label, _, _ in examples})
    if len(names) < 2:
        raise sources["train"].error(f"has only the class {names[0]!r}; it needs a folder for each of at least two")
    ids, none = {name: index for index, name in enumerate(names)}, torch.empty(0, size, size, 3, dtype=torch.uint8)
    images = {split: torch.stack([row[2] for row in rows]) if rows else none for split, rows in splits.items()}
    targets = {split: torch.tensor([ids[row[0]] for row in rows], dtype=torch.long) for split, rows in splits.items()}
    return {
        "images": images,
        "targets": vars(Targets(names, targets)),
        "fingerprint": digest_all([part[split] for split in sorted(splits) for part in (images, targets)], str(names)),
        "notes": [note for source in sources.values() for note in source.notes],
    }


def _read(source: Source, size: int, usual: Split) -> dict[Split, Examples]:
    """An image's class is the first folder in its path that neither names a split nor holds all the images."""
    images = []
    for path, pixels in read_images(source, size):
        images.append((path, pixels))
        if len(images) * pixels.nbytes > MAX_PIXEL_BYTES:
            raise source.error(f"passes the limit of {MAX_PIXEL_BYTES / 1e9:g} GB of pixels; lower model.image_size")
    folders = {
        path.parent: [part for part in path.parent.parts if part.lower() not in SPLIT_FOLDERS] for path, _ in images
    }
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*folders.values(), strict=False))))
    depth = shared - 1 if shared and all(len(parts) == shared for parts in folders.values()) else shared
    splits: dict[Split, Examples] = {}
    for path, pixels in sorted(images, key=lambda image: image[0]):
        if len(folders[path.parent]) <= depth:
            raise source.error(
                f"has {path} outside any class's folder; move it, or give the folder that has the classes"
            )
        named = [SPLIT_FOLDERS[part.lower()] for part in path.parent.parts if part.lower() in SPLIT_FOLDERS]
        splits.setdefault(named[-1] if named else usual, []).append((folders[path.parent][depth], path, pixels))
    return splits
