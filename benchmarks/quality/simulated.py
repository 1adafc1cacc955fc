"""One run of one method in a single process. The peers' arithmetic is written out here; timed runs use their code."""

import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from benchmarks.quality import ablations
from benchmarks.quality.diloco import OuterStep
from benchmarks.quality.plan import EASGD, GLANCES, STEP_SECONDS, Job, Scenario, Settings, Trainee, easgd_worker
from benchmarks.quality.rounds import FRAGMENTS, Rounds, group_parameters, is_compressed, plan_rounds
from benchmarks.simulator.network import Pipe, Route
from benchmarks.simulator.world import World
from easgd.core.codec import Codec

ARITHMETIC_SHARE = 0.005
"""Of the fastest step, for each snapshot and each pull."""


def simulate(job: Job, scenario: Scenario, method: str, settings: Settings, seed: int, split: str) -> dict[str, float]:
    first = Trainee(job, seed, settings["lr"])
    if method in ("single", "limit"):
        return first.judge(
            [train_alone(first, round(job.time), sum(scenario.speeds) if method == "limit" else 1)], split
        )
    if method in EASGD:
        start = partial(easgd_worker, job, scenario, method, settings, seed)
        with ablations.applied(method):
            center, figures = _with_a_center(start, scenario, job.time, first.layout.size)
        return first.judge([center], split) | figures
    rounds = plan_rounds(method, settings, scenario, job.time, first.layout.tensors)
    if method == "ddp":
        if settings["compression"] != "fp16":
            _compress_like_powersgd(first, settings["compression"])
        return first.judge([train_alone(first, rounds.count, sum(rounds.steps))], split)
    workers = [Trainee(job, seed, settings["lr"], rank, len(rounds.steps)) for rank in range(len(rounds.steps))]
    if method in ("postlocal", "paced"):
        return first.judge([_local_sgd(workers, rounds)], split)
    return first.judge(_diloco(workers, rounds, settings, Codec("int4") if method != "torchft" else None), split)


def _with_a_center(
    start: Callable[[int], Trainee], scenario: Scenario, time: float, weights: int
) -> tuple[Tensor, dict[str, float]]:
    """The center as it is when the time is up, and some figures. `start` builds the worker of a rank."""
    seconds = time * STEP_SECONDS
    speed = scenario.bytes_per_second(weights) or math.inf
    shared = (Pipe(speed), Pipe(speed)) if scenario.shares_center_link else None
    team = [start(rank) for rank in range(len(scenario.speeds))]
    everyone = list(team)
    gains: list[float] = []

    def work(worker: Trainee, rank: int, life: int) -> None:
        duration = STEP_SECONDS / scenario.speeds[rank]
        # The first workers join before the clock starts, as in the timed runs.
        link = Route() if shared and rank == 0 else Route(speed, scenario.round_trip * STEP_SECONDS, shared)
        route = link if life else Route()
        worker.couple(server=world.connector(f"worker-{rank}-{life}", route))
        worker.controls.join()
        vars(route).update(vars(link))
        while True:
            while scenario.pauses and int(10 * clock.now() / seconds) % len(team) == rank:
                clock.sleep(duration)
            clock.sleep(duration)
            worker.train((clock.now() - duration / 2) / seconds)

    def glance() -> None:
        gains.append(world.center.status()["gain"] or 1.0)

    with World(snapshot_seconds=math.inf, arithmetic_seconds=ARITHMETIC_SHARE * STEP_SECONDS) as world:
        clock = world.clock
        programs = [clock.start(partial(work, worker, rank, 0)) for rank, worker in enumerate(team)]
        for number in range(GLANCES):
            clock.call_at((number + 0.5) / GLANCES * seconds, glance)
        for life in range(1, scenario.kills + 1):
            clock.sleep(seconds / (scenario.kills + 1))
            rank = (life - 1) % len(team)
            clock.kill(programs[rank].host)
            everyone.append(newcomer := start(rank))
            newcomer.next_batch = team[rank].next_batch
            team[rank] = newcomer
            programs[rank] = clock.start(partial(work, newcomer, rank, life))
        clock.sleep(seconds - clock.now())
        for program in programs:
            if program.result.done():
                program.result.result()  # it has failed
        steps = sum(worker.counts.steps for worker in everyone)
        figures = {"steps": steps, "period": team[0].optimizer.stats().tau, "gain": round(statistics.fmean(gains), 2)}
        return world.center.weights(), figures


def train_alone(trainee: Trainee, steps: int, batches: float) -> Tensor:
    for step in range(steps):
        trainee.train((step + 0.5) / steps, int((step + 1) * batches) - int(step * batches))
    return trainee.weights()


def _compress_like_powersgd(trainee: Trainee, rank: int) -> None:
    """It is linear, so compressing the workers' mean gradient is the same as compressing each one's."""
    matrices = [parameter for parameter in trainee.layout.tensors if is_compressed(parameter, rank)]
    errors, rights = [torch.zeros_like(m) for m in matrices], [torch.randn(m.shape[1], rank) for m in matrices]
    clip = trainee._shape_gradients

    def compress_and_clip(step: int) -> Tensor:
        for matrix, error, right in zip(matrices, errors, rights, strict=True) if step >= 2 else ():
            left = torch.linalg.qr(error.add_(matrix.grad) @ right).Q
            error.sub_(matrix.grad.copy_(left @ right.copy_(error.T @ left).T))
        return clip(step)

    trainee._shape_gradients = compress_and_clip


def _local_sgd(workers: Sequence[Trainee], rounds: Rounds) -> Tensor:
    for number in range(rounds.count):
        for worker, steps in zip(workers, rounds.steps, strict=True):
            for step in range(steps):
                worker.train((number + (step + 0.5) / steps) / rounds.count)
        mean = sum(steps * w.weights() for w, steps in zip(workers, rounds.steps, strict=True)) / sum(rounds.steps)
        for worker in workers:
            worker.layout.assign(mean)
    return mean


def _diloco(workers: Sequence[Trainee], rounds: Rounds, settings: Settings, codec: Codec | None) -> list[Tensor]:
    """Returns the shared weights, and the first worker's own."""

    def rounded(values: Tensor) -> Tensor:
        return codec.decode(codec.encode_(values), values) if codec else values

    groups = [group_parameters(worker.layout.tensors) for worker in workers]
    outers, steps = [OuterStep(group, settings) for group in groups[0]], rounds.steps[0]
    for number in range(rounds.count):
        outer, fragments = outers[number % FRAGMENTS], [own[number % FRAGMENTS] for own in groups]
        for step in range(steps):
            for worker in workers:
                worker.train((number + (step + 0.5) / steps) / rounds.count)
            if step + 1 == steps - rounds.delay:
                mean = rounded(sum(rounded(outer.gradient(fragment)) for fragment in fragments)) / len(workers)
        outer.step(mean)
        for fragment in fragments:
            outer.merge_into(fragment)
    return [torch.cat([outer.shared for outer in outers]), workers[0].weights()]
