"""Checks on settings, with messages that name the setting and the fix."""

from collections.abc import Sequence
from typing import Any

from easgd.util.errors import UsageError


def require(holds: bool, key: str, value: Any, expectation: str) -> None:
    if not holds:
        raise UsageError(f"{key}={value} must be {expectation}")


def require_one_of(key: str, value: Any, choices: Sequence[str]) -> None:
    require(value in choices, key, value, f"one of {', '.join(choices)}")
