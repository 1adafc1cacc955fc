"""Libraries that only some users need."""

import importlib
from typing import Any

from easgd.util.errors import UsageError


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f'{purpose} needs an extra ({error}); in the checkout, run: pip install ".[{extra}]"'
        ) from None
