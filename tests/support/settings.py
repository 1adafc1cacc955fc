"""Hydra takes longer to compose a toy run's settings than the run takes to train, so the tests' ranks share that work.

`test_settings.py` checks that the result is the same. The pinned defaults and each `Program` take no shortcut.
"""

from unittest import mock

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf

from easgd.cli import settings
from easgd.training.history import EARLIER_DEFAULTS
from support.shared import once


def quick_load(overrides, config_dir=None, generation=None):
    """Like `settings.load`. Files are merged once for each experiment, and values checked once for each command."""
    folders = [text.removeprefix("run.dir=") for text in overrides if text.startswith("run.dir=/")]
    shared = [text for text in overrides if not text.startswith("run.dir=/")]
    files = config_dir and config_dir.resolve(), generation, EARLIER_DEFAULTS
    compose = settings._compose

    def compose_from_merged_files(configs, overrides, config_dir):
        choices = [text for text in overrides if "." not in text.partition("=")[0]]
        values = [settings._literal(text) for text in overrides if text not in choices]
        tree = once(("merged", choices, files), lambda: compose(configs, choices, config_dir))
        OmegaConf.set_struct(tree, True)
        try:
            ConfigLoaderImpl._apply_overrides_to_config(OverridesParser.create().parse_overrides(values), tree)
        except HydraException:
            return compose(configs, overrides, config_dir)  # for its message
        return tree

    with mock.patch.object(settings, "_compose", compose_from_merged_files):
        config, build_task = once(("checked", shared, files), lambda: settings.load(shared, config_dir, generation))
    if folders:
        config.run.dir = folders[-1]
    return config, build_task
