"""An epoch's order, and budgets in steps and tokens."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from easgd.cli.settings import load
from easgd.data import shuffle
from easgd.data.shuffle import LazyShuffle
from easgd.training.batches import BatchStream, derive_seed
from easgd.training.jobs.plan import proposed_plan
from easgd.training.worker import Worker
from easgd.util.errors import UsageError
from support import runs
from support.toy import Toy


class Endless(Toy):
    def size(self, split):
        return 10**12

    def tokens_per_row(self):
        return 10


def worker(task, *overrides):
    config, _ = load(["+experiment=toy", *overrides], runs.TOY[1])
    return Worker(config, task({"width": 4}), torch.device("cpu"), "worker-0")


@given(rows=st.integers(1, 1100), batch_size=st.integers(20, 500), seed=st.integers(0, 2**32))
def test_a_lazy_epoch_holds_every_row_once(rows, batch_size, seed):
    batches = LazyShuffle(rows, batch_size, torch.Generator().manual_seed(seed))
    assert torch.cat(batches[:]).sort().values.equal(torch.arange(rows))
    assert [len(batch) for batch in batches] == [len(batch) for batch in torch.arange(rows).split(batch_size)]


def test_a_trillion_rows_come_at_once_evenly_mixed_and_anew_each_epoch():
    stream = BatchStream(Endless({}), 1000, seed=0)
    first, next_epoch = (torch.cat([stream.rows(start + n) for n in range(20)]) for start in (0, stream.per_epoch))
    for tenths in (first // 10**11, first % 10):
        pairs = (10 * tenths[:-1] + tenths[1:]).bincount(minlength=100)  # of neighbours; 200 are expected of each
        assert 140 < pairs.min() <= pairs.max() < 260
    assert len(torch.cat([first, next_epoch]).unique()) == 40_000


def test_a_run_of_the_first_release_keeps_its_order_from_checkpoint_to_checkpoint(monkeypatch):
    monkeypatch.setattr(shuffle, "MAX_WHOLE_ROWS", 100)
    released = torch.randperm(240, generator=torch.Generator().manual_seed(derive_seed(0, "epoch", 0)))[:8]
    new, resumed, again = workers = [worker(Toy, "train.batch_size=8") for _ in range(3)]
    for each in workers:
        each.couple()
    resumed.load_state_dict({k: v for k, v in new.state_dict().items() if k != "has_lazy_order"}, own=True)
    again.load_state_dict(resumed.state_dict(), own=False)
    assert [each.stream.rows(0).equal(released) for each in workers] == [False, True, True]
    assert [proposed_plan(each).has_lazy_order for each in workers] == [True, False, False]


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
def test_the_workers_share_a_budget_of_steps_which_can_be_raised(tmp_path, exchange):
    folder = tmp_path / "run"
    for steps in (20, 36):
        runs.train(folder, f"exchange={exchange}", f"train.steps={steps}")
        assert sum(len(runs.rows_seen(folder, rank)) for rank in range(2)) == steps
