"""An optimizer that was pickled whole names its classes by their modules. These have moved since a release."""

import sys
from types import ModuleType

from easgd.exchange import counters, state
from easgd.rules import delayed, elastic, guard, pacing, streaming

_MOVED = {
    "rule": (elastic, delayed, streaming),
    "period": (pacing,),
    "health": (guard,),
    "outliers": (guard,),
    "counters": (counters,),
    "state": (state,),
}


def register_former_modules() -> None:
    for name, homes in _MOVED.items():
        former = ModuleType(f"easgd.core.{name}")
        for home in homes:
            vars(former).update({key: value for key, value in vars(home).items() if isinstance(value, type)})
        sys.modules[former.__name__] = former
