"""To a center, an island is one worker."""

import signal
import time
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import easgd
from easgd.core.layout import Layout
from easgd.core.staging import CPU
from easgd.exchange.client import streaming
from easgd.exchange.island.formation import form_island
from easgd.exchange.island.membership import claim_of
from easgd.leasing.exports import template_of
from support import islands
from support.centers import Center, Proxy
from support.processes import Child, run_ranks, start_ranks, wait_until

SETTINGS = [
    {"tau": 3, "local": "eamsgd"},
    {"rule": "delayed", "tau": 4, "wire": "int8", "fragments": 3, "center_momentum": 0.5},
    {"rule": "delayed", "tau": 2, "delay": 1, "wire": "int2"},
    {"rule": "streaming", "tau": 4, "delay": 2, "wire": "int4", "fragments": 2},
]


def alone_on_a_center(rank, kind, address, options, width=37):
    size, seed = dist.get_world_size(), rank // 2 * (kind == "hybrid")  # the second replica must take the first's
    streaming.QUICK_SECONDS = 1e9  # or the machine's load would choose the encoding of the last round
    group = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b")) if kind == "hybrid" else dist.group.WORLD
    model = islands.wrap(islands.network(width, seed), "fsdp2" if kind == "hybrid" else kind, group)
    optimizer = islands.build(model, server=address, **options)
    islands.train(model, optimizer, range(11), 0, rank, size)
    midway = islands.flat(optimizer.center())
    optimizer.finish()
    return midway, islands.flat(optimizer.center()), islands.flat(model.parameters()), optimizer.stats()


@pytest.mark.parametrize(("kind", "options"), list(zip(["hybrid", "fsdp2", "ddp", "fsdp2"], SETTINGS, strict=True)))
def test_an_island_of_four_sends_what_a_plain_worker_sends(tmp_path, kind, options):
    """The model is wider than a chunk, so that chunks and stripes cut across each other."""
    found, sent = [], []
    for size in (1, 4):
        center = Center(tmp_path / str(size))
        with Proxy(center) as proxy:
            found.append(run_ranks(size, alone_on_a_center, kind if size > 1 else None, proxy.address, options, 12001))
        sent.append(proxy.bytes_up + proxy.bytes_down)
        assert [worker["ranks"] for worker in center.status()["workers"]] == [size]
        center.stop()
    (plain,), ranks = found
    assert list(center.snapshot()["center"]) == [name for name, _ in islands.network().named_parameters()]
    assert sent[1] == pytest.approx(sent[0], rel=0.02)
    for rank in ranks:
        for ours, theirs in zip(rank[:3], plain[:3], strict=True):
            assert (ours - theirs).norm() <= (2e-2 if "wire" in options else 1e-4) * theirs.norm()
        assert torch.equal(rank[2], ranks[0][2]) and rank[3].bytes_sent == ranks[0][3].bytes_sent


def looking(rank, address):
    model = islands.wrap(islands.network(seed=5), "fsdp2", dist.group.WORLD)
    parameters = list(model.parameters())[::-1]
    optimizer = easgd.EASGD(parameters, lr=0.0, tau=3, model=model, server=address)
    before = islands.flat(optimizer.center()[::-1])
    islands.train(model, optimizer, range(1), 0, rank, 2)
    optimizer.finish()
    with pytest.raises(easgd.ExchangeError, match=r"'0\.weight' has shape \(38, 5\)"):
        other = islands.wrap(islands.network(38), "ddp", dist.group.WORLD)
        islands.train(other, islands.build(other, tau=3, server=address), range(1), 0, rank, 2)
    return before, islands.flat(model.parameters())


def test_an_island_takes_the_jobs_weights_and_order_and_every_rank_hears_a_refusal(tmp_path):
    center = Center(tmp_path)
    ((_, expected, *_),) = run_ranks(1, alone_on_a_center, None, center.address, {"tau": 3})
    torch.testing.assert_close(run_ranks(2, looking, center.address), [(expected, expected)] * 2)


def until_told(rank, kind, address, folder):
    model = islands.wrap(islands.network(), kind, dist.group.WORLD)
    optimizer, step = islands.build(model, rule="streaming", tau=2, server=address, worker_id=kind), 0
    while True:
        islands.train(model, optimizer, [step := step + 1], len(kind), rank, 2)
        time.sleep(0.05)
        dist.all_reduce(is_told := torch.tensor(int((folder / "stop").exists())))
        if is_told:
            optimizer.finish()
            return islands.flat(model.parameters())


@pytest.mark.e2e
def test_an_island_outlasts_its_center_and_another_island_that_loses_a_rank(tmp_path):
    center = Center(tmp_path / "center")
    lasting, doomed = (start_ranks(2, until_told, kind, center.address, tmp_path) for kind in ("ddp", "fsdp2"))

    def wait_for_exchanges(name):
        enough = center.worker(name).get("exchanges", 0) + 3
        wait_until(lambda: center.worker(name).get("exchanges", 0) >= enough, f"{name} to exchange")

    wait_for_exchanges("ddp"), wait_for_exchanges("fsdp2")
    center.stop(signal.SIGKILL)
    center.start()
    wait_for_exchanges("ddp"), wait_for_exchanges("fsdp2")
    doomed[1].signal()
    assert doomed[0].wait() != 0
    wait_for_exchanges("ddp")
    (tmp_path / "stop").touch()
    one, other = (rank.result() for rank in lasting)
    assert torch.equal(one, other) and one.isfinite().all()


def with_a_short_timeout(rank, address):
    model = islands.wrap(islands.network(600), "ddp", dist.group.WORLD)
    optimizer, began = islands.build(model, tau=2, server=address, timeout=4), time.monotonic()
    islands.train(model, optimizer, range(1), 0, rank, 2)
    return time.monotonic() - began


def test_the_ranks_wait_for_a_download_that_outlasts_the_timeout(tmp_path):
    center = Center(tmp_path)
    run_ranks(1, alone_on_a_center, None, center.address, {"tau": 3}, 600)
    with Proxy(center, bytes_per_second=18_000) as proxy:
        assert min(run_ranks(2, with_a_short_timeout, proxy.address)) > 5


def sampling(rank, kind, address, batch_size, folder):
    model = islands.wrap(islands.network(), kind, dist.group.WORLD if kind else None)
    optimizer, seen = islands.build(model, rule="streaming", server=address), []

    def evaluate():
        with torch.no_grad():
            return {"loss": islands.loss_of(model, 9, 9)}

    sampler = easgd.ElasticSampler(optimizer, 101, batch_size, epochs=2, evaluate=evaluate, best="loss")
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, sampler.total_steps)
    while not sampler.finished:
        for rows in sampler:
            sampler.advance(scheduler)
            islands.train(model, optimizer, rows[:1], 0)
            seen.append(rows)
            (folder / f"began-{kind}").touch()
            wait_until(lambda: len(list(folder.glob("began-*"))) == 2, "both workers to have rows")
            evaluate()  # FSDP2 keeps the weights that it has gathered for this
    return seen, evaluate()["loss"], islands.flat(model.parameters()), len(sampler.take_evaluations())


def test_a_sampler_splits_an_islands_rows_and_all_end_with_the_exported_center(tmp_path, patient_center):
    from safetensors.torch import load_file

    center = Center(tmp_path)
    ranks = [
        *start_ranks(2, sampling, "fsdp2", center.address, 3, tmp_path),
        Child(sampling, 0, None, center.address, 4, tmp_path),
    ]
    seen, losses, weights, evaluations = zip(*(rank.result() for rank in ranks), strict=True)
    of_the_island, of_the_other = islands.rows_trained(*seen[:2]), islands.rows_trained(seen[2])
    assert of_the_island and of_the_other and seen[0] != seen[1]
    assert Counter(of_the_island + of_the_other) == dict.fromkeys(range(101), 2)
    exported = load_file(tmp_path / "model" / "model.safetensors")
    expected = islands.flat(exported[name] for name, _ in islands.network().named_parameters())
    assert all(torch.equal(own, expected) for own in weights) and evaluations[0] == evaluations[1] > 0
    assert losses[0] == losses[2]


def learning_a_buffer(rank, address):
    (network := islands.network()).register_buffer("codebook", torch.zeros(3))
    model = islands.wrap(network, "fsdp2", dist.group.WORLD)
    optimizer = islands.build(model, tau=3, buffers=["codebook"], server=address)
    for step in range(8):
        network.codebook += 0.01 * (rank + 1)
        islands.train(model, optimizer, [step], 0, rank, 2)
    return network.codebook


def test_buffers_that_learn_stay_the_same_on_all_ranks(tmp_path):
    one, other = run_ranks(2, learning_a_buffer, Center(tmp_path).address)
    assert torch.equal(one, other) and one.all()


def exporting_to_a_full_disk(rank):
    model = islands.wrap(islands.network(), "fsdp2", dist.group.WORLD)
    island = form_island(claim_of(model, named := dict(model.named_parameters()), None), 20, CPU, has_server=False)

    def export(center, folder):
        if rank == 0:
            raise OSError("No space left on device")

    return template_of(export, Layout(named, model), island, lambda: None), island.poll("going on", lambda: rank)


def test_an_island_goes_on_together_if_its_leader_cannot_make_the_export_template():
    assert run_ranks(2, exporting_to_a_full_disk) == [(b"", [0, 1])] * 2
