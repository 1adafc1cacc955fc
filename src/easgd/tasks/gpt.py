"""`+experiment=gpt`: train a transformer to predict the next token of the user's texts."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice, takewhile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional

from easgd.data.token_stream import END_OF_TEXT, Documents, load_streams
from easgd.tasks.base import Split, Task
from easgd.tasks.language_model import HELD_OUT_SHARE, loss_and_perplexity
from easgd.tasks.models.gpt import GPT, GPTConfig
from easgd.util.errors import UsageError
from easgd.util.files import write_json
from easgd.util.logs import warn_of_data

logger = logging.getLogger("easgd")

# More would make each evaluation longer, and hardly more precise.
MAX_HELD_OUT_TOKENS = 2**20


class NextToken(Task):
    """A row is a window of `model.context` tokens, and the one that follows."""

    def __init__(self, model: GPTConfig, data: Documents) -> None:
        if not data.train:
            raise UsageError("this experiment needs text: add data.train=FILE, or a folder or a pattern of files")
        self._streams = load_streams(data, model.vocab_size)
        warn_of_data(self._streams.notes)
        self._config = replace(model, vocab_size=self._streams.tokenizer.get_vocab_size())
        self._tokens = tokens = dict(self._streams.tokens)
        held_out = min(MAX_HELD_OUT_TOKENS, int(HELD_OUT_SHARE * len(tokens["train"])))
        splits: list[Split] = ["test", "val"]
        for split in [split for split in splits if split not in tokens]:
            # From the end and not at random: neighbouring windows have too much in common.
            tokens["train"], tokens[split] = np.split(tokens["train"], [len(tokens["train"]) - held_out])
        for split, ids in tokens.items():
            if len(ids) <= model.context:
                raise UsageError(
                    f"the {split} text has {len(ids)} tokens, too few for model.context={model.context}; "
                    "give more text, or lower that"
                )
        logger.info(
            "The training text has %s tokens, of %d kinds", f"{len(tokens['train']):,}", self._config.vocab_size
        )

    def build_model(self) -> nn.Module:
        return GPT(self._config)

    def size(self, split: Split) -> int:
        return (len(self._tokens[split]) - 1) // self._config.context

    def tokens_per_row(self) -> int:
        return self._config.context

    def batch(self, split: Split, rows: Tensor) -> Tensor:
        """Ids (rows, context + 1)."""
        places = rows.numpy()[:, None] * self._config.context + np.arange(self._config.context + 1)
        return torch.from_numpy(self._tokens[split][places].astype(np.int64))

    def loss(self, model: nn.Module, batch: Tensor) -> Tensor:
        return functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())

    def fingerprint(self) -> str:
        return self._streams.fingerprint

    def metrics(self, totals: Mapping[str, Tensor], rows: int) -> dict[str, float]:
        return loss_and_perplexity(totals, rows)

    def export(self, model: nn.Module, folder: Path) -> None:
        tokenizer = self._streams.tokenizer
        tokenizer.save(str(folder / "tokenizer.json"))
        end = tokenizer.token_to_id(END_OF_TEXT)
        write_json(folder / "config.json", self._config.as_llama() | {"bos_token_id": end, "eos_token_id": end})
        # Without this, transformers would take the tokenizer for Llama's own.
        about = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT}
        write_json(folder / "tokenizer_config.json", about)


class ExportedGPT:
    def __init__(self, folder: Path) -> None:
        self._model = GPT(GPTConfig.from_llama(json.loads((folder / "config.json").read_bytes()))).eval()
        self._model.load_state_dict(load_file(folder / "model.safetensors"))
        self._tokenizer = Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes())

    def sample(self, prompt: str, length: int, temperature: float, seed: int) -> str:
        """It stops early where the model ends the text."""
        ids, end = self._tokenizer.encode(prompt or "\n").ids, self._tokenizer.token_to_id(END_OF_TEXT)
        drawn = islice(self._model.generate(ids, temperature, torch.Generator().manual_seed(seed)), max(0, length))
        return prompt + str(self._tokenizer.decode(list(takewhile(lambda token: token != end, drawn))))
