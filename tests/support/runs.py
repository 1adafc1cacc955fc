"""Starting `easgd.train` on the toy task, and reading what a run leaves."""

import json

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support.processes import TESTS, command, free_port

TOY = ["--config-dir", TESTS / "support" / "configs", "+experiment=toy"]


def toy_environment(folder, faults=(), step_seconds=0):
    log = folder.parent / f"{folder.name}-log"
    log.mkdir(exist_ok=True)
    return {"TOY_LOG": str(log), "TOY_FAULTS": json.dumps(faults), "TOY_STEP_SECONDS": str(step_seconds)}


def launch(*nodes):
    """The environment that `torchrun` gives each rank, on nodes with those numbers of ranks."""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(sum(nodes))}
    places = [{"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(size)} for size in nodes for rank in range(size)]
    return [job | place | {"RANK": str(rank)} for rank, place in enumerate(places)]


def start(folder, *overrides, workers=2, per_rank=None, one_node=False, nodes=None, job=TOY, **toy):
    """Ranks of one job, by default each as if alone on its node."""
    nodes = nodes or ([workers] if one_node else [1] * workers)
    return [
        command(
            "easgd.train",
            *job,
            f"run.dir={folder}",
            *overrides,
            *(per_rank(rank) if per_rank else ()),
            env=place | toy_environment(folder, **toy),
        )
        for rank, place in enumerate(launch(*nodes))
    ]


def train(folder, *overrides, **options):
    """Run to the end, and return what rank 0 printed."""
    ranks = start(folder, *overrides, **options)
    assert [rank.wait() for rank in ranks] == [0] * len(ranks), "\n".join(rank.output for rank in ranks)
    return ranks[0].output


def fail(folder, *overrides, **options):
    """Run until every rank has failed, and return what each printed."""
    ranks = start(folder, *overrides, **options)
    assert all([rank.wait() != 0 for rank in ranks]), "\n".join(rank.output for rank in ranks)  # noqa: C419
    return [rank.output for rank in ranks]


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def checkpoint(folder, name="last.pt"):
    return torch.load(folder / "checkpoints" / name, weights_only=True)


def assert_same_center(folder, other):
    torch.testing.assert_close(checkpoint(folder)["center"], checkpoint(other)["center"], rtol=0, atol=0)


def rows_seen(folder, rank):
    path = folder.parent / f"{folder.name}-log" / f"rows-{rank}"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def curves(folder, run):
    """{tag: [(step, value)]} as TensorBoard shows them."""
    events = EventAccumulator(str(folder / "tensorboard" / run)).Reload()
    return {tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
