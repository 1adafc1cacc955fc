"""The folder and the settings that some commands give, for each generation of the defaults.

After adding a generation or an experiment, run `python tests/support/pins.py`. It never alters an existing entry.
"""

import json
from pathlib import Path

from easgd.cli.settings import CONFIGS, load
from easgd.training.history import EARLIER_DEFAULTS

FIXTURES = Path(__file__).parents[1] / "fixtures" / "upgrade"
EXPERIMENTS = [f"+experiment={path.stem}" for path in sorted((CONFIGS / "experiment").glob("*.yaml"))]


def commands():
    """With only a task named, the defaults are those of config.yaml and of the task's dataclasses."""
    return [
        *EXPERIMENTS,
        *(f"+task._target_={load([experiment])[0].task['_target_']}" for experiment in EXPERIMENTS),
        "+experiment=own exchange=server",
        "+experiment=lstm optimizer.lr=1 train.batch_size='8' data.train=é.csv data.text_column=1 easgd.tau=auto",
    ]


def pin_file(generation):
    return FIXTURES / f"generation-{generation}.jsonl"


def read_pins(generation):
    lines = pin_file(generation).read_text().splitlines() if pin_file(generation).exists() else []
    return {pin["command"]: pin for pin in map(json.loads, lines)}


if __name__ == "__main__":
    newest = len(EARLIER_DEFAULTS)
    with pin_file(newest).open("a") as file:
        for command in [command for command in commands() if command not in read_pins(newest)]:
            config, _ = load(command.split(), FIXTURES / "own")
            print(
                json.dumps({"command": command, "folder": str(config.run_dir()), "settings": config.flat()}), file=file
            )
