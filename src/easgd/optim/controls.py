"""What a job needs of an optimizer beyond its public surface."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn

from easgd.core.layout import Layout
from easgd.exchange.base import Connector, ExchangeOptions, Parts
from easgd.exchange.client.exchange import Download, ServerExchange
from easgd.exchange.client.island import IslandExchange
from easgd.optim.optimizer import ElasticOptimizer
from easgd.optim.stepper import Stepper
from easgd.protocol.messages import Source


class Controls:
    def __init__(self, optimizer: ElasticOptimizer) -> None:
        self.optimizer = optimizer

    @property
    def options(self) -> ExchangeOptions:
        return self.optimizer._options

    @property
    def model(self) -> nn.Module | None:
        return self.optimizer._model

    @property
    def layout(self) -> Layout:
        return self.optimizer._current_layout()

    @property
    def connector(self) -> Connector:
        return self.optimizer._connector

    @property
    def has_started(self) -> bool:
        return bool(self.optimizer._running or self.optimizer._finished)

    def join(self, connector: Connector | None = None) -> Stepper:
        """Start as the first step would, and if a connector is given, through that one."""
        self.optimizer._connector = connector or self.connector
        return self.optimizer._running or self.optimizer._start()

    def stay_in_job(self) -> None:
        """From now on, loading a state must not end the exchange: the job's leases depend on it."""
        self.optimizer._joined_at = self.optimizer._elastic.step

    def compare(self, settings: Mapping[str, str], *, only: bool = False) -> None:
        """Before joining: warn also, or `only`, if other workers differ in these settings."""
        local = self.optimizer._local
        local.settings = {**({} if only else local.settings), **settings}

    def catch_up(self) -> None:
        """`synchronize` without its last period, for which a job that has been told to stop may have no time."""
        self.optimizer._synchronize(sends_all=False)

    @contextmanager
    def holding(self, center: Tensor | Parts) -> Iterator[None]:
        """Make the model hold those weights. Afterwards it has its own again, and its modules their modes."""
        modes = {module: module.training for module in self.model.modules()} if self.model else {}
        try:
            with self.layout.holding(center):
                yield
        finally:
            for module, training in modes.items():
                module.training = training

    def own_center(self) -> Parts:
        """This worker's copy, which costs no download."""
        return self.join().exchange.saved_center()

    def count_from(self, step: int) -> None:
        """Before joining, when the weights are a saved center. The rule then does not treat the run as young."""
        self.optimizer._elastic.step = step

    def abandon(self) -> None:
        """Leave after an error, with no last exchange."""
        if self.optimizer._running:
            self.optimizer._running.exchange.close()

    def download(self, source: Source) -> Download:
        exchange = self.join().exchange
        assert isinstance(exchange, ServerExchange | IslandExchange)
        return exchange.start_download(source)

    def finish_in_place(self) -> None:
        """Make the last exchange, and leave the center in the model."""
        self.optimizer.finish()
        with self.optimizer.use_center():
            center = self.layout.flatten()
        self.layout.assign(center)

    def finish_with(self, center: Tensor) -> None:
        """Leave a job that has ended. The model and the optimizer's center become that one."""
        running = self.join()
        running.exchange.close()
        running.layout.refresh()
        running.layout.assign(center)
        self.optimizer._keep_center(running.layout, center)
