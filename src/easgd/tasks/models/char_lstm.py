"""A character LSTM, and drawing text from it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from easgd.tasks.models.lstm import orthogonal_lstm
from easgd.util.limits import BelowOne, Count


@dataclass
class CharLSTMConfig:
    """`configs/experiment/lm.yaml` explains each field."""

    context: Count = 64
    embedding_size: Count = 64
    hidden_size: Count = 256
    layers: Count = 1
    dropout: BelowOne = 0.0


def encode(text: str, alphabet: str) -> Tensor:
    """Each character's place in `alphabet`, or one past its end for a character that is not in it."""
    ids = np.full(0x110000, len(alphabet), dtype=np.int32)
    ids[[ord(character) for character in alphabet]] = np.arange(len(alphabet))
    return torch.from_numpy(ids[np.frombuffer(text.encode("utf-32-le", "replace"), dtype="<u4")])


class CharLSTM(nn.Module):
    def __init__(self, config: CharLSTMConfig, alphabet: str) -> None:
        super().__init__()
        self.alphabet = alphabet
        self.embedding = nn.Embedding(len(alphabet) + 1, config.embedding_size)
        inputs = [config.embedding_size] + [config.hidden_size] * (config.layers - 1)
        self.lstms = nn.ModuleList(orthogonal_lstm(size, config.hidden_size, forget_bias=0.0) for size in inputs)
        self.dropout = nn.Dropout(config.dropout)
        self.output = nn.Linear(config.hidden_size, len(alphabet) + 1)

    def forward(self, ids: Tensor, memory: dict[int, tuple[Tensor, Tensor]] | None = None) -> Tensor:
        """Logits (time, batch, characters) from ids (time, batch). `memory` carries the state from call to call."""
        memory = {} if memory is None else memory
        states = self.embedding(ids)
        for layer, lstm in enumerate(self.lstms):
            states, memory[layer] = lstm(states, memory.get(layer))
            states = self.dropout(states)
        logits: Tensor = self.output(states)
        return logits

    @torch.no_grad()
    def sample(self, prompt: str, length: int, temperature: float, seed: int) -> str:
        generator, device = torch.Generator().manual_seed(seed), self.output.weight.device
        ids, drawn = encode(prompt or "\n", self.alphabet), []
        memory: dict[int, tuple[Tensor, Tensor]] = {}
        for _ in range(length):
            logits = self(ids[:, None].to(device), memory)[-1, 0, :-1].cpu().double()  # never the unknown character
            ids = torch.multinomial(((logits - logits.max()) / temperature).softmax(dim=0), 1, generator=generator)
            drawn.append(self.alphabet[int(ids)])
        return prompt + "".join(drawn)
