"""The step rate of a transformer the size of GPT-2 small, against no exchange."""

import statistics
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import easgd

TAU, ROUNDS = 64, 3


@dataclass(frozen=True)
class Shape:
    width: int = 768
    layers: int = 12
    vocabulary: int = 50_304
    context: int = 1024
    batch: int = 8


class Transformer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.tokens, self.positions = (
            nn.Embedding(shape.vocabulary, shape.width),
            nn.Embedding(shape.context, shape.width),
        )
        nn.init.normal_(self.tokens.weight, std=0.02)
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        layer = nn.TransformerEncoderLayer(shape.width, shape.width // 64, 4 * shape.width, **options)
        self.layers = nn.TransformerEncoder(layer, shape.layers, nn.LayerNorm(shape.width), enable_nested_tensor=False)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(shape.context), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        """The loss of predicting each next token, from ids (batch, context + 1)."""
        states = self.layers(self.tokens(ids[:, :-1]) + self.positions.weight, self.mask, is_causal=True)
        return functional.cross_entropy(
            functional.linear(states, self.tokens.weight).flatten(0, 1), ids[:, 1:].flatten()
        )


def measure(shape: Shape, device: torch.device, settings: dict[str, Any]) -> dict[str, Any]:
    """Periods with the exchange take turns with periods of the bare local optimizer, on the same model."""
    torch.manual_seed(0)
    model = Transformer(shape).to(device)
    ids = torch.randint(shape.vocabulary, (shape.batch, shape.context + 1), device=device)
    local = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    elastic = easgd.ElasticOptimizer(local, tau=TAU, model=model, **settings)

    def seconds(optimizer: torch.optim.Optimizer) -> float:
        began = time.perf_counter()
        for _ in range(TAU):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                loss = model(ids)
            loss.backward()
            optimizer.step()
        loss.item()
        if device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return time.perf_counter() - began

    seconds(elastic)  # joins, and warms up
    rounds = [(seconds(local), seconds(elastic)) for _ in range(ROUNDS)]
    elastic.finish()
    return {
        "weights": sum(parameter.numel() for parameter in model.parameters()),
        "silent_ms_per_step": 1e3 * statistics.median(alone for alone, _ in rounds) / TAU,
        "rates": sorted(alone / coupled for alone, coupled in rounds),
    }
