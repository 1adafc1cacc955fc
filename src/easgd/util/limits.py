"""The ranges and choices of settings, as msgspec constraints on the fields of their dataclasses.

Each has a description, which completes the message "KEY=VALUE must be ...".
"""

import sys
from dataclasses import is_dataclass
from typing import Annotated, Any, get_args, get_type_hints

import msgspec
from msgspec import Meta

from easgd.util.errors import UsageError

Count = Annotated[int, Meta(ge=1, description="at least 1")]
Positive = Annotated[float, Meta(gt=0, le=sys.float_info.max, description="above 0")]
NotNegative = Annotated[float, Meta(ge=0, le=sys.float_info.max, description="at least 0")]
BelowOne = Annotated[float, Meta(ge=0, lt=1, description="at least 0 and below 1")]


def one_of(*choices: str) -> Meta:
    """In place of `Literal`, which OmegaConf refuses as the type of a field."""
    return Meta(pattern=rf"\A({'|'.join(choices)})\Z", description=f"one of {', '.join(choices)}")


ScheduleName = Annotated[str, one_of("constant", "linear", "cosine")]
Warmup = Annotated[float, Meta(ge=0, lt=1, description="a share of the run, from 0 to below 1")]
Share = Annotated[float, Meta(ge=0, le=1, description="a share of the rate, from 0 to 1")]


def parse_value(key: str, text: str, hint: Any) -> Any:
    """A setting as it is typed on a command line."""
    try:
        return msgspec.convert(text, hint, strict=False)
    except msgspec.ValidationError:
        allowed = _description(hint) or ""
        kind = "a number " if allowed.startswith("above") else "a whole number of " if allowed.startswith("at") else ""
        raise UsageError(f"{key}={text} must be {kind}{allowed}") from None


def check_limits(schema: Any, values: dict[str, Any], prefix: str) -> None:
    """`values` already have the types of the dataclass `schema`. A field with no described limit is left alone."""
    for name, hint in get_type_hints(schema, include_extras=True).items():
        if is_dataclass(hint) and isinstance(values.get(name), dict):
            check_limits(hint, values[name], f"{prefix}{name}.")
        elif name in values and (allowed := _description(hint)):
            try:
                msgspec.convert(values[name], hint)
            except msgspec.ValidationError:
                shown = "''" if values[name] == "" else values[name]
                raise UsageError(f"{prefix}{name}={shown} must be {allowed}") from None


def _description(hint: Any) -> str | None:
    """The outermost one in a type such as `Count | None`."""
    if isinstance(hint, Meta):
        return hint.description
    return next(filter(None, map(_description, reversed(get_args(hint)))), None)
