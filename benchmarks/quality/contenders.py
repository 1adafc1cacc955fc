"""Each method of a timed run, set up around the same worker."""

import logging
import math
import shutil
import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer

from benchmarks.quality.plan import Settings, diloco_delay
from benchmarks.simulator.replica import Replica
from easgd.protocol.security import Address, Keys
from easgd.server.members import Limits
from easgd.server.service import Service
from easgd.server.zmq_front import ZmqFront

STORE_PORT, CENTER_PORT, LIGHTHOUSE_PORT = 29500, 29600, 29510
TIMEOUT = timedelta(seconds=120)


@dataclass
class Contender:
    weights: Callable[[], Tensor]
    """A flat copy of the model that it would hand over."""
    period: int = 1
    phase: int = 0
    """After how many steps of a period that model is new, and can be read without stalling a transfer."""
    drain: Callable[[], object] = lambda: None
    """Waits for a transfer in flight, so that none goes on while the clock is stopped."""

    def is_settled(self, steps: int) -> bool:
        return (steps - self.phase) % self.period == 0


def start(
    method: str, replica: Replica, settings: Settings, rank: int, addresses: list[str], has_server: bool
) -> Contender:
    if method == "single":
        return Contender(replica.weights)
    if has_server:
        replica.couple(server=f"{addresses[-1]}:{CENTER_PORT}")
        return Contender(replica.center)
    if method == "diloco":
        return _diloco(replica, settings, rank, addresses)
    dist.init_process_group("gloo", f"tcp://{addresses[0]}:{STORE_PORT}", TIMEOUT, len(addresses), rank)
    period = settings["period"]
    if method == "ddp":
        replica.model = nn.parallel.DistributedDataParallel(replica.model, gradient_as_bucket_view=True)
        if addresses[0] != "127.0.0.1":
            replica.model.register_comm_hook(None, fp16_compress_hook)
        return Contender(replica.weights)
    if method.startswith("postlocal"):
        # It averages in the step that ends the warm-up, and then every period.
        replica.optimizer = PostLocalSGDOptimizer(replica.local, PeriodicModelAverager(period, warmup_steps=period - 1))
        return Contender(replica.weights, period)
    replica.couple()
    delay = settings.get("delay")
    phase = 0 if method == "paper" or delay == 0 else (delay or period) - 1
    return Contender(
        lambda: torch.cat([part.flatten() for part in replica.optimizer.center()]),
        period,
        phase,
        replica.optimizer.center,
    )


def _diloco(replica: Replica, settings: Settings, rank: int, addresses: list[str]) -> Contender:
    import torchft
    from torchft.coordination import LighthouseServer
    from torchft.local_sgd import DiLoCo

    logging.disable(logging.INFO)
    kept = []  # these stop serving when they are collected
    if rank == 0:
        kept.append(LighthouseServer(f"{addresses[0]}:{LIGHTHOUSE_PORT}", len(addresses), quorum_tick_ms=10))
    kept.append(store := dist.TCPStore(addresses[rank], 0, is_master=True, wait_for_workers=False))
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(TIMEOUT),
        replica.model.load_state_dict,
        replica.model.state_dict,
        min_replica_size=len(addresses),
        use_async_quorum=False,
        timeout=TIMEOUT,
        rank=0,
        world_size=1,
        store_addr=addresses[rank],
        store_port=store.port,
        lighthouse_addr=f"http://{addresses[0]}:{LIGHTHOUSE_PORT}",
        replica_id=f"replica-{rank}",
        hostname=addresses[rank],
        init_sync=False,
    )
    manager.start_quorum()  # forms its process group before the clock starts, as the others do
    (rate, momentum), delay = settings["outer"], diloco_delay(settings)
    outer = torch.optim.SGD(replica.model.parameters(), rate, momentum, nesterov=momentum > 0)
    options = {"use_bucketization": True, "fragment_sync_delay": delay, "fragment_update_alpha": 0.5 if delay else 0.0}
    diloco = DiLoCo(manager, [replica.model], replica.local, outer, settings["period"], pin_memory=False, **options)
    shared = diloco.__enter__()._fragments[0].original_parameters
    return Contender(lambda _=kept: replica.layout.flatten(shared.values()), settings["period"])


def start_center(address: str, folder: Path) -> Callable[[], Tensor]:
    """The standalone center's own service and front end. Returns what copies its weights."""
    shutil.rmtree(folder, ignore_errors=True)
    service = Service(folder, Limits(absence=math.inf))  # its workers stand still while the clock does

    def serve() -> None:
        ZmqFront(Address.parse(f"{address}:{CENTER_PORT}"), Keys.find()).serve(service, until=lambda: False)

    threading.Thread(target=serve, daemon=True).start()
    return lambda: service._center._values.clone()
