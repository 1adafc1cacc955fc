"""Distributed Elastic Averaging SGD. `easgd COMMAND` is the same as `python -m easgd.COMMAND`."""

import argparse
import runpy
import sys
from pathlib import Path

from easgd import __version__

COMMANDS = {
    "launch": "run a script on several machines over SSH, as one job",
    "train": "train a model, alone or as one worker of a job",
    "center": "run the center that the workers of a job dial",
    "status": "show a center's job and its workers",
    "control": "change a job's settings, retire a worker, or finish the job",
    "pull": "get the model from a center or from its folder",
    "dashboard": "show a run's curves in TensorBoard",
    "predict": "classify texts or images with a trained model",
    "sample": "generate text with a trained model",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        "easgd",
        description=__doc__,
        epilog="commands:\n" + "\n".join(f"  {name:<10} {meaning}" for name, meaning in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"easgd {__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="each has its own --help")
    command = parser.parse_args(sys.argv[1:2] or ["--help"]).command
    del sys.argv[1]
    sys.path.insert(0, str(Path.cwd()))  # as `python -m` does, so that a task of the user's own is found
    runpy.run_module(f"easgd.{command}", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
