"""A command's argument parser, and its errors as one line and an exit code."""

import argparse
import sys
from collections.abc import Callable

from easgd.util.errors import DivergedError, ExchangeError, UsageError
from easgd.util.platforms import refuse_windows


def new_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        f"easgd {name}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


def print_error(error: Exception) -> None:
    print(f"easgd: error: {error}", file=sys.stderr, flush=True)


def exit_code(action: Callable[[], int | None], report: Callable[[Exception], None] = print_error) -> int:
    """Runs `action`. Wrong input gives 2 and an expected failure 1, both without a traceback."""
    try:
        refuse_windows()
        return action() or 0
    except (UsageError, ExchangeError, DivergedError, OSError) as error:
        report(error)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
