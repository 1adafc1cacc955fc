"""Libraries that only some users need."""

import importlib
import shlex
from typing import Any

from easgd.util.errors import UsageError

# As in pyproject.toml. The advice names these and not easgd, which pip may have no way to find again.
EXTRAS = {
    "tables": ["openpyxl>=3.1", "pyarrow>=15"],
    "hf": ["accelerate>=1.14,<2", "datasets>=4", "peft>=0.18.1", "transformers>=5.3,<6", "trl>=0.26"],
}


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        command = shlex.join(["pip", "install", *EXTRAS[extra]])
        raise UsageError(f"{purpose} needs the extra easgd[{extra}] ({error}); run: {command}") from None
