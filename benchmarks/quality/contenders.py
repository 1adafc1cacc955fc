"""Each synchronous peer of a timed run, set up around the same worker and run by its own code where it has any."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer

from benchmarks.quality.diloco import OuterStep
from benchmarks.quality.plan import Settings, Trainee
from benchmarks.quality.rounds import FRAGMENTS, Rounds, group_parameters
from easgd.core.codec import BLOCK, Codec

STORE_PORT, LIGHTHOUSE_PORT = 29500, 29510
TIMEOUT = timedelta(seconds=180)


@dataclass
class Contender:
    candidates: Callable[[], list[Tensor]]
    """The models that it could hand over."""
    after_step: Callable[[int, int], None] = lambda number, steps: None
    """It is given the round's number, and the steps taken in it."""
    kept: Any = None
    """What would stop serving if it were collected."""


def join_group(rank: int, addresses: list[str]) -> None:
    dist.init_process_group("gloo", f"tcp://{addresses[0]}:{STORE_PORT}", TIMEOUT, len(addresses), rank)


def start(
    method: str, worker: Trainee, settings: Settings, rounds: Rounds, rank: int, addresses: list[str]
) -> Contender:
    if method == "torchft":
        return _torchft(worker, settings, rounds, rank, addresses)
    join_group(rank, addresses)
    if method == "paced":
        return _paced(worker, rounds, rank)
    if method == "streaming-diloco":
        return _streaming_diloco(worker, settings, rounds)
    if method == "ddp":
        _wrap_in_ddp(worker, settings["compression"], rounds.steps[rank])
    else:  # it averages in the step that ends the warm-up, and then every period
        averager = PeriodicModelAverager(rounds.steps[0], warmup_steps=rounds.steps[0] - 1)
        worker.optimizer = PostLocalSGDOptimizer(worker.local, averager)
    return Contender(lambda: [worker.weights()])


def _wrap_in_ddp(worker: Trainee, compression: int | str, batches: int) -> None:
    worker.model = model = nn.parallel.DistributedDataParallel(worker.model, gradient_as_bucket_view=True)
    if compression == "fp16":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    else:
        state = powerSGD_hook.PowerSGDState(None, compression, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    passes = 0

    def synchronize_the_last_batch(*_: object) -> None:
        nonlocal passes
        model.require_backward_grad_sync = (passes := passes + 1) % batches == 0

    model.register_forward_pre_hook(synchronize_the_last_batch)


def _paced(worker: Trainee, rounds: Rounds, rank: int) -> Contender:
    mean = worker.weights()

    def after_step(_: int, steps: int) -> None:
        if steps == rounds.steps[rank]:
            dist.all_reduce(move := ((worker.weights() - mean) * (steps / sum(rounds.steps))).bfloat16())
            worker.layout.assign(mean.add_(move))

    return Contender(lambda: [mean], after_step)


def _streaming_diloco(worker: Trainee, settings: Settings, rounds: Rounds) -> Contender:
    groups, codec, ranks = group_parameters(worker.layout.tensors), Codec("int4"), dist.get_world_size()
    outers, background, means = [OuterStep(group, settings) for group in groups], ThreadPoolExecutor(1), []

    def swap_shards(values: Tensor) -> Tensor:
        dist.all_to_all_single(received := torch.empty_like(data := codec.encode_(values)), data)
        return codec.decode(received, values)

    def average(gradient: Tensor) -> Tensor:
        shards = swap_shards(nn.functional.pad(gradient, (0, -len(gradient) % (ranks * BLOCK))).clone())
        return swap_shards(shards.view(ranks, -1).mean(0).repeat(ranks))[: len(gradient)]

    def after_step(number: int, steps: int) -> None:
        outer, group = outers[number % FRAGMENTS], groups[number % FRAGMENTS]
        if steps == rounds.steps[0] - rounds.delay:
            means.append(background.submit(average, outer.gradient(group)))
        if steps == rounds.steps[0]:
            outer.step(means.pop().result())
            outer.merge_into(group)

    return Contender(lambda: [torch.cat([outer.shared for outer in outers]), worker.weights()], after_step)


def _torchft(worker: Trainee, settings: Settings, rounds: Rounds, rank: int, addresses: list[str]) -> Contender:
    import torchft
    from torchft.coordination import LighthouseServer
    from torchft.local_sgd import DiLoCo

    logging.disable(logging.INFO)
    lighthouse = f"{addresses[0]}:{LIGHTHOUSE_PORT}"
    patience = {"quorum_tick_ms": 10, "heartbeat_timeout_ms": 60_000}  # heartbeats queue behind the weights
    server = LighthouseServer(lighthouse, len(addresses), **patience) if rank == 0 else None
    store = dist.TCPStore(addresses[rank], 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(TIMEOUT),
        worker.model.load_state_dict,
        worker.model.state_dict,
        min_replica_size=len(addresses),
        use_async_quorum=False,
        timeout=TIMEOUT,
        quorum_timeout=TIMEOUT,
        heartbeat_interval=timedelta(seconds=2),
        rank=0,
        world_size=1,
        store_addr=addresses[rank],
        store_port=store.port,
        lighthouse_addr=f"http://{lighthouse}",
        replica_id=f"replica-{rank}",
        hostname=addresses[rank],
        init_sync=False,
    )
    manager.start_quorum()  # forms its process group before the clock starts, as the others do
    groups, (rate, momentum) = group_parameters(worker.layout.tensors), settings["outer"]
    diloco = DiLoCo(
        manager,
        [nn.ParameterList(group) for group in groups],
        worker.local,
        [torch.optim.SGD(group, rate, momentum, nesterov=momentum > 0) for group in groups],
        FRAGMENTS * rounds.steps[0],
        pin_memory=False,
        use_bucketization=True,
        fragment_sync_delay=rounds.delay,
        fragment_update_alpha=settings["keep"] or 0.0,
    ).__enter__()
    shared = [tensor for fragment in diloco._fragments for tensor in fragment.original_parameters.values()]
    return Contender(lambda: [worker.layout.flatten(shared), worker.weights()], kept=(server, store))
