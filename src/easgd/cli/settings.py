"""From Hydra overrides on a command line to checked settings."""

import difflib
import inspect
import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, is_dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar, cast, get_type_hints

from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from hydra.utils import get_object
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigKeyError, OmegaConfBaseException

from easgd.tasks import Task
from easgd.training.config import Config
from easgd.training.history import ADDED_CONFIGS, EARLIER_DEFAULTS
from easgd.util.environment import SERVER, default_server, default_worker_id
from easgd.util.errors import UsageError
from easgd.util.limits import check_limits

T = TypeVar("T")

TEXT_KEYS = {
    "run.dir",
    *(f"data.{key}" for key in ("train", "val", "test", "vectors", "text_column", "label_column", "sheet")),
    *(f"data.{key}" for key in ("separator", "label_separator", "positive_label")),
}
# Text only if Hydra refuses them. What it accepts must keep its meaning, such as 1000.0 for run.name=1e3.
NAME_KEYS = {"run.name", "exchange.address", "exchange.worker_id", "eval.metric", "model.name", "data.encoding"}
_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the configs inside the package; a checkout has them at its top.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parents[1] / "configs"

# The other rules' defaults, such as a tau, would count as fixed by hand under the streaming rule.
OmegaConf.register_new_resolver(
    "unless_streaming",
    lambda value, streaming="auto", *, _parent_: streaming if _parent_.rule == "streaming" else value,
    replace=True,
)


def load(
    overrides: Sequence[str], config_dir: Path | None = None, generation: int | None = None
) -> tuple[Config, Callable[[], Task]]:
    """Compose and check the settings. The task comes back unbuilt, because reading its data takes time.

    The defaults are this release's, or those of an earlier `generation`.
    """
    generation = len(EARLIER_DEFAULTS) if generation is None else generation
    with _configs_of(generation, config_dir) as configs:
        config = _checked(Config, _compose(configs, overrides, config_dir), "")
    config.generation = generation
    arguments = dict(config.task)
    if not (target := arguments.pop("_target_", None)):
        known = ", ".join(sorted(path.stem for path in (CONFIGS / "experiment").glob("*.yaml")))
        raise UsageError(f"no task is chosen; add +experiment=NAME, where NAME is one of: {known}")
    try:
        task_class = get_object(target)
    except (ImportError, ValueError) as error:
        hint = "it is MODULE.CLASS, with the module in the working directory or on PYTHONPATH"
        raise UsageError(f"task._target_={target} cannot be imported ({error.__cause__ or error}); {hint}") from None
    signature = inspect.signature(task_class)
    types = get_type_hints(task_class.__init__ if isinstance(task_class, type) else task_class)  # type: ignore[misc]
    for section in ("model", "data"):
        values = getattr(config, section)
        if section in signature.parameters and is_dataclass(types.get(section)):
            earlier = _earlier_defaults(generation).get(target, {})
            defaults = {key.split(".")[1]: value for key, value in earlier.items() if key.startswith(f"{section}.")}
            arguments[section] = _checked(types[section], defaults | values, f"{section}.")
            setattr(config, section, asdict(arguments[section]))
        elif section in signature.parameters:
            arguments[section] = values
        elif values:
            raise UsageError(f"{section}.{next(iter(values))} is set, but {target} takes no `{section}` argument")
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UsageError(f"the keys under `task` do not suit {target}: {error}") from None
    return config, partial(task_class, **arguments)


def _earlier_defaults(generation: int) -> dict[str, dict[str, Any]]:
    """By file or task, the values of that generation that have changed since."""
    earlier: dict[str, dict[str, Any]] = {}
    for release in reversed(EARLIER_DEFAULTS[generation:]):
        earlier |= {name: earlier.get(name, {}) | values for name, values in release.items()}
    return earlier


@contextmanager
def _configs_of(generation: int, config_dir: Path | None) -> Iterator[Path]:
    """Earlier defaults go into a copy of the files, so that experiments and the command override them as ever."""
    replaced = [name for name in ADDED_CONFIGS if config_dir and (config_dir / name).is_file()]
    if generation == len(EARLIER_DEFAULTS) and not replaced:
        yield CONFIGS
        return
    with TemporaryDirectory() as folder:
        copy = Path(shutil.copytree(CONFIGS, Path(folder, "configs"), copy_function=shutil.copyfile))
        for name, values in _earlier_defaults(generation).items():
            if not name.endswith(".yaml"):
                continue
            tree, header = (
                OmegaConf.load(copy / name),
                "# @package _global_\n" * name.startswith(("experiment/", "size/")),
            )
            for key, value in values.items():
                OmegaConf.update(tree, key.removeprefix(f"{Path(name).parent}."), value, merge=False)
            (copy / name).write_text(header + OmegaConf.to_yaml(tree), "utf-8")
        for name in replaced:
            (copy / name).unlink()
        yield copy


def _compose(configs: Path, overrides: Sequence[str], config_dir: Path | None) -> DictConfig:
    if config_dir is not None and not config_dir.is_dir():
        raise UsageError(f"--config-dir {config_dir} is not a folder")
    overrides = list(map(_literal, overrides))
    if default_server() and not any(override.startswith("exchange=") for override in overrides):
        overrides.insert(0, "exchange=server")
    search = [f"hydra.searchpath=[{json.dumps(f'file://{config_dir.resolve()}')}]"] if config_dir else []
    with initialize_config_dir(str(configs), version_base="1.3"):
        try:
            tree = compose("config", [*overrides, *search], return_hydra_config=True)
        except MissingConfigException as error:
            options = f"; choose from {', '.join(error.options)}" if error.options else ""
            if str(error.missing_cfg_file).startswith("experiment/"):
                options += "; or give --config-dir DIR, for DIR/experiment/NAME.yaml"
            raise UsageError(f"there is no config named {error.missing_cfg_file}{options}") from None
        except (HydraException, OmegaConfBaseException) as error:
            if not (unknown := re.match(r"Could not override '([^']+)'", str(error))):
                raise UsageError(f"cannot read the settings: {' '.join(str(error).splitlines()[:2])}") from None
            if unknown[1] == "exchange.address":
                raise UsageError("exchange.address must be given together with exchange=server") from None
            if unknown[1] == "experiment":
                raise UsageError("an experiment is added with a plus sign: +experiment=NAME") from None
            if unknown[1] == "size":
                raise UsageError("size is a setting of +experiment=gpt only") from None
            groups = [override for override in overrides if re.match(r"\+?(experiment|exchange|size)=", override)]
            raise _unknown(unknown[1], _keys(compose("config", [*groups, *search]))) from None
    if "experiment" in tree:
        raise UsageError("the experiment's file must begin with the line: # @package _global_")
    tree.run.name = tree.run.name or tree.hydra.runtime.choices.get("experiment") or "run"
    if server := default_server():
        if tree.exchange.kind != "server":
            raise UsageError(f"{SERVER} names a center, as under `easgd launch`, so exchange=allreduce cannot be used")
        tree.exchange.address = tree.exchange.address or server
        tree.exchange.worker_id = tree.exchange.worker_id or default_worker_id()
    return OmegaConf.masked_copy(tree, [str(key) for key in tree if key != "hydra"])


def _literal(override: str) -> str:
    """Names and addresses are text as typed, where Hydra would parse them or refuse their letters."""
    key, _, value = override.partition("=")
    if value in ("null", "") or key.lstrip("+") not in TEXT_KEYS | NAME_KEYS:
        return override
    is_plain = key in TEXT_KEYS and not value.startswith(("'", '"', "[", "{")) and "${" not in value
    if is_plain or not _is_one_value(override):
        return f"{key}={QuotedString(value, Quote.single).with_quotes()}"
    return override


def _is_one_value(override: str) -> bool:
    try:
        return not OverridesParser.create().parse_overrides([override])[0].is_sweep_override()
    except HydraException:
        return False


def _checked(schema: type[T], values: DictConfig | dict[str, Any], prefix: str) -> T:
    """`values` as a dataclass. OmegaConf converts their types, and the class's own checks run last."""
    try:
        merged = OmegaConf.merge(OmegaConf.structured(schema), values)
        check_limits(schema, cast(dict[str, Any], OmegaConf.to_container(merged, resolve=True)), prefix)
        return cast(T, OmegaConf.to_object(merged))
    except ConfigKeyError as error:
        key = f"{prefix}{error.full_key}"
        section = key.removesuffix(str(error.key))
        raise _unknown(key, [section + name for name in get_type_hints(error.object_type)]) from None
    except OmegaConfBaseException as error:
        raise UsageError(f"{prefix}{error.full_key}: {str(error).splitlines()[0]}") from None


def _keys(tree: DictConfig, prefix: str = "") -> Iterable[str]:
    for key, value in tree.items_ex(resolve=False):
        yield from _keys(value, f"{prefix}{key!s}.") if isinstance(value, DictConfig) else [f"{prefix}{key!s}"]


def _unknown(key: str, known: Iterable[str]) -> UsageError:
    keys = list(known)
    close = [name for name in keys if name.endswith(f".{key}")] or difflib.get_close_matches(key, keys, n=1)
    return UsageError(f"{key} is not a setting; " + (f"did you mean {close[0]}?" if close else "--cfg lists them all"))
