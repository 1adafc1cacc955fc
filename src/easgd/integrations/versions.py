"""The versions of Hugging Face's libraries with which `Trainer` can be made elastic."""

import re

from easgd.util.errors import UsageError
from easgd.util.extras import import_extra

# For each, the oldest that works, and the next major version.
RANGES = {
    # Before 5.3, the training loop is one method, with no place between building the optimizer and the first batch.
    "transformers": ("5.3", "6"),
    # Before 1.14, it puts DistributedDataParallel around a model that has been prepared without it.
    "accelerate": ("1.14", "2"),
}


def check_versions() -> None:
    for name, (oldest, beyond) in RANGES.items():
        version = import_extra(name, "hf", "easgd.hf").__version__
        if not _numbers(oldest) <= _numbers(version) < _numbers(beyond):
            raise UsageError(
                f'easgd.hf cannot work with {name} {version}; run: pip install "{name}>={oldest},<{beyond}"'
            )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
