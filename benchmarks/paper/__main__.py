"""Runs the studies, and keeps their figures and plots in benchmarks/results/. The sweep goes on where it stopped."""

import argparse
import shutil
from pathlib import Path

import torch

from benchmarks.lab import REPOSITORY, RESULTS, keep_figures
from benchmarks.paper import capacity, sweep, theory
from easgd.util.errors import UsageError


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks.paper", description=__doc__)
    parser.add_argument(
        "--data", type=Path, required=True, help="holds cifar10/, with train/ and test/ or their archive"
    )
    parser.add_argument("--only", choices=["theory", "capacity", "sweep"])
    parser.add_argument("--size", choices=sweep.SIZES, default="small", help="of the sweep (default: %(default)s)")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.only in (None, "theory"):
        keep_figures("paper", {"theory": theory.run(RESULTS)})
    if arguments.only in (None, "capacity"):
        keep_figures("paper", {"capacity": capacity.run()})
    if arguments.only in (None, "sweep"):
        images, folder = arguments.data.resolve() / "cifar10", REPOSITORY / "outputs" / "paper"
        try:
            results = sweep.run(next(images.glob("*.tar*"), images), arguments.size, folder)
        except UsageError as error:
            parser.error(f"{error}; docs/evidence.md says where the data comes from")
        keep_figures("paper", {f"sweep_{arguments.size}": results})
        shutil.copy(folder / "sweep.png", RESULTS / f"sweep-{arguments.size}.png")


if __name__ == "__main__":
    main()
