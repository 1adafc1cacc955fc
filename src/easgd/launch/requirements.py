"""What a host's environment must have: the project's requirements, and easgd's own."""

import re
import tomllib
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from easgd.launch.project import read_text
from easgd.util.errors import UsageError

EASGD = re.compile(r"easgd(?![\w.-])\s*(?:\[(?P<extras>[^]]*)\])?|.*(?:#egg=easgd\b|\beasgd-[^/]*\.whl)", re.IGNORECASE)
THE_PROJECT = re.compile(r"(?:-e|--editable)?[ =]*\./?(?:\[(?P<extras>[^]]*)\])?$")
ANOTHER_FILE = re.compile(r"(?:-r|--requirement)[ =]*(?P<path>(?!https?:).+)")
CONSTRAINTS = re.compile(r"(?:-c|--constraint)[ =]*(?P<path>(?!https?:)[^/].*)")


def requirements_of(root: Path) -> str:
    """As a requirements file. It names neither easgd nor the project, since both are copied and not installed.

    A project that lists nothing gets easgd's dependencies, at the versions that are installed here.
    """
    path = root / "requirements.txt"
    lines = list(_lines_of(path, root, ()) if path.is_file() else _declared_in(root, ""))
    if not lines:
        installed = filter(None, map(_as_installed, _needed_by_easgd({"hf", "tables"})))
        return "".join(f"{line}\n" for line in installed)
    extras = {extra for line in lines if (match := EASGD.match(line)) for extra in _split(match["extras"])}
    lines = [line for line in lines if not EASGD.match(line)]
    lines += [f"{needed.name}{needed.specifier}" for needed in _needed_by_easgd(extras)]
    return "".join(f"{line}\n" for line in lines)


def _lines_of(path: Path, root: Path, above: tuple[Path, ...]) -> Iterator[str]:
    """With the files that it includes, so that a change in any of them makes a new environment."""
    if not path.is_file() or path.resolve() in above:
        raise UsageError(f"the requirements include {path}, which does not exist or includes itself")
    for raw in re.sub(r"\\\r?\n", " ", read_text(path)).splitlines():
        # One hash would make pip ask for the hashes of easgd's dependencies too.
        line = re.sub(r"(^|\s)#.*|\s--hash[= ]\S+", "", raw).strip()
        if match := ANOTHER_FILE.match(line):
            yield from _lines_of(path.parent / match["path"], root, (*above, path.resolve()))
        elif match := CONSTRAINTS.match(line):
            yield f"--constraint {path.parent.relative_to(root) / match['path']}"
        elif match := THE_PROJECT.match(line):
            yield from _declared_in(root, match["extras"])
        elif line:
            yield line


def _declared_in(root: Path, extras: str | None) -> list[str]:
    if not (path := root / "pyproject.toml").is_file():
        return []
    try:
        project = tomllib.loads(read_text(path)).get("project", {})
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    optional = project.get("optional-dependencies", {})
    return [*project.get("dependencies", []), *(line for extra in _split(extras) for line in optional.get(extra, []))]


def _split(extras: str | None) -> list[str]:
    return re.findall(r"[\w.-]+", extras or "")


def _needed_by_easgd(extras: set[str]) -> list[Requirement]:
    try:
        declared = map(Requirement, metadata.requires("easgd") or [])
    except metadata.PackageNotFoundError:
        raise UsageError("easgd is not installed here, so its dependencies are unknown; give --python") from None
    return [
        needed
        for needed in declared
        if needed.name != "easgd"
        and (not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in extras))
    ]


def _as_installed(needed: Requirement) -> str | None:
    """None for an optional package that is not installed. A suffix such as +cpu is for this machine only."""
    try:
        version = Version(metadata.version(needed.name))
    except metadata.PackageNotFoundError:
        return None if needed.marker else f"{needed.name}{needed.specifier}"
    return f"{needed.name}{needed.specifier}" if version.is_prerelease else f"{needed.name}=={version.public}"
