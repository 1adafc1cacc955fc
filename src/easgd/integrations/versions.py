"""The versions of transformers whose `Trainer` can be made elastic. Nothing here imports that class."""

import re

from easgd.util.errors import UsageError

# Before 5.3, the training loop is one method, with no place between building the optimizer and the first batch.
OLDEST = (5, 3)
FIRST_UNKNOWN = (6, 0)
REMEDY = 'run: pip install "transformers>=5.3,<6"'


def check_version(version: str) -> None:
    if not OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) < FIRST_UNKNOWN:
        raise UsageError(f"easgd.hf cannot make the Trainer of transformers {version} elastic; {REMEDY}")
