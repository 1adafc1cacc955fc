"""`+experiment=finetune`: fine-tune a Hugging Face text classifier."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
from msgspec import Meta
from safetensors.torch import load_file
from torch import Tensor, nn

from easgd.data.corpus import Corpus, TextData, prepare_once
from easgd.data.tokens import TokenRows, in_chunks
from easgd.leasing.exports import TRAINED_WEIGHTS
from easgd.tasks.text_classification import TokenClassification
from easgd.util.checks import require
from easgd.util.errors import UsageError
from easgd.util.extras import import_extra
from easgd.util.files import write_json


@dataclass
class PretrainedConfig:
    """`configs/experiment/finetune.yaml` explains each field."""

    name: str = "distilbert/distilbert-base-uncased"
    trainable_layers: Annotated[int, Meta(ge=0, description="at least 0")] | None = 1
    max_length: Annotated[int, Meta(ge=4, description="at least 4")] = 128


class FineTuning(TokenClassification):
    def __init__(self, model: PretrainedConfig, data: TextData) -> None:
        self._config, self._library = model, import_transformers()
        with loading(model.name):
            self._tokenizer = self._library.AutoTokenizer.from_pretrained(model.name)
        self._tokenizer.model_max_length = min(self._tokenizer.model_max_length, model.max_length)
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token

        def tokenise(corpus: Corpus) -> dict[str, Any]:
            return {"rows": {split: vars(_encode(self._tokenizer, texts)) for split, texts in corpus.texts.items()}}

        key = [sorted(self._tokenizer.get_vocab().items()), model.name, self._tokenizer.model_max_length]
        super().__init__(prepare_once(data, key, tokenise), data.balance)

    def build_model(self) -> nn.Module:
        with loading(self._config.name):
            model = self._library.AutoModelForSequenceClassification.from_pretrained(
                self._config.name,
                id2label=dict(enumerate(self._names)),
                label2id={name: index for index, name in enumerate(self._names)},
                problem_type=f"{'multi' if self._is_multilabel else 'single'}_label_classification",
                pad_token_id=self._tokenizer.pad_token_id,
                ignore_mismatched_sizes=True,  # a head for other labels is replaced
                dtype=torch.float32,
            )
        if self._config.trainable_layers is not None:
            _freeze_all_but_the_last(model.base_model, self._config.trainable_layers)
        assert isinstance(model, nn.Module)
        return model

    def logits(self, model: nn.Module, *inputs: Tensor) -> Tensor:
        return _logits(model, *inputs)

    def export(self, model: Any, folder: Path) -> None:
        super().export(model, folder)
        model.save_pretrained(folder)
        self._tokenizer.save_pretrained(folder)
        write_json(folder / "base.json", {"name": portable_name(self._config.name)})


def load_scorer(folder: Path, classes: int) -> Callable[[Sequence[str]], Tensor]:
    """From an export: what gives the logits of some texts."""
    library = import_transformers()
    tokenizer = library.AutoTokenizer.from_pretrained(folder)
    load = library.AutoModelForSequenceClassification.from_pretrained
    if (folder / TRAINED_WEIGHTS).exists():  # a standalone center's export, which was sent no frozen weights
        base, config = (
            json.loads((folder / "base.json").read_bytes())["name"],
            library.AutoConfig.from_pretrained(folder),
        )
        with loading(base):
            model = load(base, config=config, ignore_mismatched_sizes=True, dtype=torch.float32).eval()
        model.load_state_dict(model.state_dict() | load_file(folder / TRAINED_WEIGHTS))
    else:
        model = load(folder).eval()
    return lambda texts: _logits(model, *_encode(tokenizer, texts).padded(torch.arange(len(texts))))


def portable_name(name: str) -> str:
    """An export records its base model's name, and must find that from any folder."""
    return str(path.resolve()) if (path := Path(name).expanduser()).is_dir() else name


def import_transformers() -> Any:
    library = import_extra("transformers", "hf", "A Hugging Face model")
    library.logging.set_verbosity_error()  # it would report the new head on every rank
    library.logging.disable_progress_bar()
    return library


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise UsageError(f"model.name={name} cannot be loaded: {str(error).splitlines()[0]}") from None


def _encode(tokenizer: Any, texts: Sequence[str]) -> TokenRows:
    chunks = (tokenizer(chunk, truncation=True)["input_ids"] for chunk in in_chunks(texts))
    return TokenRows.join(chunks, empty=tokenizer.pad_token_id)


def _logits(model: Any, tokens: Tensor, lengths: Tensor) -> Tensor:
    real = torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None]
    logits: Tensor = model(tokens.masked_fill(~real, model.config.pad_token_id), attention_mask=real.long()).logits
    return logits


def _freeze_all_but_the_last(body: nn.Module, layers: int) -> None:
    """Whatever follows the stack of layers, such as a pooler, stays trainable with the head."""
    stacks = [module for module in body.modules() if isinstance(module, nn.ModuleList)]
    stack = max(stacks, key=lambda module: sum(p.numel() for p in module.parameters()), default=nn.ModuleList())
    require(layers <= len(stack), "model.trainable_layers", layers, f"at most {len(stack)}, or null for all weights")
    in_stack = {id(parameter) for parameter in stack.parameters()}
    for parameter in body.parameters():
        if id(parameter) in in_stack:
            break
        parameter.requires_grad_(False)
    stack[: len(stack) - layers].requires_grad_(False)
