"""An island's state, through `torch.distributed.checkpoint` and into other sizes."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from easgd.exchange.client.exchange import ServerExchange
from support import islands
from support.centers import Center
from support.processes import run_ranks
from support.shared import once

OPTIONS = {"rule": "delayed", "tau": 4, "center_momentum": 0.5, "fragments": 3}


def leg(rank, kind, size, steps, load_from, save_to, options):
    group, (worker, part) = islands.own_group(size), divmod(rank, size)
    model = islands.wrap(islands.network(seed=bool(load_from)), kind, group)
    optimizer = islands.build(model, **options)
    if load_from:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=load_from / str(worker), process_group=group)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    for step in steps:
        islands.train(model, optimizer, [step], worker, part, size)
        if step == 10 and save_to:
            state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
            dcp.save(state, checkpoint_id=save_to / str(worker), process_group=group)
    optimizer.finish()
    return islands.flat(optimizer.center())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return once("saved islands", lambda: (folder, run_ranks(4, leg, "fsdp2", 2, range(17), None, folder, OPTIONS)[0]))


@pytest.mark.parametrize(("kind", "size"), [("fsdp2", 2), ("fsdp2", 3), ("ddp", 1)])
def test_a_sharded_state_resumes_in_an_island_of_any_size_or_kind(saved, kind, size):
    folder, uninterrupted = saved
    resumed = run_ranks(2 * size, leg, kind, size, range(11, 17), folder, None, OPTIONS)[0]
    torch.testing.assert_close(resumed, uninterrupted, rtol=0, atol=0 if size == 2 else 1e-4)


def whole_and_resumed(rank, folder, options):
    whole = leg(rank, "fsdp2", 2, range(17), None, folder, options)
    return whole, leg(rank, "fsdp2", 2, range(11, 17), folder, None, options)


def test_an_encoded_all_reduce_resumes_exactly_with_what_each_rank_had_rounded_off_and_its_momentum(tmp_path):
    options = {"rule": "streaming", "tau": 4, "delay": 2, "wire": "int4", "center_momentum": 0.5, "fragments": 2}
    assert torch.equal(*run_ranks(4, whole_and_resumed, tmp_path, options)[0])


def going_on_after_a_finish_that_sent_nothing(rank):
    worker, part = divmod(rank, 2)
    model = islands.wrap(network := islands.network(), "ddp", islands.own_group(2))
    optimizer = islands.build(model, **OPTIONS)
    islands.train(model, optimizer, range(10), worker, part, 2)
    network.load_state_dict(islands.network(seed=3).state_dict())
    optimizer.finish()
    network.load_state_dict((state := optimizer.state_dict())["elastic"]["center"])
    optimizer.load_state_dict(state)
    optimizer.param_groups[0]["lr"], before = 0.0, islands.flat(model.parameters())
    islands.train(model, optimizer, range(8), worker, part, 2)
    return (islands.flat(model.parameters()) - before).norm()


def test_a_finished_islands_state_owes_no_pull_made_of_one_ranks_stripes():
    assert max(run_ranks(4, going_on_after_a_finish_that_sent_nothing)) < 1e-5


def by_file(rank, kind, address, steps, load_from, save_to):
    size = dist.get_world_size()
    model = islands.wrap(network := islands.network(), kind, dist.group.WORLD)
    optimizer = islands.build(model, server=address, **OPTIONS)
    if load_from:
        weights, state = torch.load(load_from, weights_only=True)
        network.load_state_dict(weights)
        optimizer.load_state_dict(state)
        optimizer.load_state_dict(optimizer.state_dict())
    with mock.patch.object(ServerExchange, "prefetch"):  # or the clock would decide how fresh the saved center is
        islands.train(model, optimizer, steps, 0, rank, size)
    state = optimizer.state_dict()
    if rank == 0:
        torch.save([network.state_dict(), state], save_to)
    return state["elastic"]["step"], islands.flat(state["elastic"]["center"].values())


def test_a_ddp_islands_state_is_whole_and_passes_to_a_plain_worker_and_back(tmp_path):
    def relay(kinds):
        found = None
        for number, kind in enumerate(kinds):
            center, files = Center(tmp_path / f"{kinds}-{number}"), (found and tmp_path / "state", tmp_path / "state")
            found = run_ranks(
                2 if kind else 1, by_file, kind, center.address, range(7 * number, 7 * number + 7), *files
            )
            center.stop()
        return found[0]

    torch.testing.assert_close(relay(["ddp", None, "ddp"]), relay([None] * 3), rtol=0, atol=1e-4)
