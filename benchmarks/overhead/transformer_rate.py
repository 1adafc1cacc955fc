"""The step rate of a transformer the size of GPT-2 small, against no exchange."""

import statistics
import time
from typing import Any

import torch
from torch.nn import functional

import easgd
from easgd.tasks.models.gpt import GPT, GPTConfig

TAU, ROUNDS, BATCH = 64, 3, 8
FULL_SIZE = GPTConfig(vocab_size=50_304, context=1024, width=768, layers=12, heads=12)
TINY = GPTConfig(context=16, width=64, layers=1)


def measure(shape: GPTConfig, device: torch.device, settings: dict[str, Any]) -> dict[str, Any]:
    """Periods with the exchange take turns with periods of the bare local optimizer, on the same model."""
    torch.manual_seed(0)
    model = GPT(shape).to(device)
    ids = torch.randint(shape.vocab_size, (BATCH, shape.context + 1), device=device)
    local = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    elastic = easgd.ElasticOptimizer(local, tau=TAU, model=model, **settings)

    def seconds(optimizer: torch.optim.Optimizer) -> float:
        began = time.perf_counter()
        for _ in range(TAU):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                loss = functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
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
