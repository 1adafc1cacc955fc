"""What must hold in a simulated job, whatever goes wrong. The driver itself checks that every wait has a deadline."""

from collections.abc import Callable

import torch

from benchmarks.simulator.world import World
from easgd.protocol import messages as m
from easgd.server.ledger import Ledger


class Invariants:
    """For a job of `budget` batches of one row each, in order."""

    def __init__(self, world: World, budget: int) -> None:
        self.trained: set[int] = set()
        """The workers add each row that they train on."""
        self._center = world.center
        self._budget = budget
        self._applied: set[tuple[object, int]] = set()
        self._checked: object = None
        world.center.watch = self._watch
        world.clock.after_event = self._check_ledger

    def check_the_end(self) -> None:
        ledger = self._center.machine.job.ledger
        assert ledger.totals.batches == self._budget, f"the job ended after {ledger.totals.batches} batches"
        assert self.trained == set(range(self._budget)), "a row was never trained on"
        assert self._center.disk.export, "the job ended with no model"

    def _watch(self, frames: m.Frames, answer: Callable[[], m.Frames]) -> m.Frames:
        """It goes by the center's values, and not by the center's own count of what it has applied."""
        if b'"type":"Push"' not in frames[0]:
            return answer()
        push = m.decode_request(frames)[0]
        before = self._center.weights()
        reply = answer()
        after = self._center.machine.weights.values
        if self._center.machine.is_seeded and not torch.equal(before, after):
            assert (push.sender, push.sequence) not in self._applied, f"an update was applied twice: {push}"
            assert after.isfinite().all(), "the center is not finite"
            self._applied.add((push.sender, push.sequence))
        return reply

    def _check_ledger(self) -> None:
        if (job := self._center.machine.job) is None:
            return
        ledger: Ledger = job.ledger
        if (mark := (ledger, ledger.next, ledger.totals.batches)) == self._checked:
            return
        self._checked = mark
        owed = [batch for start, stop in ledger.state_dict()["owed"] for batch in range(start, stop)]
        counted = set(range(ledger.next)).difference(owed)
        assert ledger.next <= self._budget, "more than the budget was handed out"
        assert len(owed) == len(set(owed)), "a batch is leased twice"
        assert len(counted) == ledger.totals.batches, "a batch was counted twice, or lost"
        assert counted <= self.trained, f"rows count as done that nobody trained on: {counted - self.trained}"
