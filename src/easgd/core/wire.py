"""The names of the encodings. They stand apart from `codec.py` so that messages can be read without torch."""

from typing import Literal

Wire = Literal["float32", "bf16", "int8", "int4", "int2"]
BITS: dict[Wire, int] = {"float32": 32, "bf16": 16, "int8": 8, "int4": 4, "int2": 2}
