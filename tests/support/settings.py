"""Hydra takes longer to compose a toy run's settings than the run takes to train, so the tests' ranks share that work.

`test_settings.py` checks that the result is the same. It, the upgrade tests and each `Program` use the real thing.
"""

import hashlib
import os
import pickle
from pathlib import Path
from unittest import mock

from filelock import FileLock
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf

from easgd.cli import settings


def _once(key, make):
    """What `make` returned in the first process of this test session that asked with that key."""
    path = Path(os.environ["XDG_CACHE_HOME"], f"settings-{hashlib.sha256(repr(key).encode()).hexdigest()}")
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            path.with_suffix(".new").write_bytes(pickle.dumps(make()))
            path.with_suffix(".new").replace(path)
    return pickle.loads(path.read_bytes())


def quick_load(overrides, config_dir=None, generation=None):
    """Like `settings.load`. Files are merged once for each experiment, and values checked once for each command."""
    folders = [text.removeprefix("run.dir=") for text in overrides if text.startswith("run.dir=/")]
    shared = [text for text in overrides if not text.startswith("run.dir=/")]
    files = config_dir and config_dir.resolve(), generation
    compose = settings._compose

    def compose_from_merged_files(configs, overrides, config_dir):
        choices = [text for text in overrides if "." not in text.partition("=")[0]]
        values = [settings._literal(text) for text in overrides if text not in choices]
        tree = _once(("merged", choices, files), lambda: compose(configs, choices, config_dir))
        OmegaConf.set_struct(tree, True)
        try:
            ConfigLoaderImpl._apply_overrides_to_config(OverridesParser.create().parse_overrides(values), tree)
        except HydraException:
            return compose(configs, overrides, config_dir)  # for its message
        return tree

    with mock.patch.object(settings, "_compose", compose_from_merged_files):
        config, build_task = _once(("checked", shared, files), lambda: settings.load(shared, config_dir, generation))
    if folders:
        config.run.dir = folders[-1]
    return config, build_task
