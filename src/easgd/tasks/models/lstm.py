"""An LSTM text classifier that runs on padded batches, and whose predictions padding never changes."""

from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import Tensor, nn

from easgd.data.tokens import PAD, UNKNOWN
from easgd.util.limits import BelowOne, Count


@dataclass
class LSTMConfig:
    """`configs/experiment/lstm.yaml` explains each field."""

    vocab_size: Count = 2000
    max_length: Count = 128
    embedding_size: Count = 128
    sparse: bool = False
    freeze_embedding: bool = False
    hidden_size: Count = 128
    layers: Count = 1
    bidirectional: bool = True
    forget_bias: float = 1.0
    linear_sizes: list[Count] = field(default_factory=list)
    dropout: BelowOne = 0.5
    token_dropout: BelowOne = 0.0


def orthogonal_lstm(inputs: int, hidden: int, forget_bias: float) -> nn.LSTM:
    """One layer with an orthogonal matrix for each gate, and a forget gate that starts open."""
    lstm = nn.LSTM(inputs, hidden)
    with torch.no_grad():
        for name, parameter in lstm.named_parameters():
            gates = parameter.chunk(4)  # input, forget, cell, output
            if name.startswith("weight"):
                for gate in gates:
                    nn.init.orthogonal_(gate)
            else:
                parameter.zero_()
                if name.startswith("bias_ih"):
                    gates[1].fill_(forget_bias)
    return lstm


class LSTMClassifier(nn.Module):
    """Packed sequences miss the fused CPU kernel. So each direction is a one-way LSTM over padded rows,
    and the backward one reads them reversed within their own length: padding always comes last."""

    def __init__(self, config: LSTMConfig, vocab_size: int, classes: int) -> None:
        super().__init__()
        directions = 2 if config.bidirectional else 1
        features = directions * config.hidden_size
        self.embedding = nn.Embedding(vocab_size, config.embedding_size, padding_idx=PAD, sparse=config.sparse)
        with torch.no_grad():
            self.embedding.weight.mul_(0.1)  # or rarely seen tokens stay as loud as their random start
        self.embedding.requires_grad_(not config.freeze_embedding)
        self.dropout = nn.Dropout(config.dropout)
        self.token_dropout = config.token_dropout
        inputs = [config.embedding_size] + [features] * (config.layers - 1)
        self.ahead, self.back = (
            nn.ModuleList(orthogonal_lstm(size, config.hidden_size, config.forget_bias) for size in sizes)
            for sizes in (inputs, inputs if config.bidirectional else [])
        )
        self.linears = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise([features, *config.linear_sizes, classes]))

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        """Logits (batch, classes) from token ids (batch, time) and lengths (batch,)."""
        batch, time = tokens.shape
        positions = torch.arange(time, device=tokens.device)[:, None]
        padding = positions >= lengths  # (time, batch)
        mirrored = torch.where(padding, positions, lengths - 1 - positions)
        mirror = (mirrored * batch + torch.arange(batch, device=tokens.device)).flatten()

        def reverse(states: Tensor) -> Tensor:
            return states.flatten(0, 1).index_select(0, mirror).view(time, batch, -1)

        if self.training and self.token_dropout:
            tokens = tokens.masked_fill(torch.rand(tokens.shape, device=tokens.device) < self.token_dropout, UNKNOWN)
        states = self.embedding(tokens.T)  # (time, batch, features)
        for layer, ahead in enumerate(self.ahead):
            inputs = self.dropout(states)
            states = ahead(inputs)[0]
            if self.back:
                states = torch.cat([states, reverse(self.back[layer](reverse(inputs))[0])], dim=-1)
        features: Tensor = states.masked_fill(padding[..., None], -torch.inf).max(dim=0).values
        for layer, linear in enumerate(self.linears):
            features = linear(self.dropout(features.relu() if layer else features))
        return features
