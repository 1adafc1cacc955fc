"""Draw text from a finished or pulled model of +experiment=gpt, lm or lora:

easgd sample RUN_DIR --prompt "ROMEO:"
"""

import argparse
import json
import math
import sys
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file

from easgd.cli.command import exit_code, new_parser
from easgd.leasing.exports import find_export
from easgd.tasks.gpt import ExportedGPT
from easgd.tasks.lora import ExportedAdapter
from easgd.tasks.models.char_lstm import CharLSTM, CharLSTMConfig
from easgd.util.checks import require
from easgd.util.errors import UsageError


def load(folder: Path) -> CharLSTM | ExportedGPT | ExportedAdapter:
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder")
    folder = find_export(folder)
    try:
        if (folder / "adapter_config.json").exists():
            return ExportedAdapter(folder)
        if (folder / "tokenizer.json").exists():
            return ExportedGPT(folder)
        alphabet, config = (json.loads((folder / f"{name}.json").read_bytes()) for name in ("alphabet", "config"))
        model = CharLSTM(CharLSTMConfig(**config), alphabet)
        model.load_state_dict(load_file(folder / "model.safetensors"))
    except UsageError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        cause = str(error).splitlines()[0]
        raise UsageError(
            f"{folder} does not hold the model of a finished +experiment=gpt, lm or lora ({cause})"
        ) from None
    return model.eval()


def sample(arguments: argparse.Namespace) -> None:
    require(0 < arguments.temperature < math.inf, "--temperature", arguments.temperature, "above 0")
    require(0 <= arguments.seed < 2**63, "--seed", arguments.seed, "at least 0 and below 2**63")
    print(load(arguments.run_dir).sample(arguments.prompt, arguments.length, arguments.temperature, arguments.seed))


def main() -> int:
    parser = new_parser("sample", __doc__)
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="or its model/ folder")
    parser.add_argument("--prompt", default="", help="the text to continue, or for a model tuned on prompts, to answer")
    parser.add_argument(
        "--length", type=int, default=500, help="tokens to add, which for lm are characters (default: %(default)s)"
    )
    parser.add_argument("--temperature", type=float, default=0.8, help="lower is safer (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    return exit_code(lambda: sample(parser.parse_args()))


if __name__ == "__main__":
    sys.exit(main())
