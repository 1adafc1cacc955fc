"""`EASGD` and `ElasticOptimizer`: their public methods, and their state."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from easgd.core.codec import Codec, Wire
from easgd.core.layout import Layout, named_parameters, other_tensors
from easgd.core.period import Period, Tau
from easgd.core.rule import DelayedCoupling, Rule, choose_coupling
from easgd.core.state import DelayedState, ElasticState
from easgd.exchange.base import Counters, ExchangeOptions, Stats
from easgd.exchange.connector import Connector, choose_connector
from easgd.optim.local import Closure, LocalStep, LookaheadSGD
from easgd.optim.steppers import DelayedStepper, ElasticStepper, Stepper
from easgd.util.errors import UsageError


class ElasticOptimizer(Optimizer):
    """Elastic averaging (arXiv:1412.6651) around any torch optimizer.

    Each worker steps `optimizer` on its own data. Every `tau` steps it moves towards a center variable, and
    the center towards it. The center is the model to evaluate and keep.

    >>> import torch
    >>> model = torch.nn.Linear(4, 1)
    >>> optimizer = ElasticOptimizer(torch.optim.AdamW(model.parameters()), tau=4, model=model)
    >>> for _ in range(8):
    ...     optimizer.zero_grad()
    ...     model(torch.randn(16, 4)).square().mean().backward()
    ...     optimizer.step()
    >>> optimizer.finish()
    >>> with optimizer.use_center():
    ...     prediction = model(torch.ones(4))

    Args:
        optimizer: Takes the local steps. Its `param_groups` and `state` are this optimizer's too.
        tau: Steps from one exchange to the next, or "auto" for the fewest that hide the transfer.
        alpha: The share of its gap to the center that a worker closes in an exchange. Default: beta / workers.
        beta: The share of its gap to the workers' mean that the center closes. Default: alpha * workers, or 0.9.
        rule: "elastic" is the paper's. "delayed" pulls workers towards the new center instead of the old one, and
            usually needs fewer steps. Its alpha and beta default to 0.5 and 1, whatever the number of workers.
        delay: For the delayed rule: steps from a snapshot to its pull, which hide the transfer. Default: tau.
        center_momentum: For the delayed rule: Nesterov momentum on the center's moves.
        model: Gives the tensors their names, and the center its own BatchNorm statistics.
        process_group: The workers. Default: all ranks, or this process alone without `torch.distributed`.
        server: "host:port" of an `easgd.center`, to exchange with it asynchronously instead of by all-reduce.
        worker_id: This worker's name at that center. Default: the host name with a random suffix.
        wire: "bf16" or "int8", to send about a half or a quarter of the bytes. What rounding drops is not lost.
        timeout: Seconds to wait for other ranks, or for the server, before raising `ExchangeError`.
    """

    # With this, `GradScaler` calls `step()` even when it skips the update, so all ranks count the same steps.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        tau: Tau,
        alpha: float | None = None,
        beta: float | None = None,
        rule: Rule = "elastic",
        delay: int | None = None,
        center_momentum: float = 0.0,
        model: nn.Module | None = None,
        process_group: dist.ProcessGroup | None = None,
        server: str | Connector | None = None,
        worker_id: str | None = None,
        wire: Wire | None = None,
        timeout: float = 600.0,
    ) -> None:
        if not isinstance(optimizer, Optimizer) or isinstance(optimizer, ElasticOptimizer):
            raise TypeError(f"expected a local torch optimizer to wrap, not {type(optimizer).__name__}")
        if not timeout > 0:
            raise UsageError(f"timeout={timeout!r} must be a positive number of seconds")
        if isinstance(model, nn.parallel.DistributedDataParallel):
            raise UsageError("model is wrapped in DistributedDataParallel, which averages every gradient; unwrap it")
        parameters = named_parameters(optimizer.param_groups, model)
        device = Layout(parameters, model).device
        period, coupling = Period(tau, delay), choose_coupling(rule, tau, alpha, beta, delay, center_momentum)
        options = ExchangeOptions(coupling, None if wire is None else Codec(wire), timeout)
        connector = choose_connector(options, process_group, server, worker_id, device)
        # The base constructor would make groups of its own; this is how it adopts existing ones.
        self.__setstate__(
            {
                "_local": LocalStep(optimizer),
                "_period": period,
                "_options": options,
                "_model": model,
                "_connector": connector,
                "_elastic": ElasticState(),
                "_counters": Counters(),
                "_finished": False,
            }
        )
        connector.share_weights(parameters | dict(other_tensors(model, parameters.values())))

    _local: LocalStep
    _period: Period
    _options: ExchangeOptions
    _model: nn.Module | None
    _connector: Connector
    _elastic: ElasticState
    _counters: Counters
    _finished: bool
    _running: Stepper | None = None
    _final_layout: Layout | None = None
    _holding_center = 0

    # Looked up each time, because the wrapped optimizer replaces these when it loads state.
    param_groups = property(lambda self: self._local.optimizer.param_groups)
    state = property(lambda self: self._local.optimizer.state)
    defaults = property(lambda self: self._local.optimizer.defaults)

    def step(self, closure: Closure | None = None) -> Any:
        """Take a local step, and an exchange with it when `tau` divides the number of steps so far."""
        self._require_own_weights("step")
        if self._finished:
            raise RuntimeError("step() after finish(); to train on, build a new optimizer or load a saved state")
        scaling = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        return (self._running or self._start()).step(lambda: self._local(closure, *scaling))

    def finish(self) -> None:
        """Make a last exchange and leave. Ranks may get here after different numbers of steps."""
        self._require_own_weights("finish")
        if self._finished:
            return
        running = self._running or self._start()
        layout, exchange = running.layout, running.exchange
        running.exchange_now(last=True)
        if exchange.leave():
            running.restart()
        self._elastic.center = dict(zip(layout.named, layout.views(exchange.center), strict=True))
        self._running, self._final_layout, self._finished = None, layout, True

    def center(self) -> list[Tensor]:
        """Copies of the center after every exchange begun so far, one for each parameter in order.

        A frozen parameter is its own center, and so is every parameter before the first step.
        """
        layout, flat = self._flat_center()
        views = dict(zip(layout.tensors, layout.views(flat), strict=True))
        return [views.get(parameter, parameter).detach().clone() for parameter in self._local.parameters()]

    @contextmanager
    def use_center(self) -> Iterator[None]:
        """Make the model hold the center. Afterwards it has its own weights and buffers again."""
        layout, flat = self._flat_center()
        self._holding_center += 1
        try:
            with layout.holding(flat):
                yield
        finally:
            self._holding_center -= 1

    def stats(self) -> Stats:
        """This worker's exchanges, bytes sent, time spent, and distance from the center."""
        return self._counters.read(self._period.tau(self._elastic.pace))

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's state, and under `"elastic"` the center and the step count."""
        for pre_hook in self._optimizer_state_dict_pre_hooks.values():
            pre_hook(self)
        state = {**self._local.optimizer.state_dict(), "elastic": self._elastic.to_dict(self._named_center())}
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            state = post_hook(self, state) or state
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load on every rank. Before the first step some may load nothing, and then start from the loaded center.

        `tau`, `alpha` and `beta` stay as they were given to this optimizer, so the worker count may change.
        """
        state = dict(state_dict)
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state = pre_hook(self, state) or state
        elastic = ElasticState.from_dict(state.get("elastic"), self._current_layout())
        self._local.optimizer.load_state_dict({key: value for key, value in state.items() if key != "elastic"})
        if self._running:
            self._running.exchange.close()
        self._elastic, self._running, self._finished = elastic, None, False
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._local.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._running:
            raise UsageError("parameters cannot be added after the first step; build a new optimizer")
        self._local.optimizer.add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is like an optimizer that has just loaded this one's state."""
        center = self._named_center()
        kept = {
            name: vars(self)[name]
            for name in ("_local", "_period", "_options", "_model", "_connector", "_counters", "_finished")
        }
        return kept | {"_elastic": replace(self._elastic, center=center)}

    def _current_layout(self) -> Layout:
        """Until the first step fixes it, weights may still be frozen, added or moved to another device."""
        if self._running:
            return self._running.layout
        if self._final_layout and self._finished:
            return self._final_layout
        return Layout(named_parameters(self.param_groups, self._model), self._model)

    def _flat_center(self) -> tuple[Layout, Tensor]:
        layout = self._current_layout()
        if self._running:
            return layout, self._running.exchange.latest_center()
        if self._elastic.center is not None:
            self._elastic.check(layout)
            return layout, layout.flatten(self._elastic.center.values())
        points = zip(layout.tensors, self._local.leads(layout.tensors), strict=True)
        return layout, layout.flatten(tensor if lead is None else tensor - lead for tensor, lead in points)

    def _named_center(self) -> dict[str, Tensor] | None:
        if not self._running and self._elastic.center is None:
            return None
        layout, flat = self._flat_center()
        return {name: view.clone() for name, view in zip(layout.named, layout.views(flat), strict=True)}

    def _start(self) -> Stepper:
        layout, center = self._flat_center()
        exchange, restart = self._connector.open(self._options, layout, center, self._elastic, self._counters)
        self._elastic.center = None
        parts, coupling = (
            (layout, exchange, self._local, self._period, self._elastic, self._counters),
            self._options.coupling,
        )
        if isinstance(coupling, DelayedCoupling):
            self._elastic.delayed, self._running = self._elastic.delayed.to(center), DelayedStepper(*parts, coupling)
        else:
            self._elastic.delayed, self._running = DelayedState(), ElasticStepper(*parts)
        if restart:
            self._running.restart()
        return self._running

    def _require_own_weights(self, method: str) -> None:
        if self._holding_center:
            raise RuntimeError(f"{method}() inside use_center() would be undone when the block ends")


class EASGD(ElasticOptimizer):
    """The paper's EASGD, or its EAMSGD when `momentum` is above zero.

    With momentum the parameters sit at the look-ahead point, where the paper takes its gradients.

    >>> import torch
    >>> model = torch.nn.Linear(4, 1)
    >>> optimizer = EASGD(model.parameters(), lr=0.1, tau=4, momentum=0.9)

    Further keyword arguments are those of `ElasticOptimizer`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        tau: Tau,
        alpha: float | None = None,
        *,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(LookaheadSGD(params, lr, momentum, weight_decay), tau=tau, alpha=alpha, **options)
