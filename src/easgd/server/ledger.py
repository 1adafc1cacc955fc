"""Who holds which of the job's data. Fast workers lease more, and a lost worker's leases are handed out again."""

from collections.abc import Callable
from typing import Any

import msgspec

from easgd.protocol.messages import Lease, Totals


class Ledger:
    """Each batch below `next` is in exactly one place: leased, returned, or counted in `totals`."""

    def __init__(self, trained: Totals) -> None:
        self.totals = msgspec.structs.replace(trained)
        self.next = trained.batches
        self._returned: list[tuple[int, int]] = []
        self._leases: dict[str, dict[int, Lease]] = {}

    def held_by(self, worker: str) -> list[Lease]:
        return list(self._leases.get(worker, {}).values())

    def lease(self, worker: str, ticket: int, want: int, budget: int, workers: int) -> Lease | None:
        if self._returned:
            start, end = self._returned[0]
        elif self.next < budget:
            start = self.next
            end = budget
        else:
            return None
        # Leases shrink towards the end, so that the job does not wait long for its slowest worker.
        position = self.next - sum(stop - first for first, stop in self._returned)
        left = max(0, budget - position)
        stop = min(end, start + min(want, max(1, left // (2 * workers))))
        if start == self.next:
            self.next = stop
        else:
            self._returned[:1] = [(stop, end)] if stop < end else []
        lease = Lease(ticket, start, stop, position)
        self._leases.setdefault(worker, {})[ticket] = lease
        return lease

    def complete(self, worker: str, ticket: int, batches: int, steps: int, samples: int) -> None:
        if lease := self._leases.get(worker, {}).pop(ticket, None):
            reached = min(lease.stop, lease.start + batches)
            self._returned += [(reached, lease.stop)] if reached < lease.stop else []
            self.totals.batches += reached - lease.start
            self.totals.steps += steps
            self.totals.samples += samples

    def reclaim(self, is_gone: Callable[[str], bool]) -> bool:
        """Returns whether any data was taken back."""
        returned = len(self._returned)
        for worker in [worker for worker in self._leases if is_gone(worker)]:
            self._returned += [(lease.start, lease.stop) for lease in self._leases.pop(worker).values()]
        self._returned.sort()
        return len(self._returned) > returned

    def has_data(self, budget: int) -> bool:
        return bool(self._returned) or self.next < budget

    def has_leases(self) -> bool:
        return any(self._leases.values())

    def is_complete(self, budget: int) -> bool:
        return self.next >= budget and self.totals.batches == self.next

    def unbroken(self) -> Totals:
        """The totals up to the first batch still owed, in proportion: all that a worker needs to restore them."""
        batches = min((start for start, _ in self._owed()), default=self.next)
        share = batches / max(1, self.totals.batches)
        return Totals(batches, *(min(2**53, int(total * share)) for total in (self.totals.steps, self.totals.samples)))

    def state_dict(self) -> dict[str, Any]:
        return {"totals": msgspec.to_builtins(self.totals), "next": self.next, "owed": sorted(self._owed())}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Ledger":
        ledger = cls(Totals(**state["totals"]))
        ledger.next = state["next"]
        ledger._returned = [(start, stop) for start, stop in state["owed"]]
        return ledger

    def _owed(self) -> list[tuple[int, int]]:
        leased = [(lease.start, lease.stop) for leases in self._leases.values() for lease in leases.values()]
        return self._returned + leased
