"""A decoder-only transformer, and drawing tokens from it.

It has Llama's design and tensor names (RMSNorm, rotary positions, SwiGLU), so other tools can load its export.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn import functional

from easgd.util.checks import require
from easgd.util.limits import BelowOne, Count

ROTARY_BASE, NORM_EPSILON, INITIAL_DEVIATION = 10_000.0, 1e-5, 0.02

Cache = dict[nn.Module, tuple[Tensor, Tensor]]
"""Each attention layer's keys and values for the tokens so far."""


@dataclass
class GPTConfig:
    """`configs/size/1m.yaml` explains each field."""

    vocab_size: Annotated[int, Meta(gt=256, description="at least 257: every byte, and the end of a text")] = 1024
    context: Count = 128
    width: Count = 128
    layers: Count = 4
    heads: Count = 4
    dropout: BelowOne = 0.0

    def __post_init__(self) -> None:
        rule = f"a multiple of twice model.heads, which is {self.heads}"
        require(self.width % (2 * self.heads) == 0, "model.width", self.width, rule)

    @property
    def inner_width(self) -> int:
        """SwiGLU's three matrices are then about as large as the usual two at four times the width."""
        return 32 * math.ceil(8 * self.width / 3 / 32)

    def as_llama(self) -> dict[str, Any]:
        """A `config.json` for Hugging Face's libraries."""
        return {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            **{theirs: getattr(self, ours) for ours, theirs in _LLAMA_KEYS.items()},
            "intermediate_size": self.inner_width,
            "rms_norm_eps": NORM_EPSILON,
            "rope_theta": ROTARY_BASE,
            "tie_word_embeddings": True,
        }

    @classmethod
    def from_llama(cls, config: dict[str, Any]) -> "GPTConfig":
        return cls(**{ours: config[theirs] for ours, theirs in _LLAMA_KEYS.items()})


_LLAMA_KEYS = {
    "vocab_size": "vocab_size",
    "context": "max_position_embeddings",
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
}


def rotate(vectors: Tensor, rotation: tuple[Tensor, Tensor]) -> Tensor:
    """Turns each pair of coordinates, i and i + size / 2, by an angle that grows with the position."""
    cosines, sines = rotation
    return (vectors * cosines + vectors.roll(vectors.shape[-1] // 2, -1) * sines).to(vectors.dtype)


class Attention(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            nn.Linear(config.width, config.width, bias=False) for _ in range(4)
        )

    def forward(self, states: Tensor, rotation: tuple[Tensor, Tensor], cache: Cache | None) -> Tensor:
        queries, keys, values = (  # each (batch, heads, time, size)
            layer(states).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        queries, keys = rotate(queries, rotation), rotate(keys, rotation)
        if cache is not None:
            if self in cache:
                keys, values = torch.cat([cache[self][0], keys], 2), torch.cat([cache[self][1], values], 2)
            cache[self] = keys, values
        mixed = functional.scaled_dot_product_attention(queries, keys, values, is_causal=queries.shape[2] > 1)
        output: Tensor = self.o_proj(mixed.transpose(1, 2).flatten(2))
        return output


class SwiGLU(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(config.width, config.inner_width, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(config.inner_width, config.width, bias=False)

    def forward(self, states: Tensor) -> Tensor:
        output: Tensor = self.down_proj(functional.silu(self.gate_proj(states)) * self.up_proj(states))
        return output


class Block(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = nn.RMSNorm(config.width, NORM_EPSILON), Attention(config)
        self.post_attention_layernorm, self.mlp = nn.RMSNorm(config.width, NORM_EPSILON), SwiGLU(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, states: Tensor, rotation: tuple[Tensor, Tensor], cache: Cache | None) -> Tensor:
        states = states + self.dropout(self.self_attn(self.input_layernorm(states), rotation, cache))
        output: Tensor = states + self.dropout(self.mlp(self.post_attention_layernorm(states)))
        return output


class Decoder(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.head_size = config.width // config.heads
        self.embed_tokens = nn.Embedding(config.vocab_size, config.width)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.RMSNorm(config.width, NORM_EPSILON)

    def forward(self, ids: Tensor, cache: Cache | None) -> Tensor:
        first = next(iter(cache.values()))[0].shape[2] if cache else 0
        speeds = ROTARY_BASE ** -(torch.arange(0, self.head_size, 2, device=ids.device) / self.head_size)
        angles = torch.arange(first, first + ids.shape[1], device=ids.device)[:, None] * speeds
        rotation = angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], 1)
        states = self.embed_tokens(ids)
        for block in self.layers:
            states = block(states, rotation, cache)
        output: Tensor = self.norm(states)
        return output


class GPT(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.context = config.context
        self.model, self.lm_head = Decoder(config), nn.Linear(config.width, config.vocab_size, bias=False)
        self.lm_head.weight = self.model.embed_tokens.weight
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                # As in GPT-2, the layers that add to the residual start smaller, so that depth does not inflate it.
                additions = 2 * config.layers if name.endswith(("o_proj.weight", "down_proj.weight")) else 1
                nn.init.normal_(weight, std=INITIAL_DEVIATION / math.sqrt(additions))

    def forward(self, ids: Tensor) -> Tensor:
        """Logits (batch, time, tokens) from ids (batch, time)."""
        logits: Tensor = self.lm_head(self.model(ids, None))
        return logits

    @torch.no_grad()
    def generate(self, prompt: list[int], temperature: float, generator: torch.Generator) -> Iterator[int]:
        """The tokens that follow, without end. Whenever the context is full, it goes on from the later half."""
        window = unseen = prompt[-self.context :]
        cache: Cache = {}
        while True:
            states = self.model(torch.tensor([unseen], device=self.lm_head.weight.device), cache)
            logits = self.lm_head(states[0, -1]).cpu().double()
            token = int(torch.multinomial(((logits - logits.max()) / temperature).softmax(0), 1, generator=generator))
            yield token
            window, unseen = [*window, token], [token]
            if len(window) > self.context:
                window = unseen = window[len(window) // 2 :]
                cache.clear()
