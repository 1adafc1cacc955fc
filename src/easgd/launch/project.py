"""Choosing the files that the hosts get, and setting them aside as they are at the launch."""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from pathspec import GitIgnoreSpec

import easgd
from easgd.cli.launched import PRIVATE
from easgd.util.errors import UsageError

Rules = list[tuple[Path, GitIgnoreSpec]]
"""Each .gitignore with its folder, the outermost first."""
NEVER_COPIED = (".git", "__pycache__", PRIVATE)
FOLDER_MARKS = ("pyvenv.cfg", "conda-meta", PRIVATE)
"""An environment works only on its own machine, and another launch's folder has its token and its model."""
SET_ASIDE_BYTES = 2**20
REQUIREMENTS = ".easgd-requirements"
"""It lies among the project's files, since installers read the paths in it as relative to it."""


def list_files(root: Path, includes: Sequence[Path]) -> list[Path]:
    """Relative to `root`: what .gitignore lets through, and all of `includes`."""
    if Path.home().resolve().is_relative_to(root):
        raise UsageError("every host would get a copy of your home folder, with its keys; launch from the project's")
    found = set(_walk(root, _outer_rules(root), ()))
    for include in includes:
        path = Path(os.path.normpath(root / include))
        if not path.is_relative_to(root):
            raise UsageError(f"{include} is outside the current folder, so it is not copied; link to it from inside")
        if not path.exists():
            raise UsageError(f"{include} does not exist")
        found.update(_walk(path, None, ()) if path.is_dir() else [path])
    return sorted(path.relative_to(root) for path in found)


def left_behind(root: Path, files: Sequence[Path], arguments: Sequence[str]) -> list[str]:
    """The arguments that name something here which the hosts will not have."""
    copied = {*files, *(parent for path in files for parent in path.parents)}
    values = (argument.rpartition("=")[2] for argument in arguments)
    return [
        value
        for value in values
        if value
        and not Path(value).is_absolute()
        and os.path.exists(root / value)  # noqa: PTH110 (Path.exists raises on a text that is too long for a name)
        and Path(os.path.normpath(value)) not in copied
    ]


def set_aside(root: Path, files: Sequence[Path], requirements: str, stage: Path) -> None:
    """Lay out a host's folder for the job: the project, and this very easgd.

    A host that joins late must not get a script that has been edited since, so small files are copied. Large ones are
    data, and are only linked.
    """
    package = Path(easgd.__file__).parent
    sources = {Path("project", path): root / path for path in files}
    sources |= {Path("lib", "easgd", path.relative_to(package)): path for path in _walk(package, None, ())}
    if not (package / "configs").is_dir():  # a checkout has them at its top
        top = package.parents[1]
        sources |= {Path("lib", "easgd", path.relative_to(top)): path for path in _walk(top / "configs", None, ())}
    shutil.rmtree(stage, ignore_errors=True)
    (stage / "project").mkdir(parents=True)
    for name, source in sources.items():
        (stage / name).parent.mkdir(parents=True, exist_ok=True)
        if source.stat().st_size > SET_ASIDE_BYTES:
            (stage / name).symlink_to(source)
        else:
            shutil.copy2(source, stage / name)
    (stage / "manifest.json").write_text(json.dumps(list(map(str, sources))))
    (stage / "project" / REQUIREMENTS).write_text(requirements, "utf-8")


def _walk(folder: Path, rules: Rules | None, above: tuple[Path, ...]) -> Iterator[Path]:
    """Links are followed, since their targets are not on the hosts. With no `rules`, .gitignore is not read."""
    if (real := folder.resolve()) in above:
        return
    rules = None if rules is None else rules + _rules_in(folder)
    for path in folder.iterdir():
        if path.name in NEVER_COPIED or (rules and _is_ignored(path, rules)):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not any((path / mark).exists() for mark in FOLDER_MARKS):
            yield from _walk(path, rules, (*above, real))


def _rules_in(folder: Path) -> Rules:
    if not (path := folder / ".gitignore").is_file():
        return []
    return [(folder, GitIgnoreSpec.from_lines(read_text(path).splitlines()))]


def _outer_rules(root: Path) -> Rules:
    """Those of the repository around `root`, unless they ignore all of it."""
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
    rules = [rule for folder in reversed(root.parents) if folder.is_relative_to(top) for rule in _rules_in(folder)]
    return [] if _is_ignored(root, rules) else rules


def _is_ignored(path: Path, rules: Rules) -> bool:
    ending = "/" if path.is_dir() else ""
    for folder, spec in reversed(rules):
        if (verdict := spec.check_file(path.relative_to(folder).as_posix() + ending).include) is not None:
            return verdict
    return False


def read_text(path: Path) -> str:
    """In UTF-8 or, as PowerShell writes it, UTF-16."""
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data), errors="replace")
