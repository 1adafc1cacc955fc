"""An epoch's order, and budgets in steps and tokens."""

import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from easgd.data.shuffle import LazyShuffle
from easgd.training import batches
from easgd.training.batches import BatchStream, derive_seed
from easgd.training.jobs.plan import proposed_plan
from easgd.training.worker import Worker
from easgd.util.errors import UsageError
from support import runs
from support.settings import quick_load
from support.toy import Toy


class Endless(Toy):
    def size(self, split):
        return 10**12

    def tokens_per_row(self):
        return 10


def worker(task, *overrides):
    config, _ = quick_load(["+experiment=toy", *overrides], runs.TOY[1])
    return Worker(config, task({"width": 4}), torch.device("cpu"), "worker-0")


@given(rows=st.integers(1, 1100), batch_size=st.integers(20, 500), seed=st.integers(0, 2**32))
def test_a_lazy_epoch_holds_every_row_once(rows, batch_size, seed):
    epoch = LazyShuffle(rows, batch_size, torch.Generator().manual_seed(seed))
    assert torch.cat(epoch[:]).sort().values.equal(torch.arange(rows))
    assert [len(batch) for batch in epoch] == [len(batch) for batch in torch.arange(rows).split(batch_size)]


def test_a_trillion_rows_come_at_once_evenly_mixed_and_anew_each_epoch():
    stream = BatchStream(Endless({}), 1000, seed=0)
    first, next_epoch = (torch.cat([stream.rows(start + n) for n in range(20)]) for start in (0, stream.per_epoch))
    for tenths in (first // 10**11, first % 10):
        pairs = (10 * tenths[:-1] + tenths[1:]).bincount(minlength=100)  # of neighbours; 200 are expected of each
        assert 140 < pairs.min() <= pairs.max() < 260
    assert len(torch.cat([first, next_epoch]).unique()) == 40_000


def test_a_run_of_the_first_release_keeps_its_order_from_checkpoint_to_checkpoint(monkeypatch):
    monkeypatch.setattr(batches, "MAX_WHOLE_ROWS", 100)
    released = torch.randperm(240, generator=torch.Generator().manual_seed(derive_seed(0, "epoch", 0)))[:8]
    new, resumed, again = workers = [worker(Toy, "train.batch_size=8") for _ in range(3)]
    for each in workers:
        each.couple()
    resumed.load_state_dict({k: v for k, v in new.state_dict().items() if k != "has_lazy_order"}, own=True)
    again.load_state_dict(resumed.state_dict(), own=False)
    assert [each.stream.rows(0).equal(released) for each in workers] == [False, True, True]
    assert [proposed_plan(each).has_lazy_order for each in workers] == [True, False, False]


def test_a_task_with_its_own_order_keeps_it_and_lazy_batches_are_counted_right(monkeypatch):
    class Backwards(Toy):
        def epoch(self, batch_size, generator):
            return super().epoch(batch_size, generator)[::-1]

    monkeypatch.setattr(batches, "MAX_WHOLE_ROWS", 100)
    own, lazy = BatchStream(Backwards({}), 100, seed=0), BatchStream(Toy({}), 100, seed=0)
    assert [[stream.count_rows(at, at + 1) for at in range(4)] for stream in (own, lazy)] == [
        [40, 100, 100, 40],
        [100, 100, 40, 100],
    ]


def test_a_servers_job_of_the_first_release_keeps_its_order_also_for_a_new_worker(tmp_path):
    folder, job = tmp_path / "run", ["exchange=server", f"task.rows={(rows := batches.MAX_WHOLE_ROWS + 8)}"]
    runs.train(folder, *job, "train.steps=4", workers=1)
    snapshot = torch.load(path := folder / "snapshots" / "last.pt")
    assert snapshot["job"]["plan"].pop("has_lazy_order")
    torch.save(snapshot, path)
    shutil.rmtree(folder / "checkpoints")
    runs.train(folder, *job, "train.steps=8", workers=1)
    released = torch.randperm(rows, generator=torch.Generator().manual_seed(derive_seed(0, "epoch", 0)))
    assert [
        seen == batch.tolist() for seen, batch in zip(runs.rows_seen(folder, 0), released[:64].split(8), strict=True)
    ] == 4 * [False] + 4 * [True]


def test_budgets_in_batches_and_a_job_shorter_than_an_epoch_is_still_evaluated():
    plan = proposed_plan(worker(Endless, "train.steps=50", "train.accumulate=4"))
    assert (plan.budget, plan.evaluate_every) == (200, 20)
    assert proposed_plan(worker(Endless, "train.tokens=1e4", "train.batch_size=30")).budget == 34
    assert worker(Toy, "train.batch_size=100").stream.count_for_rows(2 * 240 + 101) == 2 * 3 + 2
    with pytest.raises(UsageError, match=r"train.tokens needs a task that counts tokens"):
        proposed_plan(worker(Toy, "train.tokens=1e4"))
    with pytest.raises(UsageError, match=r"must be null when train.steps is set"):
        worker(Endless, "train.tokens=1e4", "train.steps=5")


@pytest.mark.parametrize("exchange", ["allreduce", "server"])
def test_the_workers_share_a_budget_of_steps_which_can_be_raised(tmp_path, exchange, patient_center):
    folder = tmp_path / "run"
    for steps in (20, 36):
        runs.train(folder, f"exchange={exchange}", f"train.steps={steps}")
        assert sum(len(runs.rows_seen(folder, rank)) for rank in range(2)) == steps
