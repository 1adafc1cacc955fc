"""Runs the fault benchmarks, prints their figures, and keeps them in benchmarks/results/faults.json."""

import argparse
import shutil

from benchmarks.faults import chaos, churn, joining, load, simulated, slow_links
from benchmarks.lab import REPOSITORY, isolate, keep_figures

PARTS = {
    "churn": churn.run,
    "slow_links": slow_links.run,
    "joining": joining.run,
    "chaos": chaos.run,
    "simulated": simulated.run,
    "load": load.run,
}


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks.faults", description=__doc__)
    parser.add_argument("--only", choices=PARTS, help="run one part, and keep the others' figures")
    only = parser.parse_args().only
    isolate("benchmarks.faults")
    for name in [only] if only else PARTS:
        folder = REPOSITORY / "outputs" / "bench-faults" / name
        shutil.rmtree(folder, ignore_errors=True)
        keep_figures("faults", {name: PARTS[name](folder)})


if __name__ == "__main__":
    main()
