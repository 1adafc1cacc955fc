"""A link that is slow is not down, and one that is down is said to be."""

import signal
import threading

import torch
from hypothesis import given
from hypothesis import strategies as st

import easgd
from easgd.protocol import channel, segments
from easgd.protocol import messages as m
from support import runs
from support.centers import Center, Proxy
from support.processes import wait_until
from support.walker import Walker


@given(payload=st.binary(max_size=3000), size=st.integers(1, 4000))
def test_a_message_cut_into_segments_is_put_together_again(payload, size):
    message, assembly = m.encode(m.Ok(), payload), segments.Assembly()
    *leading, last = segments.cut(message, size)
    for marker, segment in leading:
        assert marker == segments.SEGMENT
        assembly.add(segment)
    assert [bytes(frame) for frame in assembly.complete(last)] == message and len(leading) < segments.MAX_SEGMENTS


def test_a_chunk_that_outlasts_every_timeout_is_sent_once_and_its_worker_is_not_lost(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(channel, "SILENCE_SECONDS", 2.0)
    center, size = Center(tmp_path, "--lost-after", 2.5, "--absence", 2.5), 40_000
    with Proxy(center, bytes_per_second=8 * size / 3.5) as proxy:
        walker = Walker(proxy.address, size, rule="delayed", timeout=3)
        walker.optimizer.finish()  # a seed, a fetch, a push and a fetch, each one chunk
    assert max(proxy.bytes_up, proxy.bytes_down) < 2.1 * 8 * size
    assert "is lost" not in center.process.output and "Cannot reach" not in caplog.text


def test_a_job_on_a_slow_link_ends_on_exactly_its_budget_with_nobody_lost(tmp_path):
    center, folder = Center(tmp_path / "center", "--lost-after", 3, "--absence", 3), tmp_path / "workers"
    with Proxy(center, bytes_per_second=250_000) as proxy:
        settings = [f"exchange.address={proxy.address}", "model.width=8000", "train.epochs=0.4", "easgd.fragments=2"]
        workers = [center.train(folder, *settings, "easgd.wire=int8", rank=rank, step_seconds=0.1) for rank in range(2)]
        assert [worker.wait() for worker in workers] == [0, 0] and center.process.wait() == 0
    assert sum(len(runs.rows_seen(folder, rank)) for rank in range(2)) == 12
    assert runs.summary(center.folder)["status"] == "completed" and "is lost" not in center.process.output


def test_a_seeder_that_was_overtaken_while_it_joined_starts_from_the_center(tmp_path):
    center = Center(tmp_path)
    with Proxy(center) as proxy:
        slow = Walker(proxy.address, size := (m.MAX_WINDOW + 1) * m.CHUNK_VALUES)
        proxy.cut("Fetch", m.MAX_WINDOW + 1, "before")  # the first that must wait until the seeding has ended
        proxy.on_cut = lambda: Walker(center.address, size).walk(8, by=1.0).optimizer.finish()
        assert slow.walk(1, by=0.0).x[-1] > 2


def test_in_a_stall_center_says_what_it_gives_and_a_checkpoint_never_downloads(tmp_path, caplog):
    center = Center(tmp_path)
    with Proxy(center) as proxy:
        walker = Walker(proxy.address, 100_000, rule="delayed", tau=8).walk(8, by=1.0)
        assert walker.center()[0] == 8
        before = proxy.bytes_down
        assert walker.optimizer.state_dict()["elastic"]["center"]["parameter 0"][0] in (0, 8)
        assert proxy.bytes_down - before < 10_000 and "this worker's copy of the center" in caplog.text
        center.process.signal(signal.SIGSTOP)
        assert walker.center().unique().tolist() in ([0], [8]) and "In place of the center, this is" in caplog.text
        center.process.signal(signal.SIGCONT)
        wait_until(lambda: caplog.clear() or (walker.center()[0] == 8 and not caplog.text), "the center to answer")


def test_a_last_push_that_a_restarted_center_holds_in_part_is_not_applied_twice(tmp_path):
    center = Center(tmp_path)
    with Proxy(center) as proxy:
        walker = Walker(proxy.address, 3 * m.CHUNK_VALUES, rule="delayed", tau=100).walk(5, by=1.0)

        def restart():
            wait_until(lambda: proxy.cuts, "the cut")
            proxy.is_partitioned = True
            center.stop()
            proxy.is_partitioned = False
            center.start()

        proxy.cut("Push", 2, "before")
        (restarter := threading.Thread(target=restart)).start()
        walker.optimizer.finish()
        restarter.join()
    assert "resumes from its snapshot" in center.process.output and walker.center().unique().tolist() == [5]


def test_a_long_evaluation_costs_a_worker_its_weights_but_not_its_optimizers_state(tmp_path):
    center, x = Center(tmp_path, "--absence", 2), torch.zeros(5, dtype=torch.float64, requires_grad=True)
    optimizer = easgd.ElasticOptimizer(torch.optim.Adam([x]), tau=2, server=center.address)
    busy, x.grad = Walker(center.address), torch.ones_like(x)
    for _ in range(5):
        optimizer.step()
    with optimizer.use_center():
        wait_until(lambda: busy.walk(2, by=1e-3) and "is lost" in center.process.output, "the absence")
    for _ in range(5):
        optimizer.step()
    optimizer.finish()
    assert "restarts from the center" in center.process.output and optimizer.state[x]["step"] == 10


def test_a_job_whose_only_worker_is_stuck_says_so_and_ends_with_an_error(tmp_path):
    center = Center(tmp_path / "center", "--stall", 4)
    center.train(tmp_path / "worker", "exchange.worker_id=w", step_seconds=600)
    assert center.process.wait(60) == 1 and runs.summary(center.folder)["status"] == "failed"
    assert "no worker has trained, evaluated or transferred anything for 4 s" in center.process.output
    assert "w is training, and has been stuck" in center.process.output
    center.start()
    assert center.train(tmp_path / "another").wait() == 0
