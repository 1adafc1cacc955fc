"""The failures that callers are expected to handle."""


class ExchangeError(RuntimeError):
    """A peer or the center server died, refused this worker, or missed a deadline."""


class DivergedError(RuntimeError):
    """One worker's weights kept turning non-finite, although it was reset to the center each time."""


class UsageError(ValueError):
    """A setting or an input is wrong. The commands print its message without a traceback."""
