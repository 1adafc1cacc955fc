"""The hosts that the user names."""

import re
import shutil
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from easgd.util.errors import UsageError

LOCAL = "local"


@dataclass(frozen=True)
class Host:
    name: str
    """As `ssh` takes it."""
    label: str
    """The name in a form that is safe for a file and for a worker's id."""
    python: str | None = None
    ssh_config: str | None = None

    @property
    def is_local(self) -> bool:
        return self.name == LOCAL

    @property
    def needs_environment(self) -> bool:
        return not (self.python or self.is_local)

    def local_python(self) -> str:
        """`--python` is often a path that only the other hosts have."""
        found = self.python and shutil.which(Path(self.python).expanduser())
        return str(Path(found).absolute()) if found else sys.executable


def parse_hosts(text: str, python: str | None, ssh_config: str | None) -> list[Host]:
    """A name that is given twice gets two workers."""
    names = [name.strip() for name in text.split(",") if name.strip()]
    if not names:
        raise UsageError("--hosts names no host; give names as ssh takes them, such as local,attic,me@10.0.0.7")
    taken = Counter(["center"])  # the center's log has that name
    hosts = []
    for name in names:
        if not name.isprintable() or " " in name:
            raise UsageError(f"--hosts has {name!r}, which is no host name; separate the names with commas")
        label = re.sub(r"[^A-Za-z0-9.-]+", "-", name)[:48].strip(".-") or "host"
        taken[label.lower()] += 1
        count = taken[label.lower()]
        hosts.append(Host(name, label if count == 1 else f"{label}_{count}", python, ssh_config))
    return hosts
