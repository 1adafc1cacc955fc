"""How long the streaming rule's steps are. It stands apart from the rule so that reports can be made without torch."""

from typing import NamedTuple


class Length(NamedTuple):
    total: float = 1.0
    """How many times as far the center moves as it would by a plain mean, with no gain and no momentum."""
    gain: float | None = None
    """None where the rule is not adaptive."""

    @classmethod
    def of(cls, momentum: float, gain: float | None, takes_gain: bool) -> "Length":
        """A gain that the workers do not take is part of the momentum, which may have had no room for all of it."""
        if gain and takes_gain:
            return cls(gain * (1 + momentum), gain)
        return cls(1 + momentum, gain and min(gain, 1 + momentum))
