"""From settings to a finished run: every check first, then the job."""

import logging
import math
from collections.abc import Callable
from dataclasses import asdict

import torch
import torch.distributed as dist

from easgd.core.identity import identity_difference
from easgd.exchange.collective.group import RankGroup
from easgd.tasks import Split, Task
from easgd.training.config import Config
from easgd.training.islands import Place, find_place
from easgd.training.jobs.plan import budget_of
from easgd.training.jobs.synchronous import SynchronousJob
from easgd.training.launch import Launch, choose_device, exchange_group, join_job, on_every_rank
from easgd.training.paths import save_paths
from easgd.training.progress import Progress
from easgd.training.server_runs import run_dialling, run_hosted
from easgd.training.worker import Worker
from easgd.util.checks import require_one_of
from easgd.util.errors import UsageError
from easgd.util.files import lock_folder, write_text
from easgd.util.logs import log_to_file
from easgd.util.signals import StopRequest

logger = logging.getLogger("easgd")

# Long enough for the workers of a launcher that was just killed to notice, save and exit.
LOCK_WAIT_SECONDS = 5.0
OWN_SETTINGS = ("train.batch_size", "train.accumulate", "train.precision")
Agreement = Callable[[RankGroup], tuple[Config, Callable[[], Task]]]


def run(config: Config, build_task: Callable[[], Task], launch: Launch, agree: Agreement) -> int:
    """Train, and return the exit code."""
    exchange, island = config.exchange, config.easgd.island
    if exchange.kind == "allreduce" and not island:
        config.easgd.check(launch.workers)
    device, task = choose_device(config.backend, launch), build_task()
    progress = Progress(visible=launch.local_rank == 0)
    # A plain worker finds its mistakes before it waits for the others. An island needs its ranks to do so.
    worker = None if island else _new_worker(config, task, device, Place(launch.rank))
    if exchange.address:
        if worker is None:
            node = join_job(launch, exchange.timeout, node_only=True)
            worker = _new_worker(config, task, device, find_place(node, island, launch.local_rank, device))
            _check_same_job(worker, node)
        return run_dialling(worker, config.run_dir(), progress)
    ranks = join_job(launch, exchange.timeout)
    agreed, build_task = agree(ranks)
    if agreed is not config:  # another node has the run, which began with other defaults
        config, task, worker = agreed, build_task(), None
    exchange, folder = config.exchange, config.run_dir()
    place = find_place(ranks, config.easgd.island, launch.local_rank, device)
    if exchange.kind == "allreduce" and place.kind and place.workers == 1:
        raise UsageError(
            f"easgd.island={place.kind} makes this one node one worker, which has nobody to exchange with; "
            "add a node, use exchange=server, or leave easgd.island null"
        )
    worker = worker or _new_worker(config, task, device, place)
    worker.place, worker.name = place, f"worker-{place.worker}"
    _check_same_job(worker, ranks)
    owner = worker.name if place.is_leader else f"rank-{launch.rank}"
    lock = on_every_rank(ranks, "locking run.dir", lambda: lock_folder(folder, owner, LOCK_WAIT_SECONDS))
    try:
        log_to_file(folder / "logs" / f"rank-{launch.rank}.log")
        config.log_kept_defaults()
        group = exchange_group(ranks, device) if exchange.kind == "allreduce" else None
        how = f"{device.type}, {exchange.kind} over {'NCCL' if group else 'Gloo'}, tau={config.easgd.tau}"
        how += f"; this one is {place.ranks.size} ranks under {place.kind}" * bool(place.kind)
        logger.info(
            "Training %s weights on %d worker(s) (%s) in %s", f"{worker.layout.size:,}", place.workers, how, folder
        )
        if exchange.kind == "server":
            return run_hosted(worker, ranks, folder, progress)
        worker.couple(process_group=group, timeout=exchange.timeout)
        return _run_lockstep(worker, ranks, progress)
    finally:
        lock.release()


def _run_lockstep(worker: Worker, ranks: RankGroup, progress: Progress) -> int:
    config = worker.config
    job = SynchronousJob(worker, ranks, config.run_dir(), progress)
    if ranks.rank == 0 and (job.has_work() or not (config.run_dir() / "config.yaml").exists()):
        write_text(config.run_dir() / "config.yaml", config.to_yaml())
    stop = StopRequest()
    summary = job.run(stop)
    save_paths(worker, ranks, config.run_dir())
    logger.info("%s", summary.describe(config.run_dir()))
    if dist.is_initialized():
        dist.destroy_process_group()
    return 0 if summary.succeeded else stop.exit_code


def _new_worker(config: Config, task: Task, device: torch.device, place: Place) -> Worker:
    worker = Worker(config, task, device, f"worker-{place.worker}", place)
    _try_an_evaluation(worker)
    budget_of(worker)  # it may refuse the settings
    return worker


def _try_an_evaluation(worker: Worker) -> None:
    """On two rows now, so that a wrong metric name does not wait for the first epoch to show."""
    split: Split = "val" if worker.task.size("val") else "test"
    if rows := min(2, worker.task.size(split)):
        with torch.random.fork_rng(devices=[], enabled=split == "test"):  # released runs drew nothing for that split
            metrics = worker.metrics(worker.measure(worker.layout.flatten(), split, torch.arange(rows)), rows)
        if split == "val":
            require_one_of("eval.metric", worker.config.eval.metric, list(metrics))
        # One digit, so that it is the same on every device.
        if math.isfinite(loss := abs(metrics.get("loss", math.nan))):
            worker.untrained_loss = float(f"{loss:.0e}")


def _check_same_job(worker: Worker, ranks: RankGroup) -> None:
    """Ranks whose settings differ would not meet at the same steps."""
    config = worker.config
    shared = config.result_settings() | {f"checkpoint.{k}": v for k, v in asdict(config.checkpoint).items()}
    shared["log.paths_every_steps"] = config.log.paths_every_steps
    # A file may have another path on each node; the data's fingerprint speaks for its content.
    shared = {key: value for key, value in shared.items() if not key.startswith("data.")}
    del shared["easgd.island"]  # `find_place` has compared it within each node
    if config.exchange.kind == "server" and not config.exchange.address:  # its workers take their steps alone
        shared = {key: value for key, value in shared.items() if key not in OWN_SETTINGS}
    identities = ranks.gather(worker.identity() | {"settings": shared}, "comparing settings")
    for rank, identity in enumerate(identities):
        if difference := identity_difference(identities[0], identity, ranks.name(0), ranks.name(rank)):
            raise UsageError(f"the ranks were not given the same job: {difference}")
