"""What must hold in a simulated job, whatever goes wrong. The driver itself checks that every wait has a deadline."""

from collections import defaultdict
from collections.abc import Callable

import torch

from benchmarks.simulator.world import World
from easgd.core.codec import Codec
from easgd.protocol import messages as m
from easgd.server.ledger import Ledger
from easgd.util.memory import tensor_of


class Invariants:
    """For a job of `budget` batches of one row each, in order."""

    def __init__(self, world: World, budget: int, fragments: int) -> None:
        self._center = world.center
        self._budget = budget
        self._fragments = fragments
        self._undelivered: defaultdict[str, list[tuple[int, set[int]]]] = defaultdict(list)
        """For each worker, the rows that it has trained on, with the offsets at which it has pushed since."""
        self._delivered: set[int] = set()
        self._acknowledged: set[tuple[object, int]] = set()
        self._checked: object = None
        world.center.watch = self._watch
        world.clock.after_event = self._check_ledger

    def note_training(self, worker: str, rows: list[int]) -> None:
        self._undelivered[worker] += [(row, set()) for row in rows]

    def check_the_end(self) -> None:
        ledger = self._center.machine.job.ledger
        assert ledger.totals.batches == self._budget, f"the job ended after {ledger.totals.batches} batches"
        assert self._delivered == set(range(self._budget)), "a row was never trained on"
        assert self._center.disk.export, "the job ended with no model"

    def _watch(self, frames: m.Frames, answer: Callable[[], m.Frames]) -> m.Frames:
        """It goes by the center's values and replies, and not by its own count of what it has applied."""
        request, payload = m.decode_request(frames)
        if isinstance(request, m.Diverged):  # its rows are given up on purpose
            self._delivered.update(row for row, _ in self._undelivered.pop(request.sender[0], []))
        if not isinstance(request, m.Push) or not self._center.machine.is_seeded:
            return answer()
        before = self._center.weights()
        reply = answer()
        move = self._center.weights() - before
        assert move.isfinite().all(), "the center is not finite"
        is_accepted = not reply or isinstance(m.decode_reply(reply)[0], m.Ok | m.Chunk)  # its fetch may be held back
        if (key := (request.sender, request.sequence)) in self._acknowledged or not is_accepted:
            assert not move.any(), f"an update was applied twice, or although it was refused: {request}"
            return reply
        self._acknowledged.add(key)
        self._note_delivery(request)
        if not request.work:  # under the streaming rule, the rate is the center's own choice
            gap = torch.empty(request.size)
            gap = Codec(request.wire).decode(tensor_of(payload), gap) if request.wire else tensor_of(payload, gap.dtype)
            applied = move[request.offset : request.offset + request.size]
            assert torch.allclose(applied, request.rate * gap, atol=1e-5), f"it was not applied once: {request}"
        return reply

    def _note_delivery(self, push: m.Push) -> None:
        rows = self._undelivered[push.sender[0]]
        for row, offsets in rows:
            offsets.add(push.offset)
            if len(offsets) == self._fragments:
                self._delivered.add(row)
        rows[:] = [(row, offsets) for row, offsets in rows if len(offsets) < self._fragments]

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
        assert counted <= self._delivered, f"rows count as done before their update came: {counted - self._delivered}"
