"""`+experiment=lora`: fine-tune a Hugging Face language model with a low-rank adapter."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn import functional

from easgd.data import chats
from easgd.data.finetuning import prepare
from easgd.data.readers.examples import ExampleFiles
from easgd.data.tokens import TokenRows
from easgd.tasks.base import Split, Task
from easgd.tasks.language_model import loss_and_perplexity
from easgd.tasks.pretrained import import_transformers, loading, portable_name
from easgd.util.errors import UsageError
from easgd.util.extras import import_extra
from easgd.util.files import write_json
from easgd.util.limits import one_of
from easgd.util.logs import warn_of_data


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
        self._config, self._library, self._peft = model, import_transformers(), import_extra("peft", "hf", "LoRA")
        self._name = portable_name(model.name)
        with loading(model.name):
            tokenizer = self._library.AutoTokenizer.from_pretrained(self._name)
            context = getattr(self._library.AutoConfig.from_pretrained(self._name), "max_position_embeddings", None)
        self._data = prepare(data, tokenizer, min(model.max_length, context or model.max_length))
        self._rows = {split: TokenRows(**fields) for split, fields in self._data["rows"].items()}
        warn_of_data(self._data["notes"])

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
        return len(self._rows[split].offsets) - 1

    def epoch(self, batch_size: int, generator: torch.Generator) -> Sequence[Tensor]:
        rows = torch.randperm(self.size("train"), generator=generator)
        return self._rows["train"].batches_by_length(rows, batch_size, generator)

    def batch(self, split: Split, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Ids and targets, both (rows, longest - 1). Padding comes last, so no token attends to it."""
        stored, lengths = self._rows[split].padded(rows)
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
        return str(self._data["fingerprint"])

    def saves_frozen_weights(self) -> bool:
        return False

    def export(self, model: Any, folder: Path) -> None:
        model.save_pretrained(folder, save_embedding_layers=False)
        write_json(folder / "prompting.json", {"is_chat": self._data["is_chat"]})


class ExportedAdapter:
    """Also one that a `Trainer` has saved. Its prompts are then a chat's, if its model has a template."""

    def __init__(self, folder: Path) -> None:
        library, peft = import_transformers(), import_extra("peft", "hf", "An adapter")
        base = peft.PeftConfig.from_pretrained(folder).base_model_name_or_path
        with loading(base):
            has_own = (folder / "tokenizer_config.json").exists()
            self._tokenizer = library.AutoTokenizer.from_pretrained(folder if has_own else base)
            model = library.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        self._model = peft.PeftModel.from_pretrained(model, folder).eval()
        self._is_chat = bool(self._tokenizer.chat_template)
        if (folder / "prompting.json").exists():
            self._is_chat = json.loads((folder / "prompting.json").read_bytes())["is_chat"]

    def sample(self, prompt: str, length: int, temperature: float, seed: int) -> str:
        """The answer to a prompt, or the text that goes on from it."""
        tokenizer = self._tokenizer
        if self._is_chat and not prompt.strip():
            raise UsageError("this model answers prompts: add --prompt TEXT")
        if self._is_chat:
            text = chats.render(tokenizer, [{"role": "user", "content": prompt.strip()}], asks_for_answer=True)
            ids = chats.encode(tokenizer, text)["input_ids"]
        else:
            ids = tokenizer(prompt or "\n")["input_ids"]
        torch.manual_seed(seed)
        inputs = torch.tensor([ids])
        drawn = self._model.generate(
            input_ids=inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=max(1, length),
            do_sample=True,
            temperature=temperature,
        )
        added = str(tokenizer.decode(drawn[0, len(ids) :][: max(0, length)], skip_special_tokens=True))
        return added.strip() if self._is_chat else prompt + added
