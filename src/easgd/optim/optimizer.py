"""`EASGD` and `ElasticOptimizer`: their public methods, and their state."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from easgd.core.constants import Constants
from easgd.core.fragments import FragmentCount, check_fragment_count
from easgd.core.layout import Layout, named_parameters, other_tensors
from easgd.core.staging import CPU
from easgd.core.wire import Wire
from easgd.exchange.base import Connector, ExchangeContext, ExchangeOptions, Parts, choose_codec
from easgd.exchange.collective.connector import AllReduceConnector
from easgd.exchange.counters import Counters, Stats
from easgd.exchange.island.membership import claim_of, unwrapped
from easgd.exchange.state import DelayedState, ElasticState
from easgd.optim import island_state, pickles, saving
from easgd.optim.connecting import connect
from easgd.optim.delayed import DelayedStepper
from easgd.optim.elastic import ElasticStepper
from easgd.optim.local import Closure, LocalStep, LookaheadSGD
from easgd.optim.stepper import Stepper
from easgd.optim.streaming import StreamingStepper
from easgd.rules import Momentum, Rule, choose_coupling
from easgd.rules.delayed import DelayedCoupling
from easgd.rules.guard import DEFAULT_RATIO
from easgd.rules.pacing import Period, Tau
from easgd.util.environment import default_server, default_worker_id
from easgd.util.errors import UsageError

logger = logging.getLogger("easgd")
pickles.register_former_modules()


class ElasticOptimizer(Optimizer):
    """Elastic averaging (arXiv:1412.6651) around any torch optimizer.

    Each worker steps `optimizer` on its own data. Once a period it moves towards a center variable, and
    the center towards it. The center is the model to evaluate and keep.

    >>> import torch
    >>> model = torch.nn.Linear(4, 1)
    >>> optimizer = ElasticOptimizer(torch.optim.AdamW(model.parameters()), rule="streaming", model=model)
    >>> for _ in range(8):
    ...     optimizer.zero_grad()
    ...     model(torch.randn(16, 4)).square().mean().backward()
    ...     optimizer.step()
    >>> optimizer.finish()
    >>> with optimizer.use_center():
    ...     prediction = model(torch.ones(4))

    Args:
        optimizer: Takes the local steps. Its `param_groups` and `state` are this optimizer's too.
        tau: Steps from one exchange to the next, or "auto" for the fewest that hide the transfer. Under the
            streaming rule it may be left out: a period is then the time that the link needs.
        alpha: The share of its gap to the center that a worker closes in an exchange. Default: beta / workers.
        beta: The share of its gap to the workers' mean that the center closes. Default: alpha * workers, or 0.9.
        rule: "elastic" is the paper's. "delayed" pulls workers towards the new center instead of the old one, and
            usually needs fewer steps. Its alpha and beta default to 0.5 and 1, whatever the number of workers.
            "streaming" is the delayed rule with every setting that is left out chosen from the link and the workers.
        delay: For the delayed rule: steps from a snapshot to its pull, which hide the transfer. Default: tau.
            The streaming rule's default is to pull on arrival.
        center_momentum: For the delayed rule: Nesterov momentum on the center's moves. Default: 0. For the
            streaming rule: how much of their recent average is added to each, or "auto" to follow the workers'
            shares. Its default, "adaptive", lengthens the steps while the updates keep their direction. It then
            multiplies the learning rate of an optimizer such as Adam, during a step only, by up to 4.
        model: Gives the tensors their names, and the center its own BatchNorm statistics.
        process_group: The workers. Default: all ranks, or this process alone without `torch.distributed`.
        island: The process group or `DeviceMesh` of the ranks that act as one worker. Default: that of a `model` under
            DDP or FSDP2. Its ranks must all call this optimizer's methods, except `stats` and `zero_grad`, together.
        server: "host:port" of an `easgd.center`, to exchange with it asynchronously instead of by all-reduce.
            Default: the environment's EASGD_SERVER, unless a `process_group` is given.
        worker_id: This worker's name at that center. Default: EASGD_WORKER_ID, or the host name with a random suffix.
        wire: "bf16", "int8", "int4" or "int2", to send fewer bytes than "float32". What rounding drops is not lost.
            The streaming rule's default, "auto", takes the finest that the link has time for.
        fragments: How many parts to split the weights into, or "auto". Each is exchanged once a period, at a step of
            its own, which needs less memory and holds no step up for long. Default: 1, or "auto" when streaming.
        offload: On a GPU, keep the elastic state in pinned host memory. Default: if it is large and in fragments.
        buffers: Patterns, such as "*.codebook", naming the buffers of `model` that learn. They travel like weights.
        outlier_ratio: An update this many times the weights is dropped, and its worker reset. None lets all pass.
        timeout: Seconds to wait for other ranks, or for the server, before raising `ExchangeError`.
    """

    # With this, `GradScaler` calls `step()` even when it skips the update, so all ranks count the same steps.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        tau: Tau | None = None,
        alpha: float | None = None,
        beta: float | None = None,
        rule: Rule = "elastic",
        delay: int | None = None,
        center_momentum: Momentum | None = None,
        model: nn.Module | None = None,
        process_group: dist.ProcessGroup | None = None,
        island: Any = None,
        server: str | Connector | None = None,
        worker_id: str | None = None,
        wire: Wire | Literal["auto"] | None = None,
        fragments: FragmentCount | None = None,
        offload: bool | None = None,
        buffers: Sequence[str] = (),
        outlier_ratio: float | None = DEFAULT_RATIO,
        timeout: float = 600.0,
    ) -> None:
        if not isinstance(optimizer, Optimizer) or isinstance(optimizer, ElasticOptimizer):
            raise TypeError(f"expected a local torch optimizer to wrap, not {type(optimizer).__name__}")
        if not timeout > 0:
            raise UsageError(f"timeout={timeout!r} must be a positive number of seconds")
        if not isinstance(offload, bool | None):
            raise UsageError(f"offload={offload!r} must be True, False or None")
        if outlier_ratio is not None and not outlier_ratio > 1:
            raise UsageError(f"outlier_ratio={outlier_ratio!r} must be above 1, or None")
        if rule == "streaming":
            tau = "auto" if tau is None else tau
            fragments = "auto" if fragments is None else fragments
        elif tau is None:
            raise UsageError(f"rule={rule!r} needs tau, the steps between exchanges; rule='streaming' chooses its own")
        check_fragment_count(fragments := 1 if fragments is None else fragments)
        buffers = (buffers,) if isinstance(buffers, str) else tuple(buffers)
        parameters = named_parameters(optimizer.param_groups, unwrapped(model))
        claim = claim_of(model, parameters, island)
        model = unwrapped(model)
        period = Period(tau, delay)
        coupling = choose_coupling(rule, tau, alpha, beta, delay, center_momentum)
        if server is None and process_group is None:
            server = default_server()
        worker_id = default_worker_id() if worker_id is None else worker_id
        codec = choose_codec(rule, wire)
        has_server = server is not None
        options = ExchangeOptions(
            coupling, period, codec, timeout, fragments, offload, buffers, outlier_ratio, has_server
        )
        tensors = parameters | dict(other_tensors(model, parameters.values()))
        layout = None if claim.problem else Layout(parameters, model, buffers)  # it may refuse them too, at once
        device = layout.device if layout else next(iter(parameters.values())).device
        connector, options = connect(options, claim, process_group, server, worker_id, tensors, device)
        # The base constructor would make groups of its own; this is how it adopts existing ones.
        self.__setstate__(
            {
                "_local": LocalStep(optimizer),
                "_options": options,
                "_model": model,
                "_connector": connector,
                "_elastic": ElasticState(),
                "_counters": Counters(),
                "_finished": False,
            }
        )
        connector.share_weights(tensors)
        assert layout
        self._constants = Constants(layout)

    _local: LocalStep
    _options: ExchangeOptions
    _model: nn.Module | None
    _connector: Connector
    _elastic: ElasticState
    _counters: Counters
    _constants: Constants
    _finished: bool
    _running: Stepper | None = None
    _final_layout: Layout | None = None
    _joined_at: int | None = None
    """The step at which a sampler joined a job."""
    _holding_center = 0
    _has_explained_saved_center = False

    # Looked up each time, because the wrapped optimizer replaces these when it loads state.
    param_groups = property(lambda self: self._local.optimizer.param_groups)
    state = property(lambda self: self._local.optimizer.state)
    defaults = property(lambda self: self._local.optimizer.defaults)

    def step(self, closure: Closure | None = None) -> Any:
        """Take a local step, and exchange the fragments whose turn it is."""
        self._require_own_weights("step")
        if not self.state and not self._local.has_rate() and saving.is_called_by_checkpoint_helpers():
            return self._local(closure, None, None)
        if self._finished:
            raise RuntimeError("step() after finish(); to train on, build a new optimizer or load a saved state")
        scaling = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        return (self._running or self._start()).step(lambda: self._local(closure, *scaling))

    def finish(self) -> None:
        """Make a last exchange and leave. Ranks may get here after different numbers of steps."""
        self._require_own_weights("finish")
        if self._finished:
            return
        self._meet("finish()")
        running = self._running or self._start()
        center = running.finish()
        layout = running.layout
        self._warn_of_changed_constants(layout)
        self._others_training = running.exchange.others_training
        self._keep_center(layout, center)

    def _keep_center(self, layout: Layout, center: Tensor) -> None:
        """For good, so it moves off the device."""
        tensors = layout.shaped(center, CPU) if layout.is_sharded else layout.views(center.cpu())
        self._elastic.center = dict(zip(layout.named, tensors, strict=True))
        self._running = None
        self._final_layout = layout
        self._finished = True
        if self._options.island.size > 1:  # what is left is stripes, which the ranks can no longer save together
            self._elastic.delayed = DelayedState()
            self._elastic.remainders = {}

    def synchronize(self) -> None:
        """Call it on every rank before a barrier, an evaluation or a checkpoint that the ranks make together.

        Streaming ranks of an all-reduce each go at their own speed. This keeps exchanging until all have come, and
        leaves them with one center that holds all their steps. In any other setting it has nothing to do.
        """
        self._synchronize(sends_all=True)

    def _synchronize(self, sends_all: bool) -> None:
        self._require_own_weights("synchronize")
        if self._options.follows_link and not (self._finished or self._options.has_server):
            self._meet("synchronize()")
            running = self._running or self._start()
            assert isinstance(running, StreamingStepper)
            running.synchronize(sends_all)

    def center(self) -> list[Tensor]:
        """Copies of the center after every exchange begun so far, one for each parameter in order.

        A frozen parameter is its own center, and so is every parameter before the first step, unless a server
        already has a center. If a server does not answer, this warns and gives the copy from the last exchange.
        """
        self._meet("center()")
        layout = self._current_layout()
        parts = self._center_parts(layout)  # first, since it may put the layout in a server's order
        centers = dict(zip(layout.tensors, layout.shaped(parts, layout.device), strict=True))
        return [
            centers[tensor] if tensor in centers else tensor.detach().clone() for tensor in self._local.parameters()
        ]

    @contextmanager
    def use_center(self) -> Iterator[None]:
        """Make the model hold the center. Afterwards it has its own weights and buffers again."""
        self._meet("use_center()")
        layout = self._current_layout()
        self._holding_center += 1
        try:
            with layout.holding(self._center_parts(layout)):
                yield
        finally:
            self._holding_center -= 1

    def stats(self) -> Stats:
        """This worker's exchanges, bytes sent, time spent, and distance from the center."""
        return self._counters.read(self._options.period.tau(self._elastic.pace))

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's state, and under `"elastic"` the center and the step count.

        A server's worker saves its own copy of the center, from its last exchange, and downloads nothing.
        """
        if (
            self._running
            and self._elastic.step != self._joined_at
            and not isinstance(self._connector, AllReduceConnector)
            and self._options.island.is_leader
            and not self._has_explained_saved_center
        ):
            self._has_explained_saved_center = True
            logger.warning(
                "With a server, state_dict() holds this worker's copy of the center, from before its last update. That "
                "is enough to resume from. For the center as it is now, use center() or use_center()."
            )
        if self._running:
            self._meet("state_dict()")
        for pre_hook in self._optimizer_state_dict_pre_hooks.values():
            pre_hook(self)
        state = saving.with_elastic(self._local.optimizer.state_dict(), self._elastic_dict())
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            state = post_hook(self, state) or state
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load on every rank. Before the first step some may load nothing, and then start from the loaded center.

        The settings stay as they were given to this optimizer, so the counts of workers and of fragments may change.
        A worker whose sampler has joined a job stays in it, and loads only the wrapped optimizer's state.
        """
        state = dict(state_dict)
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state = pre_hook(self, state) or state
        local, saved = saving.without_elastic(state)
        saved = island_state.opened(saved)
        elastic = ElasticState.from_dict(saved)
        names = list(named_parameters(self.param_groups, self._model))
        # Format 1 has only the center's names, which begin with the trainable parameters'.
        saved_names = (saved or {}).get("parameters") or list(elastic.center or ())[: len(names)]
        elastic.align(layout := self._new_layout())
        island_state.check_shards(elastic, layout)
        local = saving.in_order_of(local, saved_names, names)
        if layout.is_sharded:
            local = saving.sharded_like(local, list(self._local.parameters()))
        job = None if self._joined_at is None else self._running
        if job and self._elastic.step not in (elastic.step, self._joined_at):
            raise UsageError(
                "a worker cannot go back to a saved state within a shared job; load it before the first step"
            )
        self._local.optimizer.load_state_dict(local)
        if job and elastic.step != self._elastic.step:
            job.restart("stale")  # the weights that came with this state are older than the job's
        elif not job:
            if self._running:
                self._running.exchange.close()
            self._elastic = elastic
            self._running = None
            self._finished = False
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __getattr__(self, name: str) -> Any:
        """Schedule-free optimizers have modes, and frameworks look for these methods to tell."""
        if name in ("train", "eval") and "_local" in vars(self):
            return getattr(self._local.optimizer, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._local.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._running:
            raise UsageError("parameters cannot be added after the first step; build a new optimizer")
        self._local.optimizer.add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is like an optimizer that has just loaded this one's state."""
        if not self._options.island.is_plain:
            raise TypeError("an island's optimizer cannot be copied or pickled; use state_dict()")
        kept = {
            name: vars(self)[name]
            for name in ("_local", "_options", "_model", "_connector", "_counters", "_constants", "_finished")
        }
        return kept | {"_elastic": ElasticState.from_dict(island_state.opened(self._elastic_dict()))}

    def _current_layout(self) -> Layout:
        """Until the first step fixes it, weights may still be frozen, added or moved to another device."""
        if self._running:
            return self._running.layout
        if self._final_layout and self._finished:
            return self._final_layout
        self._elastic.align(layout := self._new_layout())
        return layout

    def _new_layout(self) -> Layout:
        return Layout(named_parameters(self.param_groups, self._model), self._model, self._options.buffers)

    def _meet(self, call: str) -> None:
        """After `finish()`, each rank has all that it needs."""
        if not self._finished:
            self._options.island.meet(call)

    def _warn_of_changed_constants(self, layout: Layout) -> None:
        """Whenever the center is taken for a model, and never in a step, since it waits for the device."""
        if self._counters.rates.workers > 1:
            if layout.is_sharded:  # or the copies that FSDP2 has gathered would pass for other tensors
                layout.refresh()
            self._constants.warn_of_changes(layout)

    def _center_parts(self, layout: Layout) -> Parts | Tensor:
        if self._running:
            self._warn_of_changed_constants(layout)
            return self._running.exchange.latest_center()
        center = None
        if not self._finished and not isinstance(self._connector, AllReduceConnector):
            constants = self._constants.fingerprints(layout, has_trained=self._elastic.center is not None)
            center = self._connector.look(layout, self._options, constants)
        elif others := vars(self).pop("_others_training", 0):
            message = "This is the center as it was at finish(). %d other worker(s) were still training."
            logger.warning(message, others)
        return self._own_center(layout) if center is None else center

    def _center_sources(self, layout: Layout) -> tuple[list[Tensor], list[Tensor | None]]:
        """The center that this worker has while no exchange holds one is the first list, less the second."""
        saved = self._elastic.center or {}
        leads = self._local.leads(layout.tensors)
        points = [saved.get(name, tensor) for name, tensor in layout.named.items()]
        return points, [None if name in saved else lead for name, lead in zip(layout.named, leads, strict=True)]

    def _own_center(self, layout: Layout) -> Tensor:
        points, leads = self._center_sources(layout)
        for index, (view, lead) in enumerate(zip(layout.views(flat := layout.flatten(points)), leads, strict=True)):
            if lead is not None:
                view.copy_(layout.shard(index, points[index]) - layout.shard(index, lead))
        return flat

    def _offer(self, context: ExchangeContext, stripes: Tensor) -> Tensor:
        """Fills in this rank's stripes of that center."""
        points, leads = self._center_sources(context.layout)
        leads = [lead if lead is None else lead.to(stripes.device) for lead in leads]
        for fragment in context.fragments:
            own = context.stripes.read_(stripes[fragment.kept], fragment, points)
            for span in context.stripes.tiles(fragment) if any(lead is not None for lead in leads) else ():
                context.stripes.subtract_(own[span], fragment, span, leads)
        return stripes

    def _elastic_dict(self) -> dict[str, Any]:
        running = self._running
        state = self._elastic
        center = None
        if running or state.center is not None:
            layout = self._current_layout()
            center = layout.shaped(running.exchange.saved_center() if running else self._own_center(layout), CPU)
        if running:
            self._warn_of_changed_constants(running.layout)
            running.settle()
        names = list(named_parameters(self.param_groups, self._model))
        if self._options.island.is_plain and not state.named:
            by_name = dict(zip(layout.named, center, strict=True)) if center else None
            return state.to_dict(by_name) | {"parameters": names}
        context = running.context if running else None
        return island_state.to_dict(state, center, self._current_layout(), self._options, context, names)

    def _start(self) -> Stepper:
        layout = self._current_layout()
        island = self._options.island
        loaded = self._elastic.center is not None and self._elastic.step
        if len(set(map(repr, island.poll("starting", lambda: (loaded, list(layout.named)))))) > 1:
            raise UsageError("the ranks of an island must all load the same optimizer state, or all none")
        constants = self._constants.fingerprints(layout, has_trained=self._elastic.center is not None)
        context = ExchangeContext(self._options, layout, self._elastic, self._counters, constants, self._local.settings)
        exchange, restart = self._connector.open(context, partial(self._offer, context))
        self._elastic.center = None
        if self._options.is_streaming:
            self._running = StreamingStepper(context, exchange, self._local)
        elif isinstance(self._options.coupling, DelayedCoupling):
            self._running = DelayedStepper(context, exchange, self._local)
        else:
            self._elastic.delayed = DelayedState()
            self._elastic.named = {}
            self._running = ElasticStepper(context, exchange, self._local)
        if restart:
            self._running.restart("stale")
            self.zero_grad()  # these gradients are of weights that have nothing to do with the job's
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
        tau: Tau | None = None,
        alpha: float | None = None,
        *,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(LookaheadSGD(params, lr, momentum, weight_decay), tau=tau, alpha=alpha, **options)
