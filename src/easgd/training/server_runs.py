"""The two ways to run a job on a center server: hosting the center in rank 0, or dialling a standalone one."""

import logging
from contextlib import ExitStack, suppress
from pathlib import Path

import torch.distributed as dist
from filelock import FileLock

from easgd.exchange.client.connector import dial, identity_of, new_worker_id
from easgd.exchange.client.driver import ThreadDriver
from easgd.exchange.collective.group import RankGroup
from easgd.protocol.gloo import GlooLink
from easgd.protocol.links import LocalLink
from easgd.protocol.messages import Frames
from easgd.protocol.security import Address, Keys
from easgd.reporting.summary import Summary
from easgd.server.gloo_front import GlooFront
from easgd.server.members import Limits
from easgd.server.service import Service
from easgd.training.jobs.leased import LeasedJob, job_settings
from easgd.training.jobs.plan import proposed_plan
from easgd.training.launch import on_every_rank, pair_groups
from easgd.training.paths import save_paths
from easgd.training.progress import Progress
from easgd.training.worker import Worker
from easgd.util.errors import ExchangeError, UsageError
from easgd.util.files import lock_folder, write_text
from easgd.util.logs import log_to_file
from easgd.util.signals import StopRequest

logger = logging.getLogger("easgd")

# With a worker's own time to leave, this stays inside the 30 s that torchrun allows after SIGTERM.
GOODBYE_SECONDS = 12.0


def run_hosted(worker: Worker, ranks: RankGroup, folder: Path, progress: Progress) -> int:
    exchange, place = worker.config.exchange, worker.place
    groups, driver = pair_groups(ranks, place.leaders[1:]), None
    service: Service | None = None

    def answer(frames: Frames) -> Frames:
        assert service is not None
        return service.answer(frames)

    if place.is_leader:
        transfers, beats = map(GlooLink, groups[ranks.rank]) if ranks.rank else (LocalLink(answer), LocalLink(answer))
        driver = ThreadDriver(transfers, beats, worker.name, exchange.timeout)
    checkpoints = folder / "checkpoints" / (worker.name if place.worker else "")
    job = on_every_rank(
        ranks, "reading checkpoints", lambda: LeasedJob(worker, driver, checkpoints, progress, place.worker == 0)
    )
    if ranks.rank == 0:
        service = Service(
            folder,
            Limits(
                exchange.lost_after,
                exchange.absence,
                max_workers=place.workers,
                stall=2 * max(exchange.timeout, exchange.absence),
                disk_patience=exchange.timeout,
            ),
        )
        coupling, data = worker.controls.options.coupling, worker.task.fingerprint()
        service.replan(identity_of(worker.layout, coupling, None, data, job_settings(worker)), proposed_plan(worker))
    stop, everyone_left = StopRequest(), True
    try:
        try:
            job.join()
        finally:
            if service:  # only now, so that it is the host that seeds the center, which costs it no transfer
                front = GlooFront(service, groups)
        summary = job.run(stop)
        if place.worker == 0 and summary and summary.succeeded:
            job.export_whole(folder / "model")
    finally:
        if driver:
            driver.close()
        if service:
            service.ask_workers_to_stop()
            everyone_left = front.wait_for_goodbyes(GOODBYE_SECONDS)
            summary = service.close()
    if service and (cause := service.why_unsaved()):
        raise OSError(f"{cause}. The same command resumes from what was last saved.")
    if summary:
        if summary.succeeded and everyone_left:
            save_paths(worker, ranks, folder)
        logger.info("%s", summary.describe(folder))
    if everyone_left and dist.is_initialized():
        dist.destroy_process_group()
    return _exit_code(summary, stop)


def run_dialling(worker: Worker, folder: Path, progress: Progress) -> int:
    exchange, place = worker.config.exchange, worker.place
    address, keys = Address.parse(exchange.address or ""), Keys.find()
    with ExitStack() as cleanup:

        def claim_id() -> str | None:
            if not place.is_leader:
                return None
            name, lock = _claim_id(folder / "workers", exchange.worker_id)
            cleanup.callback(lock.release)
            return name

        worker.name = place.ranks.gather(on_every_rank(place.ranks, "starting", claim_id), "starting")[0]
        worker.reseed()
        own = folder / "workers" / worker.name
        log_to_file(own / "logs" / ("worker.log" if place.is_leader else f"rank-{place.ranks.rank}.log"))
        worker.config.log_kept_defaults()
        driver = dial(address, keys, worker.name, exchange.timeout) if place.is_leader else None
        if driver:
            cleanup.callback(driver.close)
        job = LeasedJob(worker, driver, own / "checkpoints", progress)
        if driver:
            write_text(own / "config.yaml", worker.config.to_yaml())
            devices = (
                f"{place.ranks.size} x {worker.device.type} under {place.kind}" if place.kind else worker.device.type
            )
            logger.info("%s (%s, in %s) is joining %s", worker.name, devices, own, driver.client.center)
        job.join()
        stop = StopRequest()
        steps_before = worker.counts.steps
        summary = job.run(stop)
        has_whole = bool(summary and summary.succeeded and job.export_whole(own / "model"))
        save_paths(worker, RankGroup(None, exchange.timeout, alone=True), own)
    if dist.is_initialized():
        dist.destroy_process_group()
    if summary and place.is_leader and worker.counts.steps == steps_before:
        logger.warning("This center's job had no data left. `easgd control` extends it; a new job needs another --dir.")
    if summary is None and job.has_retired:
        logger.info("%s has retired, as the job's owner asked. The same command joins again.", worker.name)
        return 0
    if summary is None:
        logger.info("%s has left the job. Run the same command to join it again.", worker.name)
    elif summary.succeeded:
        logger.info("%s\nThe model, the curves and summary.json are in the center's folder.", summary.describe(None))
    if has_whole:
        logger.info("Frozen weights are not sent to the center. The model with them is in %s.", own / "model")
    return _exit_code(summary, stop)


def _claim_id(workers: Path, wanted: str | None) -> tuple[str, FileLock]:
    """The id of a worker that is not running, or else a new one. So identical commands resume, and never collide."""
    if wanted:
        return wanted, lock_folder(workers / wanted, "worker", wait=5.0)
    # A folder gets its logs only once it is locked, so a twin that starts at the same moment cannot take it.
    for logs in sorted(workers.glob("*/logs")):
        with suppress(UsageError):
            return logs.parent.name, lock_folder(logs.parent, "worker", wait=0.0)
    name = new_worker_id()
    return name, lock_folder(workers / name, "worker", wait=0.0)


def _exit_code(summary: Summary | None, stop: StopRequest) -> int:
    if summary and summary.error:
        raise ExchangeError(summary.error)
    return 0 if summary and summary.succeeded else stop.exit_code
