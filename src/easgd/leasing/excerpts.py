"""Finding the center's values in an export, so that they need not go back over the link that they came by.

Tensors are matched by their bytes, because an export may rename, reorder or cast them. Whatever matches nothing is sent
as it is, so the center ends with the very files that the worker wrote.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import accumulate
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from easgd.core.fragments import tiles
from easgd.protocol.messages import CHUNK_VALUES, EXCERPT_BYTES, Excerpt
from easgd.util.memory import digest


def find_excerpts(folder: Path, center: Sequence[Tensor], beat: Callable[[], None]) -> dict[Path, dict[int, Excerpt]]:
    """By file, and by offset in it. `center` has whole tensors, in the flat order."""

    @cache
    def starts_by_digest(dtype: torch.dtype) -> dict[str, int]:
        starts = {}
        for tensor, start in zip(center, accumulate(map(Tensor.numel, center), initial=0), strict=False):
            starts[digest(tensor.to(dtype))] = start
            beat()
        return starts

    found: dict[Path, dict[int, Excerpt]] = {}
    for path in filter(Path.is_file, folder.rglob("*.safetensors")):
        excerpts = found[path] = {}
        for offset, saved in _tensors_in(path):
            dtype = str(saved.dtype).removeprefix("torch.")
            if dtype in EXCERPT_BYTES and (start := starts_by_digest(saved.dtype).get(digest(saved))) is not None:
                for span in tiles(saved.numel(), CHUNK_VALUES):
                    excerpt = Excerpt(start + span.start, span.stop - span.start, dtype)
                    excerpts[offset + span.start * saved.itemsize] = excerpt
            beat()
    return found


def _tensors_in(path: Path) -> Iterator[tuple[int, Tensor]]:
    """Each with its offset. The format packs them without gaps, up to the end of the file."""
    offset = path.stat().st_size
    with suppress(SafetensorError), safe_open(path, "pt") as file:  # an export may give that name to any file
        for name in reversed(file.offset_keys()):
            tensor = file.get_tensor(name)
            offset -= tensor.nbytes
            yield offset, tensor
