"""What the machines of a `Trainer`'s job must have in common, beyond their tensors and their data."""

import hashlib
import json
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

# These say where a model came from, and not what it computes. The base model is compared by its weights.
INCIDENTAL = ("base_model_name_or_path", "revision", "inference_mode", "peft_version", "auto_mapping", "runtime_config")
# The last ones are TRL's.
STEP_ARGUMENTS = ("max_grad_norm", "label_smoothing_factor", "neftune_noise_alpha", "optim_args", "beta", "loss_type")


def adapter_settings(model: nn.Module) -> dict[str, str]:
    settings = {}
    for name, config in getattr(model, "peft_config", {}).items():
        for key, value in config.to_dict().items():
            text = json.dumps(value, sort_keys=True, default=lambda v: sorted(v) if isinstance(v, set) else str(v))
            if key not in INCIDENTAL:
                owner = "the adapter" if name == "default" else f"the adapter {name}"
                settings[f"{owner}'s {key}"] = text.replace('"', "") if len(text) < 400 else _digest(text)
    return settings


def step_settings(args: Any, model: nn.Module) -> dict[str, str]:
    """Those that shape a local step, beside the optimizer's own. A machine that differs in one is warned."""
    settings = {name: getattr(args, name, None) for name in STEP_ARGUMENTS}
    if isinstance(config := getattr(model, "config", None), PreTrainedConfig):
        settings |= {f"the model's {key}": value for key, value in config.to_dict().items() if "drop" in key}
    return {
        key: f"{value:g}" if isinstance(value, int | float) else repr(value)[:200] for key, value in settings.items()
    }


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
