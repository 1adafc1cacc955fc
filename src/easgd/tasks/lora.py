"""`+experiment=lora`: fine-tune a Hugging Face language model with a low-rank adapter."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn import functional

from easgd.data.chats import ChatFormat
from easgd.data.finetuning import Examples, prepare
from easgd.data.readers.examples import ExampleFiles
from easgd.data.readers.messages import ChatError
from easgd.tasks.base import Split, Task
from easgd.tasks.language_model import loss_and_perplexity
from easgd.tasks.pretrained import import_transformers, loading, portable_name
from easgd.util.errors import UsageError
from easgd.util.extras import import_extra
from easgd.util.files import write_json
from easgd.util.limits import one_of
from easgd.util.logs import warn_of_data

logger = logging.getLogger("easgd")


@dataclass
class AdapterConfig:
    """`configs/experiment/lora.yaml` explains each field."""

    name: str = "HuggingFaceTB/SmolLM2-360M-Instruct"
    rank: Annotated[int, Meta(ge=1, description="at least 1")] = 8
    alpha: Annotated[float, Meta(gt=0, description="above 0")] = 16.0
    dropout: Annotated[float, Meta(ge=0, lt=1, description="at least 0 and below 1")] = 0.0
    targets: list[str] | None = None
    max_length: Annotated[int, Meta(ge=4, description="at least 4")] = 1024
    dtype: Annotated[str, one_of("float32", "bfloat16")] = "float32"


class LoRA(Task):
    def __init__(self, model: AdapterConfig, data: ExampleFiles) -> None:
        if not data.train:
            raise UsageError("this experiment needs examples: add data.train=FILE, of text, prompts or chats")
        self._config = model
        self._library = import_transformers()
        self._peft = import_extra("peft", "hf", "LoRA")
        self._name = portable_name(model.name)
        with loading(model.name):
            tokenizer = self._library.AutoTokenizer.from_pretrained(self._name)
            config = self._library.AutoConfig.from_pretrained(self._name)
        generation = config
        with suppress(OSError):  # older models have no such file
            generation = self._library.GenerationConfig.from_pretrained(self._name)
        length = min(model.max_length, getattr(config, "max_position_embeddings", None) or model.max_length)
        self._data = prepare(data, ChatFormat(tokenizer, _stop_ids(generation)), length)
        warn_of_data(self._data.notes)
        _log_example(self._data)

    def build_model(self) -> nn.Module:
        config = self._config
        with loading(config.name):
            base = self._library.AutoModelForCausalLM.from_pretrained(self._name, dtype=getattr(torch, config.dtype))
        adapter = self._peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=config.rank,
            lora_alpha=config.alpha,
            lora_dropout=config.dropout,
            target_modules=config.targets or "all-linear",
        )
        try:
            model: nn.Module = self._peft.get_peft_model(base, adapter)
        except ValueError as error:
            raise UsageError(f"model.targets={config.targets} cannot be adapted: {error}") from None
        return model

    def size(self, split: Split) -> int:
        return len(self._data.splits[split])

    def epoch(self, batch_size: int, generator: torch.Generator) -> Sequence[Tensor]:
        rows = torch.randperm(self.size("train"), generator=generator)
        return self._data.rows.batches_by_length(rows, batch_size, generator, self._data.splits["train"])

    def batch(self, split: Split, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Ids and targets, both (rows, longest - 1). Padding comes last, so no token attends to it."""
        stored, lengths = self._data.rows.padded(self._data.splits[split][rows])
        is_learned = (stored >= 0) & (torch.arange(stored.shape[1]) < lengths[:, None])
        return torch.where(stored < 0, ~stored, stored)[:, :-1], stored.masked_fill(~is_learned, -100)[:, 1:]

    def loss(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        totals = self.measure(model, batch, len(batch[0]))
        return totals["loss"] / totals["tokens"]

    def measure(self, model: nn.Module, batch: tuple[Tensor, Tensor], rows: int) -> dict[str, Tensor]:
        ids, targets = batch
        logits = model(input_ids=ids, use_cache=False).logits.flatten(0, 1).float()
        loss = functional.cross_entropy(logits, targets.flatten(), reduction="sum")
        return {"loss": loss, "tokens": (targets >= 0).sum()}

    def metrics(self, totals: Mapping[str, Tensor], rows: int) -> dict[str, float]:
        return loss_and_perplexity(totals, int(totals["tokens"]))

    def fingerprint(self) -> str:
        return self._data.fingerprint

    def saves_frozen_weights(self) -> bool:
        return False

    def export(self, model: Any, folder: Path) -> None:
        model.save_pretrained(folder, save_embedding_layers=False)
        write_json(folder / "prompting.json", {"is_chat": self._data.is_chat})


def _log_example(data: Examples) -> None:
    """A system prompt and tools can run for pages, so the console gets a short form, and the log file all of it."""
    short = "…" * bool(data.question_at) + data.example[data.question_at :]
    short = re.sub(r"([^⟦⟧]{200})[^⟦⟧]+([^⟦⟧]{200})", r"\1…\2", short)
    logger.info("The first example (whole in the log file), with the learned tokens in double brackets: %r", short)
    logger.debug("The whole example:\n%s", data.example)


def _stop_ids(config: Any) -> list[int]:
    ids = getattr(config, "eos_token_id", None)
    return [ids] if isinstance(ids, int) else list(ids or ())


class ExportedAdapter:
    """Also one that a `Trainer` has saved. Its prompts are then a chat's, if its model has a template."""

    def __init__(self, folder: Path) -> None:
        library = import_transformers()
        peft = import_extra("peft", "hf", "An adapter")
        config = peft.PeftConfig.from_pretrained(folder)
        if config.task_type not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):
            raise UsageError(f"{folder} holds an adapter for {config.task_type}, which generates no text")
        with loading(base := config.base_model_name_or_path):
            is_seq2seq = library.AutoConfig.from_pretrained(base).is_encoder_decoder
            loader = peft.AutoPeftModelForSeq2SeqLM if is_seq2seq else peft.AutoPeftModelForCausalLM
            has_own = (folder / "tokenizer_config.json").exists()
            tokenizer = library.AutoTokenizer.from_pretrained(folder if has_own else base)
            self._model = loader.from_pretrained(str(folder), dtype=torch.float32).eval()
        self._chats = ChatFormat(tokenizer, _stop_ids(self._model.generation_config))
        self._is_chat = bool(tokenizer.chat_template)
        if (folder / "prompting.json").exists():
            self._is_chat = json.loads((folder / "prompting.json").read_bytes())["is_chat"]

    def sample(self, prompt: str, length: int, temperature: float, seed: int) -> str:
        """The answer to a prompt, or the text that goes on from it."""
        chats = self._chats
        is_seq2seq = self._model.config.is_encoder_decoder
        if self._is_chat and not prompt.strip():
            raise UsageError("this model answers prompts: add --prompt TEXT")
        try:
            if self._is_chat:
                ids = chats.prompt(prompt.strip())
            else:
                ids = chats.tokenizer(prompt)["input_ids"] if is_seq2seq else chats.opened(chats.encode(prompt or "\n"))
            stops = chats.tokenizer.convert_tokens_to_ids(chats.stops)
        except ChatError as error:
            raise UsageError(f"the prompt cannot be used: {error}") from None
        torch.manual_seed(seed)
        inputs = torch.tensor([ids])
        drawn = self._model.generate(
            input_ids=inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=max(1, length),
            do_sample=True,
            temperature=temperature,
            eos_token_id=stops,
        )
        # An encoder-decoder gives back its start token in place of the prompt.
        new = drawn[0, 1 if is_seq2seq else len(ids) :][: max(0, length)].tolist()
        # Behind the prompt, since some tokenizers drop the space with which a text begins.
        decode = partial(chats.tokenizer.decode, skip_special_tokens=True)
        added = str(decode(ids + [token for token in new if token not in stops])[len(decode(ids)) :])
        return added.strip() if self._is_chat or is_seq2seq else prompt + added
