"""Train with Elastic Averaging SGD:

    torchrun --nproc-per-node 2 -m easgd.train +experiment=lstm [key=value ...]

Running the same command again resumes. --cfg lists every key with its value.
"""

import json
import logging
import os
import sys
import time
import zlib
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import torch.distributed as dist

from easgd.cli.command import exit_code, new_parser, print_error
from easgd.cli.console import log_to_console
from easgd.cli.upgrade import RunSettings
from easgd.training.launch import Launch
from easgd.training.run import run
from easgd.util.logs import keep_for_the_file

logger = logging.getLogger("easgd")


def _is_first_to_say(error: Exception, attempt: Path) -> bool:
    """On a busy node, any rank may fail first. `torchrun` gives them all one new folder for each attempt."""
    try:
        if attempt.name.startswith("attempt_"):
            (attempt / f"said-{zlib.crc32(ascii(error).encode())}").touch(exist_ok=False)
    except OSError as refusal:
        return not isinstance(refusal, FileExistsError)
    return True


def _report(error: Exception, launch: Launch) -> None:
    """Say it once on each node, and tell `torchrun`, which would otherwise show only an exit code."""
    logger.error("%s", error)
    if launch.local_rank:
        time.sleep(3)  # if the first rank fails too, it speaks, and torchrun ends this one before it can
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE", "")
    if _is_first_to_say(error, Path(error_file).parent.parent):
        print_error(error)
    if error_file:
        details = {"py_callstack": str(error), "timestamp": str(int(time.time()))}
        with suppress(OSError):  # the disk may be full
            Path(error_file).write_text(json.dumps({"message": {"message": str(error), "extraInfo": details}}))


def main() -> int:
    parser = new_parser("train", __doc__)
    parser.allow_abbrev = True  # released commands may rely on it
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="Hydra overrides")
    parser.add_argument("--config-dir", "-cd", type=Path, help="a folder with an experiment/ folder of your own")
    parser.add_argument("--cfg", nargs="?", const="job", choices=["job"], help="print the settings and exit")
    # `--cfg job` is Hydra's spelling. Any other word after the flag is a setting, and not its value.
    words = pairwise([*sys.argv[1:], ""])
    arguments = parser.parse_intermixed_args(
        ["--cfg=job" if word == "--cfg" and following != "job" else word for word, following in words]
    )
    launch = Launch.from_environment()
    log_to_console(leads_node=launch.local_rank == 0)
    keep_for_the_file()

    def train() -> int:
        settings = RunSettings(arguments.overrides, arguments.config_dir)
        config, build_task = settings.on_this_node()
        if arguments.cfg:
            print(config.to_yaml(), end="")
            return 0
        return run(config, build_task, launch, settings.of_the_job)

    try:
        return exit_code(train, lambda error: _report(error, launch))
    except Exception:
        logger.exception("The worker failed")
        raise


if __name__ == "__main__":
    code = main()
    if dist.is_initialized():
        # A rank was lost. Threads may still be waiting for it, and would block or abort an orderly exit.
        logging.shutdown()
        os._exit(code)
    sys.exit(code)
