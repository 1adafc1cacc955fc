"""What the machines of a `Trainer`'s job must have in common, beyond their tensors."""

import hashlib
import json
import os
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset

# These say where a model came from, and not what it computes. The base model is compared by its weights.
INCIDENTAL = ("base_model_name_or_path", "revision", "inference_mode", "peft_version", "auto_mapping", "runtime_config")
SAMPLED_ROWS = 32


def adapter_settings(model: nn.Module) -> dict[str, str]:
    settings = {}
    for name, config in getattr(model, "peft_config", {}).items():
        for key, value in config.to_dict().items():
            text = json.dumps(value, sort_keys=True, default=lambda v: sorted(v) if isinstance(v, set) else str(v))
            if key not in INCIDENTAL:
                owner = "the adapter" if name == "default" else f"the adapter {name}"
                settings[f"{owner}'s {key}"] = text.replace('"', "") if len(text) < 400 else _digest(text)
    return settings


def data_settings(**datasets: Any) -> dict[str, str]:
    """A digest of a few rows, which tells files apart, and splits that were drawn without a seed.

    A stream gives none, and nor do rows that are augmented as they are read.
    """
    settings: dict[str, str] = {}
    for name, dataset in datasets.items():
        if isinstance(dataset, Mapping):
            settings |= data_settings(**{f"{name} ({key})": part for key, part in dataset.items()})
        elif isinstance(dataset, Sized) and len(dataset) and not isinstance(dataset, IterableDataset):
            digest = _sample_digest(dataset)
            if digest == _sample_digest(dataset):
                settings[f"the digest of some {name} rows"] = digest
    return settings


def _sample_digest(dataset: Any) -> str:
    rows = np.linspace(0, len(dataset) - 1, SAMPLED_ROWS).astype(int).tolist()
    return _digest(json.dumps([_exact_parts(dataset[row]) for row in rows]))


def _exact_parts(value: Any) -> Any:
    """Whole numbers and texts. Another machine may round fractions otherwise, and keep a file elsewhere."""
    if isinstance(value, Mapping):
        return [_exact_parts(value[key]) for key in sorted(value)]
    if isinstance(value, list | tuple):
        return [_exact_parts(item) for item in value]
    if isinstance(value, Tensor):
        return None if torch.is_floating_point(value) else _exact_parts(value.tolist())
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist() if value.dtype.kind in "iub" else None
    if isinstance(value, str):
        return None if os.path.isfile(value) else value  # noqa: PTH113 (pathlib's raises for a long text)
    return value if isinstance(value, int) else None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
