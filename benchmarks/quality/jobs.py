"""The jobs. Their model is so small that two cores can do eight workers' arithmetic in real time."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from benchmarks.lab import REPOSITORY
from easgd.data.token_stream import Documents
from easgd.tasks.gpt import NextToken
from easgd.tasks.models.gpt import GPT, GPTConfig

BASE = REPOSITORY / "outputs" / "bench" / "base.pt"
"""The weights that the fine-tunes start from."""
LORA_RANK = 16
LORA_SCALE = 2.0


@dataclass(frozen=True)
class Job:
    overrides: tuple[str, ...]
    time: float = 1000
    """In steps of the fastest worker."""
    lr: float | None = None
    """None is the rate that the search found best for one machine."""
    title: str = ""


class Adapter(nn.Module):
    """LoRA (Hu et al. 2021, arXiv:2106.09685), as a parametrization of a frozen matrix."""

    def __init__(self, outputs: int, inputs: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.empty(LORA_RANK, inputs).uniform_(-(inputs**-0.5), inputs**-0.5))
        self.up = nn.Parameter(torch.zeros(outputs, LORA_RANK))

    def forward(self, weight: Tensor) -> Tensor:
        return torch.addmm(weight, self.up, self.down, alpha=LORA_SCALE)


class FineTune(NextToken):
    def __init__(self, model: GPTConfig, data: Documents, lora: bool = False) -> None:
        super().__init__(model, data)
        self._lora = lora

    def build_model(self) -> nn.Module:
        model = GPT(self._config)
        model.load_state_dict(torch.load(BASE))
        if self._lora:
            model.requires_grad_(False)
            for layer in [module for module in model.model.modules() if isinstance(module, nn.Linear)]:
                parametrize.register_parametrization(layer, "weight", Adapter(*layer.weight.shape))
        return model


def jobs(data: Path) -> dict[str, Job]:
    size = "model.vocab_size=257", "model.context=32", "model.width=64", "model.layers=1"
    gpt = "+experiment=gpt", *size, "train.batch_size=8", "eval.batch_size=128"
    # With the shipped 3% of so short a run as its warm-up, the loss would depend more on the seed than on the method.
    muon = *gpt, f"data.train='{data}/tinyshakespeare/input.txt'", "schedule.warmup=0.2"
    adamw = *muon, "optimizer.name=adamw"
    comments = f"data.train='{data}/goemotions/train.tsv'", "data.header=false", "data.text_column=0"
    like_trainer = "optimizer.name=adamw", "optimizer.beta2=0.999", "optimizer.weight_decay=0", "schedule.warmup=0.05"
    full = *gpt, *comments, *like_trainer, f"task._target_={__name__}.FineTune"
    lora = *full, "+task.lora=true"
    all_weights = Job(full, 500, 2e-4, "Fine-tune of all weights")
    return {
        "base": Job(adamw, 4000, 7e-3, "The model that the fine-tunes start from"),
        "full": all_weights,
        "lora": Job(lora, 500, 1e-3, "LoRA fine-tune"),
        "full-best": Job(full, 500, None, "Fine-tune of all weights, best rate"),
        "lora-best": Job(lora, 500, None, "LoRA fine-tune, best rate"),
        "full-high": Job(full, 500, 3e-2, "Fine-tune of all weights, four times the best rate"),
        "adamw": Job(adamw, 1000, None, "Pre-training with AdamW, best rate"),
        "muon": Job(muon, 1000, None, "Pre-training with Muon, best rate"),
        "adamw-low": Job(adamw, 1000, 1e-3, "Pre-training with AdamW, customary rate"),
        "muon-low": Job(muon, 1000, 1e-3, "Pre-training with Muon, customary rate"),
        "long": replace(all_weights, time=5000, title="Fine-tune of all weights, ten times longer"),
        "constant": Job((*full, "schedule.name=constant"), 500, 2e-4, "Fine-tune of all weights, constant rate"),
        "constant-high": Job((*full, "schedule.name=constant"), 2000, 7e-3, "A longer one at a constant, high rate"),
        "sgd": Job((*full, "optimizer.name=sgd"), 500, 3e-3, "Fine-tune of all weights with SGD"),
    }
