"""The paths that a worker and the center take."""

from typing import Any

import torch
from torch import Tensor

from easgd.core import sharding
from easgd.optim.optimizer import ElasticOptimizer
from easgd.util.checks import require


class Recorder:
    """Copies a worker's parameters and the center, before the first step and after every `every` steps.

    Each copy waits for the exchange in flight and stays in memory, so it suits small models.

    >>> from easgd import EASGD
    >>> x = torch.ones(2, requires_grad=True)
    >>> optimizer = EASGD([x], lr=0.1, tau=2)
    >>> recorder = Recorder(optimizer)
    >>> for _ in range(5):
    ...     x.grad = x.detach().clone()
    ...     optimizer.step()
    >>> recorder.paths()["center"].shape
    torch.Size([6, 2])
    """

    def __init__(self, optimizer: ElasticOptimizer, every: int = 1) -> None:
        require(isinstance(every, int) and every >= 1, "every", every, "a whole number of steps, at least 1")
        self._optimizer = optimizer
        self._every = every
        self._step = 0
        self._steps: list[int] = []
        self._worker: list[Tensor] = []
        self._center: list[Tensor] = []
        self._hooks = optimizer.register_step_pre_hook(self._before), optimizer.register_step_post_hook(self._after)

    def paths(self) -> dict[str, Tensor]:
        """`steps` (copies,), and `worker` and `center` (copies, values) with the parameters flat and in order."""
        stacks = {"worker": self._worker, "center": self._center}
        paths = {name: torch.stack(copies) if copies else torch.empty(0, 0) for name, copies in stacks.items()}
        return {"steps": torch.tensor(self._steps, dtype=torch.long), **paths}

    def close(self) -> None:
        """Stop recording."""
        for hook in self._hooks:
            hook.remove()

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step, **self.paths()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step = state["step"]
        self._steps = state["steps"].tolist()
        self._worker = list(state["worker"].clone())
        self._center = list(state["center"].clone())

    def _before(self, *_: object) -> None:
        if not self._steps:
            self._copy()

    def _after(self, *_: object) -> None:
        self._step += 1
        if self._step % self._every == 0:
            self._copy()

    def _copy(self) -> None:
        parameters = [parameter for group in self._optimizer.param_groups for parameter in group["params"]]
        for copies, tensors in ((self._worker, parameters), (self._center, self._optimizer.center())):
            copies.append(torch.cat([sharding.whole(tensor).flatten() for tensor in tensors]).cpu())
        self._steps.append(self._step)
