"""Ranks that differ from each other, or fail."""

import os
import signal
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn

import easgd
from support.models import flat, mlp, poisoned, take_steps
from support.processes import run_ranks, start_ranks, wait_until


def seeded_by_rank(rank):
    model = mlp(seed=rank)
    optimizer = easgd.EASGD(model.parameters(), 0.1, 4)
    built = flat(model.parameters())
    model.load_state_dict(mlp(seed=10 + rank).state_dict())
    take_steps(model, optimizer, 0)
    optimizer.finish()
    return built, flat(optimizer.center())


def test_ranks_seeded_differently_start_from_the_same_weights_and_center():
    results = run_ranks(2, seeded_by_rank)
    assert all(torch.equal(built, flat(mlp(seed=0).parameters())) for built, _ in results)
    assert torch.equal(results[0][1], results[1][1])


def shaped_by_rank(rank):
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2 + (rank == 2)))
    with pytest.raises(ValueError) as refusal:
        easgd.EASGD(model.parameters(), 0.1, 4, model=model)
    return str(refusal.value)


def test_a_different_shape_fails_on_every_rank_naming_the_tensor():
    for message in run_ranks(3, shaped_by_rank):
        assert "'1.weight' has shape (2, 8) in rank 0 but (3, 8) in rank 2" in message


def own_head(rank):
    heads = nn.ModuleList([mlp(), mlp()])
    optimizer = easgd.EASGD(heads.parameters(), 0.1, 2, momentum=0.5)
    take_steps(heads[rank], optimizer, 6)
    optimizer.finish()
    return flat(optimizer.center()).chunk(2)


def test_heads_that_only_one_rank_trains_both_move_in_the_center():
    for head in run_ranks(2, own_head)[0]:
        assert (head != flat(mlp().parameters())).all()


def skipping_steps(rank, fused):
    model, scaler = mlp(), torch.GradScaler("cpu")
    optimizer = easgd.ElasticOptimizer(torch.optim.Adam(model.parameters(), 0.01, fused=fused), tau=3)
    for step in range(10):
        optimizer.zero_grad()
        loss = model(torch.randn(4, 4)).sum() * (torch.inf if rank == 1 and step in (2, 3, 7) else 1)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        total = torch.tensor([step])
        dist.all_reduce(total)
        assert total == 2 * step
    exchanges = optimizer.stats().exchanges
    optimizer.finish()
    return exchanges, int(optimizer.state[model[0].weight]["step"]), flat(optimizer.center())


@pytest.mark.parametrize("fused", [False, True])
def test_steps_that_a_scaler_skips_on_one_rank_count_towards_tau(fused):
    first, second = run_ranks(2, skipping_steps, fused)
    assert (first[:2], second[:2]) == ((4, 10), (4, 7))
    assert torch.equal(first[2], second[2]) and first[2].isfinite().all()


def two_optimizers(rank, interleaved):
    models = [mlp(seed=1), mlp(seed=2)]
    optimizers = [easgd.EASGD(model.parameters(), 0.1, 2) for model in models]
    schedule = [(which, step) for which in (0, 1) for step in range(9)]
    if interleaved:  # after the first step, each rank steps them in its own order
        schedule.sort(key=lambda entry: (entry[1], entry[0] != rank if entry[1] else entry[0]))
    for which, step in schedule:
        take_steps(models[which], optimizers[which], range(step, step + 1), rank)
    for optimizer in optimizers:
        optimizer.finish()
    return flat(optimizers[0].center() + optimizers[1].center())


def test_two_optimizers_messages_do_not_cross():
    assert torch.equal(run_ranks(2, two_optimizers, True)[1], run_ranks(2, two_optimizers, False)[1])


def test_a_parameter_that_two_optimizers_share_is_followed_by_both_centers():
    x = nn.Parameter(torch.zeros(1))
    optimizers = [easgd.EASGD([x], 0.05, tau, 0.3) for tau in (2, 3)]
    for _ in range(300):
        for optimizer in optimizers:
            x.grad = x.detach() - 1
            optimizer.step()
    assert [optimizer.center()[0].item() for optimizer in optimizers] == pytest.approx([1, 1], abs=1e-3)


def in_pairs(rank):
    dist.new_group([0, 1])  # so that the members of each pair differ in how many groups they have
    groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    model = mlp(seed=rank)
    optimizer = easgd.EASGD(model.parameters(), 0.1, 2, process_group=groups[rank % 2])
    take_steps(model, optimizer, 5, rank)
    optimizer.finish()
    return flat(optimizer.center()), optimizer.stats().alpha


def test_each_process_group_has_its_own_center():
    centers, alphas = zip(*run_ranks(4, in_pairs), strict=True)
    assert torch.equal(centers[0], centers[2]) and torch.equal(centers[1], centers[3])
    assert not torch.equal(centers[0], centers[1]) and set(alphas) == {0.45}


def many_optimizers(rank):
    descriptors = []
    for _ in range(6):
        model = mlp()
        optimizer = easgd.EASGD(model.parameters(), 0.1, 2)
        for _ in range(2):
            take_steps(model, optimizer, 3, rank)
            optimizer.finish()
            optimizer.load_state_dict(optimizer.state_dict())
        descriptors.append(psutil.Process().num_fds())
    return descriptors


def test_a_finished_optimizer_frees_its_process_group_and_can_load_and_go_on():
    for descriptors in run_ranks(2, many_optimizers):
        assert descriptors[-1] <= descriptors[1] + 2


def ahead_of_a_sleeper(rank, marker):
    model = mlp()
    optimizer = easgd.EASGD(model.parameters(), 0.1, 4)
    take_steps(model, optimizer, 4)
    if rank == 1:
        wait_until(marker.exists, "rank 0 to run a whole period past an exchange that rank 1 has not joined")
    take_steps(model, optimizer, 4)
    marker.touch()
    optimizer.finish()


def test_the_exchange_runs_behind_the_next_tau_steps(tmp_path):
    assert run_ranks(2, ahead_of_a_sleeper, tmp_path / "ahead") == [None, None]


def loading_on_some(rank, states):
    model = mlp(seed=rank)
    optimizer = easgd.EASGD(model.parameters(), 0.0, 3)
    if states[rank]:
        optimizer.load_state_dict(states[rank])
    try:
        take_steps(model, optimizer, 1)
    except ValueError as error:
        return str(error)
    return flat(model.parameters()), flat(optimizer.center()), optimizer.state_dict()["elastic"]["step"]


def state_after(steps):
    model = mlp(seed=7)
    optimizer = easgd.EASGD(model.parameters(), 0.1, 3)
    take_steps(model, optimizer, steps)
    optimizer.param_groups[0]["lr"] = 0.0
    return optimizer.state_dict()


def test_a_rank_that_loaded_nothing_starts_from_the_loaded_center():
    state = state_after(4)
    weights, center, step = run_ranks(2, loading_on_some, [None, state])[0]
    assert torch.equal(center, flat(state["elastic"]["center"].values()))
    assert torch.equal(weights, center) and step == 5


def test_states_from_different_steps_are_refused_on_every_rank():
    for message in run_ranks(2, loading_on_some, [state_after(4), state_after(8)]):
        assert "different centers, from steps 4 and 8" in message


@pytest.mark.parametrize("bad_step", [5, 29])
def test_a_worker_that_turns_nan_is_named_and_reset_and_the_center_stays_finite(bad_step):
    for center, own, warnings, error in run_ranks(2, poisoned, [bad_step]):
        assert center.isfinite().all() and own.isfinite().all() and error is None
        assert ["rank 1" in warning for warning in warnings if "non-finite" in warning] == [True]


def test_repeated_nans_end_the_run_on_every_rank():
    for center, _, _, error in run_ranks(2, poisoned, range(30)):
        assert center.isfinite().all() and "rank 1 turned non-finite again" in error


def losing_a_peer(rank, number):
    model = mlp()
    optimizer = easgd.EASGD(model.parameters(), 0.1, 2, timeout=4)
    take_steps(model, optimizer, 4)
    center, began = flat(optimizer.center()), time.monotonic()
    if rank == 1:
        os.kill(os.getpid(), number)
    with pytest.raises(easgd.ExchangeError, match="lost contact"):
        take_steps(model, optimizer, 10)
    assert torch.equal(flat(optimizer.state_dict()["elastic"]["center"].values()), center)
    return time.monotonic() - began


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_peer_is_an_error_within_the_timeout_and_the_center_can_still_be_saved(number):
    assert start_ranks(2, losing_a_peer, number)[0].result() < 15


def losing_a_peer_of_a_subgroup(rank):
    group, model = dist.new_group([0, 1]), mlp()
    if rank == 2:  # it takes no part, and forming the optimizer's own group must not need it
        return None
    optimizer = easgd.EASGD(model.parameters(), 0.1, 2, process_group=group, wire="int8", timeout=20)
    take_steps(model, optimizer, 4)
    if rank == 1:
        optimizer.center()
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(easgd.ExchangeError, match="rank 0 lost contact"):
        take_steps(model, optimizer, 10)
    return "named"


def test_a_subgroup_forms_without_the_other_ranks_and_names_a_lost_peer():
    assert start_ranks(3, losing_a_peer_of_a_subgroup)[0].result() == "named"
