"""What workers compare of a tensor that never travels. `constants.py` computes it."""

from typing import NamedTuple


class Fingerprint(NamedTuple):
    """A few numbers that stand for a tensor. Unlike a hash, they let a copy in another precision pass for the same."""

    shape: tuple[int, ...]
    figures: tuple[float, ...]
    """Its norm and two projections, or for a tensor of whole numbers, a hash."""
    epsilon: float
    is_firm: bool = True
    """False if it may rightly differ between workers, because it may have changed in training."""
    may_be_a_cache: bool = False
    """Then a worker's may have another shape, and is not compared."""

    def conflicts_with(self, other: "Fingerprint") -> bool:
        return not (self.matches(other) or (self.may_be_a_cache and tuple(self.shape) != tuple(other.shape)))

    def matches(self, other: "Fingerprint") -> bool:
        if tuple(self.shape) != tuple(other.shape) or len(self.figures) != len(other.figures):
            return False
        rounding = 1.5 * max(self.epsilon, other.epsilon) if self.epsilon != other.epsilon else 0.0
        tolerance = max(rounding, 1e-5) if self.epsilon else 0.0
        pairs = zip(self.figures, other.figures, strict=True)
        return all(abs(ours - theirs) <= tolerance * (self.figures[0] + abs(ours)) for ours, theirs in pairs)
