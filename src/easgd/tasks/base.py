"""The Task protocol."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from easgd.data.labels import Split as Split


class Stateful(Protocol):
    """Anything that a checkpoint can hold: tensors, numbers, strings, and lists and dicts of them."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...


class Task(Protocol):
    """Subclass it, and write the first five methods. Rows are numbered from 0 within each split."""

    def build_model(self) -> nn.Module: ...

    def size(self, split: Split) -> int:
        """The number of rows. `val` and `test` may have none."""

    def batch(self, split: Split, rows: Tensor) -> Any:
        """Those rows as a tensor, or as a tuple, list or dict of tensors. The trainer moves them to the device."""

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """The mean loss of a batch."""

    def fingerprint(self) -> str:
        """A digest of the data. Workers, and a run and its checkpoints, must agree on it."""

    def measure(self, model: nn.Module, batch: Any, rows: int) -> dict[str, Tensor]:
        """Totals for a batch of `rows` rows, which the trainer adds up over batches and workers."""
        return {"loss": self.loss(model, batch) * rows}

    def metrics(self, totals: Mapping[str, Tensor], rows: int) -> dict[str, float]:
        """The figures to report, from the totals over a whole split. A name with a `/` is only in `summary.json`."""
        return {name: float(total) / rows for name, total in totals.items()}

    def epoch(self, batch_size: int, generator: torch.Generator) -> Sequence[Tensor]:
        """The training rows of each batch of one epoch: ceil(size / batch_size) batches, drawn with `generator`.

        If this is not overridden and there are many rows, the trainer draws them lazily instead.
        """
        return list(torch.randperm(self.size("train"), generator=generator).split(batch_size))

    def tokens_per_row(self) -> int | None:
        """How many tokens a training row predicts, if all predict as many. `train.tokens` needs it."""
        return None

    def saves_frozen_weights(self) -> bool:
        """If not, checkpoints leave them to `build_model`, and `export` writes all the files, such as an adapter's."""
        return True

    def export(self, model: nn.Module, folder: Path) -> None:
        """Write whatever is needed to use the model, beside its `model.safetensors`.

        Do nothing else here: with a center it also runs twice on random weights, to prepare for `easgd pull`.
        """

    def pictures(self, totals: Mapping[str, Tensor]) -> Mapping[str, Any]:
        """Matplotlib figures by name, for TensorBoard and the export, from the totals on the test split."""
        return {}

    def states(self) -> Mapping[str, Stateful]:
        """Further state to keep in checkpoints, by name. An exact resume needs any random generator but torch's."""
        return {}
