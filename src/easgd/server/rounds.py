"""Aligning the streaming rule's workers into rounds, without ever holding up their training.

A worker that fetches a fragment just before the others' updates of it arrive hears of those a whole period late, which
costs quality. So the center holds a `Follow` back while a comparable worker is about to send the same part, but no
longer than the `Follow` allows. A worker sends its next fragment when one comes back, so those that are ahead slow down
until all send together. They take steps all the while.
"""

from collections.abc import Iterable

from easgd.server.members import Member

RETRY_SECONDS = 0.005
MAX_HOLD_SECONDS = 4.0
"""Well below the silence after which a worker dials again."""
SLOWER_PERIOD, SLOWER_STEPS = 1.5, 3.0
"""A worker whose period or time for a row is so many times the fastest one's is not waited for."""


def awaits_others(member: Member, everyone: Iterable[Member], stop: int, size: int, now: float) -> bool:
    """`stop` is where the chunk ends that `member` asks for, in a model of that `size`."""
    streaming = [other for other in everyone if other.last_push and not (other.ended or other.is_overdue(now))]
    # Against the fastest, since otherwise each could wait for the next slower one, and so all for the slowest.
    slowest = max((other.speed for other in streaming), default=0.0) / SLOWER_STEPS

    def is_about_to_send(other: Member) -> bool:
        assert other.last_push
        pushed_at, reached = other.last_push
        is_comparable = max(other.period, now - pushed_at) <= SLOWER_PERIOD * member.period and other.speed >= slowest
        # Fragments go round. Of two workers, the one that is less than half a turn behind is waited for.
        return is_comparable and 0 < (stop - reached) % size < size / 2 + (member.name < other.name)

    return any(is_about_to_send(other) for other in streaming if other is not member)
