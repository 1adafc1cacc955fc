"""Distributed Elastic Averaging SGD for PyTorch.

The names in `__all__` are the library's public surface. Submodules are internal unless the docs name them.
"""

import importlib
from typing import TYPE_CHECKING, Any

from easgd.util.errors import DivergedError, ExchangeError

if TYPE_CHECKING:
    from easgd.leasing.sampler import ElasticSampler
    from easgd.optim.gradients import clip_grad_norm_
    from easgd.optim.optimizer import EASGD, ElasticOptimizer
    from easgd.optim.recorder import Recorder

__version__ = "0.3.0"
__all__ = [
    "EASGD",
    "DivergedError",
    "ElasticOptimizer",
    "ElasticSampler",
    "ExchangeError",
    "Recorder",
    "clip_grad_norm_",
]

# These load torch, which takes seconds, so they are imported when first used.
_MODULES = {
    "EASGD": "optim.optimizer",
    "ElasticOptimizer": "optim.optimizer",
    "ElasticSampler": "leasing.sampler",
    "Recorder": "optim.recorder",
    "clip_grad_norm_": "optim.gradients",
}


def __getattr__(name: str) -> Any:
    if name == "hf":
        return importlib.import_module("easgd.hf")
    if name not in _MODULES:
        raise AttributeError(f"module 'easgd' has no attribute {name!r}")
    return getattr(importlib.import_module(f"easgd.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
