"""Showing the center that a long evaluation is not stuck, although it takes no step."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch.nn.modules import module

LOOK_SECONDS = 0.1
_HOOK_KEY = -1
"""Torch numbers its own hooks from 0."""

_has_run = False


def _note_pass(*_: object) -> None:
    """It only stores a constant, which `torch.compile` repeats after its graph without breaking that."""
    global _has_run
    _has_run = True


@contextmanager
def reporting_forward_passes(report: Callable[[], None]) -> Iterator[None]:
    """Calls `report`, from another thread, for as long as any module goes on making forward passes."""
    ended = threading.Event()

    def watch() -> None:
        global _has_run
        while not ended.wait(LOOK_SECONDS):
            if _has_run:
                _has_run = False
                report()

    threading.Thread(target=watch, name="easgd-liveness", daemon=True).start()
    # `register_module_forward_hook` takes a new key each time, and `torch.compile` compiles again for each key.
    module._global_forward_hooks[_HOOK_KEY] = _note_pass
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* when there are global hooks on modules")
            yield
    finally:
        module._global_forward_hooks.pop(_HOOK_KEY, None)
        ended.set()
