"""`server="host:port"` in a user's own loop, against a real center."""

import copy
import gc
import json
import shutil
import signal
import time

import pytest
import torch

import easgd
from easgd.exchange.counters import Stopwatch
from easgd.protocol import channel
from easgd.protocol.messages import CHUNK_VALUES
from support.centers import Center, Proxy
from support.models import backward, flat, follow, mlp, take_steps
from support.paper import assert_follows_paper
from support.processes import Child, command, wait_until
from support.walker import Walker


def test_one_worker_follows_the_paper(tmp_path):
    settings = {"lr": 0.05, "tau": 3, "alpha": 0.3, "beta": 0.8, "momentum": 0.9}
    assert_follows_paper([follow(0, [20], settings | {"server": Center(tmp_path).address})], [20], settings)


@pytest.mark.parametrize("wire", [None, "int8"])
def test_each_exchange_takes_effect_once_wherever_the_link_is_cut(tmp_path, monkeypatch, wire):
    monkeypatch.setattr(channel, "SILENCE_SECONDS", 0.5)
    monkeypatch.setattr(channel, "MAX_SILENCE_SECONDS", 1.0)
    center, size = Center(tmp_path, "--absence", 600), 2 * CHUNK_VALUES + 7
    with Proxy(center) as proxy:
        walker = Walker(proxy.address, size, wire=wire)
        proxy.cut("Seed", 2, "reply")
        walker.walk(1, by=0.0)
        other = Walker(center.address, size).walk(1, by=0.0)
        for kind, nth in [("Push", 1), ("Push", 2), ("Push", 3), ("Fetch", 1), ("Fetch", 3), ("Report", 1)]:
            for phase in ("before", "midway", "reply", "silently"):
                cuts = proxy.cuts
                proxy.cut(kind, nth, phase)
                wait_until(lambda cuts=cuts: walker.walk(1) and proxy.cuts > cuts, f"a cut in a {kind}")
                exchanges = walker.optimizer.stats().exchanges
                other.walk(2)
                wait_until(lambda n=exchanges: walker.walk(1).optimizer.stats().exchanges > n + 1, "exchanges to go on")
        other.optimizer.finish()
        proxy.cut("Leave", 1, "reply")
        walker.optimizer.finish()
    assert proxy.cuts == 26
    torch.testing.assert_close(walker.center() + walker.x + other.x, walker.walked + other.walked, rtol=0, atol=1e-9)
    assert center.status()["exchanges"] == walker.optimizer.stats().exchanges + other.optimizer.stats().exchanges


@pytest.mark.parametrize("phase", ["before", "reply"])
def test_a_cut_while_joining_is_retried(tmp_path, phase):
    center = Center(tmp_path)
    with Proxy(center) as proxy:
        proxy.cut("Hello", 1, phase)
        walker = Walker(proxy.address, start=3.0)
        assert walker.walk(1).center().tolist() == [3.0] * 5
    assert proxy.cuts == 1 and center.status()["live_workers"] == 1


@pytest.mark.parametrize(("wire", "ratio"), [("bf16", 2), ("int8", 4)])
def test_an_encoding_cuts_the_bytes_in_both_directions_and_keeps_small_progress(tmp_path, wire, ratio):
    def run(wire):
        with Proxy(Center(tmp_path / str(wire))) as proxy:
            walker = Walker(proxy.address, size=100_000, start=1.0, wire=wire, lr=1e-5)
            torch.manual_seed(0)
            walker.walk(400).optimizer.finish()
        return walker.center() - 1, proxy.bytes_up, proxy.bytes_down

    (exact, exact_up, exact_down), (encoded, up, down) = run(None), run(wire)
    assert (encoded - exact).norm() < 0.02 * exact.norm()
    assert exact_up / 2 / up > 0.9 * ratio and exact_down / 2 / down > 0.85 * ratio  # float64 is twice float32


def test_auto_chooses_a_tau_that_hides_this_workers_transfer(tmp_path, monkeypatch):
    monkeypatch.setattr(Stopwatch, "step_seconds", 0.01)  # real steps would be longer on a busy machine
    with Proxy(Center(tmp_path), delay=0.1) as proxy:
        walker = Walker(proxy.address, tau="auto")
        wait_until(lambda: walker.walk(1).optimizer.stats().exchanges > 8, "a few exchanges")
        assert 10 <= walker.optimizer.stats().tau <= 200  # a push and a fetch may share one delay


def walk_alongside(address, marker):
    walker = Walker(address).walk(1, by=0.0)
    wait_until(marker.exists, "the others to join")
    torch.manual_seed(int(time.time_ns()))
    walker.walk(200).optimizer.finish()
    return walker.walked - walker.x.detach()


def test_processes_that_start_before_the_center_conserve_the_sum(tmp_path):
    center = Center(tmp_path / "center", start=False)
    children = [Child(walk_alongside, center.address, tmp_path / "go") for _ in range(3)]
    wait_until(lambda: all("Cannot reach" in child.output for child in children), "the workers to wait")
    center.start()
    wait_until(lambda: center.status()["exchanges"] == 3, "all to join")
    (tmp_path / "go").touch()
    given_to_center = sum(child.result() for child in children)
    assert center.stop() == 0
    torch.testing.assert_close(center.snapshot()["center"]["parameter 0"], given_to_center, rtol=0, atol=1e-9)


def test_a_later_worker_starts_from_the_center_and_alpha_follows_the_live_count(tmp_path):
    center = Center(tmp_path)
    first = Walker(center.address).walk(9, by=1.0)
    now = first.center()
    second = Walker(center.address, start=-50.0).walk(1, by=0.0)
    assert torch.equal(second.x, now) and now[0] > 1
    assert first.walk(4).optimizer.stats().alpha == 0.45
    second.optimizer.finish()
    assert first.walk(4).optimizer.stats().alpha == 0.9


def test_a_fixed_alpha_is_capped_as_workers_join_with_one_warning(tmp_path, caplog):
    center = Center(tmp_path)
    walkers = [Walker(center.address, alpha=0.5).walk(1) for _ in range(2)]
    assert walkers[0].walk(4).optimizer.stats().alpha == 0.5 and "capped" not in caplog.text
    walkers.append(Walker(center.address).walk(1))
    assert walkers[0].walk(8).optimizer.stats().alpha == 1 / 3 and caplog.text.count("capped") == 1


def test_a_worker_stuck_half_way_through_a_transfer_delays_no_other(tmp_path):
    center = Center(tmp_path)
    with Proxy(center) as proxy:
        stuck = Walker(proxy.address, size=3 * CHUNK_VALUES).walk(2)
        proxy.cut("Push", 2, "silently")
        wait_until(lambda: stuck.walk(1) and proxy.cuts, "the cut")
        proxy.is_partitioned = True
        assert Walker(center.address, size=3 * CHUNK_VALUES).walk(20).optimizer.stats().exchanges == 10
        before = stuck.walk(4).optimizer.stats()
        assert stuck.walk(20).optimizer.stats().wait_seconds - before.wait_seconds < 0.5


def test_a_worker_that_was_away_restarts_from_the_center(tmp_path):
    center = Center(tmp_path, "--absence", 2)
    away, busy = Walker(center.address).walk(2, by=0.0), Walker(center.address)
    wait_until(lambda: time.sleep(0.01) or (busy.walk(2, by=1.0) and "is lost" in center.process.output), "the loss")
    reached = busy.center()[0]
    away.walk(4, by=0.0).optimizer.finish()
    assert away.center()[0] == reached == away.x[0] and reached > 10


@pytest.mark.parametrize("snapshot", ["kept", "damaged", "gone"])
def test_workers_train_through_a_center_crash_and_then_carry_it_forward(tmp_path, caplog, snapshot):
    center = Center(tmp_path, "--snapshot-every", 0.2)
    walker = Walker(center.address).walk(41, by=1.0).walk(20, by=0.0)  # its recent updates are tiny, the next is not
    wait_until(lambda: walker.walk(2, by=0.0) and (tmp_path / "snapshots" / "previous.pt").exists(), "two snapshots")
    center.stop(signal.SIGKILL)
    before = walker.x[0].item()
    assert walker.walk(100, by=1.0).x[0] > before + 95
    if snapshot == "gone":
        shutil.rmtree(tmp_path / "snapshots")
    if snapshot == "damaged":
        (tmp_path / "snapshots" / "new.pt").write_bytes(b"PK")
    center.start()
    wait_until(lambda: walker.walk(2, by=0.0) and "has restarted" in caplog.text, "the worker to notice")
    walker.walk(40, by=0.0).optimizer.finish()
    assert walker.center()[0] > before + 45  # half of the progress, since the two met in the middle
    assert ("seeds the center" if snapshot == "gone" else "resumes from its snapshot") in center.process.output


def test_under_the_delayed_rule_a_restarted_center_does_not_pull_its_worker_back(tmp_path, caplog):
    center = Center(tmp_path, "--snapshot-every", 3600)
    walker = Walker(center.address, alpha=1.0, rule="delayed").walk(2, by=0.0)
    wait_until(lambda: (tmp_path / "snapshots" / "last.pt").exists(), "the first snapshot")
    walker.walk(100, by=1.0)
    center.stop(signal.SIGKILL)
    walker.walk(4, by=0.0)
    center.start()
    wait_until(lambda: walker.walk(2, by=0.0) and "has restarted" in caplog.text, "the worker to notice")
    walker.walk(10, by=0.0).optimizer.finish()
    assert walker.center()[0] == pytest.approx(100)


def test_past_the_outage_limit_a_step_fails_and_the_state_can_be_saved(tmp_path):
    center = Center(tmp_path)
    walker = Walker(center.address, timeout=2).walk(9, by=1.0)
    center.stop(signal.SIGKILL)
    with pytest.raises(easgd.ExchangeError, match=f"{center.address} has been out of reach for"):
        wait_until(lambda: not walker.walk(1), "the error", 20)
    assert walker.optimizer.state_dict()["elastic"]["center"]["parameter 0"][0] > 1


def test_the_first_step_has_a_deadline(tmp_path):
    with pytest.raises(easgd.ExchangeError, match="nothing accepts connections"):
        Walker(Center(tmp_path, start=False).address, timeout=0.5).walk(1)


def test_a_worker_that_turns_nan_is_reset_and_repeats_end_only_that_worker(tmp_path):
    center, model = Center(tmp_path), mlp()
    optimizer = easgd.ElasticOptimizer(
        torch.optim.Adam(model.parameters()), tau=2, server=center.address, worker_id="w"
    )

    def poison_and_go_on():
        backward(model, 0)
        model[0].weight.grad.fill_(torch.nan)
        optimizer.step()
        take_steps(model, optimizer, 6)
        assert (
            flat([*model.parameters(), *optimizer.center(), optimizer.state[model[0].weight]["exp_avg"]])
            .isfinite()
            .all()
        )

    poison_and_go_on()
    assert "w restarts from the center: its update was not finite" in center.process.output
    with pytest.raises(easgd.DivergedError, match="w turned non-finite again"):
        for _ in range(3):
            poison_and_go_on()
    other = mlp()
    take_steps(other, easgd.EASGD(other.parameters(), 0.1, 2, server=center.address), 3)
    assert flat(other.parameters()).isfinite().all()


def test_another_model_is_refused_by_name(tmp_path):
    center = Center(tmp_path)
    Walker(center.address).walk(1)
    with pytest.raises(easgd.ExchangeError, match=r"has shape \(6,\) in this worker but \(5,\) in the job"):
        Walker(center.address, size=6).walk(1)


def test_a_dropped_optimizer_leaves_and_a_copy_is_a_new_worker(tmp_path):
    center = Center(tmp_path)
    walker = Walker(center.address).walk(3)
    twin = copy.deepcopy(walker).walk(3)
    assert center.status()["live_workers"] == 2 and twin.optimizer.stats().workers == 2
    del walker
    wait_until(lambda: gc.collect() + 1 and center.status()["live_workers"] == 1, "the first to leave", 5)


def test_status_shows_each_workers_state_rate_staleness_and_distance(tmp_path):
    center = Center(tmp_path, "--lost-after", 2)
    slow, fast = (Walker(center.address, worker_id=name).walk(2, by=1.0) for name in ("slow", "fast"))
    fast.walk(5, by=1.0).center(), slow.walk(1, by=1.0).center()
    fast.optimizer.finish()
    wait_until(lambda: center.worker("slow")["steps_per_second"], "a heartbeat")
    as_json, table = (command("easgd.status", center.address, *flags) for flags in (["--json"], []))
    assert as_json.wait() == table.wait() == 0
    workers = {worker["id"]: worker for worker in json.loads(as_json.output)["workers"]}
    assert (workers["slow"]["state"], workers["fast"]["state"]) == ("training", "left")
    assert workers["slow"]["staleness"] >= 3 and workers["slow"]["distance"] == pytest.approx(2 * 5**0.5)
    assert all(word in table.output for word in ("steps/s", "staleness", "distance", "slow", "training"))
    center.stop()
    missing = command("easgd.status", center.address, "--timeout", 0.5)
    assert missing.wait() == 1 and f"cannot reach the center at {center.address}" in missing.output
