"""Finding the defaults with which a command's run began, which a later release may have changed."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from easgd.cli.settings import load
from easgd.exchange.collective.group import RankGroup
from easgd.tasks import Task
from easgd.training.checkpoints import FORMAT_VERSION
from easgd.training.config import Config, flatten
from easgd.training.history import EARLIER_DEFAULTS
from easgd.util.errors import UsageError
from easgd.util.tensor_files import DamagedFileError, load_tensors


class RunSettings:
    """The command is read under each generation of the defaults, and what is on disk tells which one applies."""

    def __init__(self, overrides: Sequence[str], config_dir: Path | None) -> None:
        self._load = cache(lambda generation: load(overrides, config_dir, generation))
        self._newest = len(EARLIER_DEFAULTS)
        saved_in = cache(_saved_settings)
        fits = []
        for generation in range(self._newest + 1) if self._newest else ():
            if config := self._config(generation):
                fits += [(_differences(config, saved), generation) for saved in saved_in(config.run_dir())]
        self._found = min(fits)[1] if fits else None

    def on_this_node(self) -> tuple[Config, Callable[[], Task]]:
        return self._settings(self._found)

    def of_the_job(self, ranks: RankGroup) -> tuple[Config, Callable[[], Task]]:
        """A collective. The first rank that has files of the run speaks for all, since a new node has none."""
        found = ranks.gather(self._found, "looking for the run")
        return self._settings(next((generation for generation in found if generation is not None), None))

    def _settings(self, generation: int | None) -> tuple[Config, Callable[[], Task]]:
        config, build_task = self._load(self._newest if generation is None else generation)
        own = config.flat()
        newest = self._config(self._newest)
        config.kept_defaults = {
            key: own[key]
            for release in EARLIER_DEFAULTS[config.generation :]
            for values in release.values()
            for key, value in values.items()
            if key in own and (newest.flat().get(key) != own[key] if newest else own[key] == value)
        }
        return config, build_task

    def _config(self, generation: int) -> Config | None:
        """None if the command makes no sense with those defaults."""
        with suppress(UsageError):
            return self._load(generation)[0]
        return None


def _differences(config: Config, saved: dict[str, Any]) -> int:
    saved = config.added_keys() | saved
    return sum(saved.get(key, value) != value for key, value in config.flat().items())


def _saved_settings(folder: Path) -> list[dict[str, Any]]:
    """Rank 0 writes config.yaml, as does a worker that dials a center. Another node has only checkpoints."""
    found = []
    for path in [folder / "config.yaml", *folder.glob("workers/*/config.yaml")]:
        with suppress(OSError, ValueError, yaml.YAMLError):
            if isinstance(tree := yaml.safe_load(path.read_bytes()), dict) and "easgd" in tree:
                found.append(dict(flatten(tree)))
    for path in [] if found else [*folder.glob("checkpoints/*.pt"), *folder.glob("checkpoints/*/*.pt")]:
        with suppress(DamagedFileError):
            return [load_tensors(path, FORMAT_VERSION)["settings"]]
    return found
