"""The center's last two snapshots on disk."""

import logging
import math
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from easgd.core.codec import TILE
from easgd.core.layout import STATISTICS
from easgd.util.files import atomic_file
from easgd.util.memory import bytes_of
from easgd.util.tensor_files import DamagedFileError, load_tensors

logger = logging.getLogger("easgd")

FORMAT_VERSION = 3
"""Format 2 has fewer of the job's `Gains`. Format 1 has none, and its streaming step is never adaptive."""
ALIGNMENT = 64
TILE_BYTES = 2**21
RUINOUS_GROWTH = 100.0


class Snapshots:
    def __init__(self, folder: Path) -> None:
        self._new, self._last, self._previous = (folder / f"{name}.pt" for name in ("new", "last", "previous"))
        self._scale = math.inf
        self.error: str | None = None
        """Why the last one failed, if it did."""

    def save(self, state: dict[str, Any], center: Iterable[Tensor] | None = None) -> bool:
        """`state` holds the live center, which workers go on moving. `center` gives its values of one moment."""
        try:
            with atomic_file(self._new) as file:
                _write_in_tiles(file, {"format_version": FORMAT_VERSION, **state}, center, self._new.parent)
            self._keep_if_ruined(state)
            if self._last.exists():
                self._last.replace(self._previous)
            self._new.replace(self._last)
        except (OSError, MemoryError, RuntimeError) as error:  # torch reports a full disk or memory as the last
            if str(error) != self.error:
                logger.warning("No snapshot was taken; the earlier ones are kept: %s", error)
            self.error = str(error)
            return False
        self.error = None
        return True

    def _keep_if_ruined(self, state: dict[str, Any]) -> None:
        """Two more snapshots would push the last good one out."""
        scale = _scale_of(state)
        before = self._scale
        if not scale <= RUINOUS_GROWTH * before and self._last.exists():
            if not (good := self._last.with_name("good.pt")).exists():
                with self._last.open("rb") as source, atomic_file(good) as target:
                    shutil.copyfileobj(source, target)
            logger.warning(
                "The center is probably ruined: its weights have grown %.3g times. The snapshot from before is %s. "
                "To go back, stop the center and the workers, move it to last.pt, and start new workers.",
                scale / before,
                good,
            )
            scale = math.inf
        # It may only double with each snapshot, so that ruin which takes several is noticed too.
        self._scale = scale if math.isinf(before) or math.isinf(scale) else min(scale, 2 * before)

    def load(self, *, read_only: bool = False) -> dict[str, Any] | None:
        """The newest that is whole. With `read_only`, a running center may rename them meanwhile."""
        for path in (self._new, self._last, self._previous):
            try:
                if path.exists():
                    state = load_tensors(path, FORMAT_VERSION)
                    self._scale = _scale_of(state)
                    return state
            except DamagedFileError as error:
                if not read_only:
                    path.replace(path.with_suffix(".damaged"))
                if not isinstance(error.__cause__, FileNotFoundError):
                    logger.warning("%s, and is %s", error, "skipped" if read_only else "set aside")
        return None


def _scale_of(state: dict[str, Any]) -> float:
    """The root mean square of the center's weights. Below 1, growth is no sign of ruin."""
    weights = [tensor for name, tensor in state["center"].items() if not name.endswith(STATISTICS)]
    tiles = [tile for tensor in weights for tile in tensor.flatten().split(TILE)]
    return math.sqrt(max(1.0, sum(float(tile.dot(tile)) for tile in tiles) / max(1, sum(map(len, tiles)))))


def _write_in_tiles(
    file: IO[bytes], state: dict[str, Any], center: Iterable[Tensor] | None, scratch_folder: Path
) -> None:
    """What `torch.save` would write, without a copy of the center.

    Torch reads a tensor once for its checksum and again to write it, so one that moves would come out damaged. Here it
    writes all but the tensors' data, and that is added a copied tile at a time.
    """
    storages = list({storage.data_ptr(): storage for storage in _storages(state)}.values())  # as torch numbers them
    live = next(_storages(state["center"])).data_ptr()
    with tempfile.TemporaryFile(dir=scratch_folder) as outline:
        with torch.serialization.skip_data():
            torch.save(state, outline)
        with zipfile.ZipFile(outline) as source, zipfile.ZipFile(file, "w") as target:
            for record in source.infolist():
                if number := record.filename.partition("/data/")[2]:
                    data = torch.empty(0, dtype=torch.uint8).set_(storages[int(number)])
                    assert len(data) == record.file_size
                    with target.open(_aligned(record.filename, file.tell()), "w", force_zip64=True) as out:
                        copies = (tile.clone() for tile in data.split(TILE_BYTES))
                        for tile in center if center is not None and data.data_ptr() == live else copies:
                            out.write(bytes_of(tile))
                elif not record.filename.endswith(".format_version"):  # which would promise torch's own offsets
                    target.writestr(record.filename, source.read(record))


def _storages(value: object) -> Iterator[torch.UntypedStorage]:
    if isinstance(value, torch.Tensor):
        yield value.untyped_storage()
    elif isinstance(value, dict):
        for item in value.values():
            yield from _storages(item)


def _aligned(name: str, offset: int) -> zipfile.ZipInfo:
    """A record that is padded so that its data can be memory-mapped."""
    record = zipfile.ZipInfo(name)
    record.CRC = 0
    padding = -(offset + len(record.FileHeader(zip64=True)) + 4) % ALIGNMENT
    record.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
    return record
