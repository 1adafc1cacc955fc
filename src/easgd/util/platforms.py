"""The operating systems on which the commands and a center's workers run: Linux and macOS."""

import sys

from easgd.util.errors import UsageError


def refuse_windows() -> None:
    """They rely on POSIX signals, and on replacing files that are open."""
    if sys.platform == "win32":
        raise UsageError("easgd does not run on Windows itself; run it in WSL 2 (`wsl --install`), which has CUDA")
