"""Finishes a copy: removes the files that the project no longer has, and gives each further worker a folder.

`rsync --delete` cannot tell those files from the script's own checkpoints. And two workers in one folder would
overwrite each other's checkpoints, so each gets hard links to the project's files.
"""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path


def main(folder: Path, twins: list[str]) -> None:
    manifest = (folder / "manifest.json").read_text()
    previous = folder / "previous-manifest.json"
    names = set(json.loads(manifest))
    earlier = set(json.loads(previous.read_text())) if previous.exists() else set()
    for name in earlier - names:
        (folder / name).unlink(missing_ok=True)
    for twin in map(Path, twins):
        twin.mkdir(exist_ok=True)
        for name in earlier | names:
            top, _, inside = name.partition("/")
            if top != "project":
                continue
            (twin / inside).unlink(missing_ok=True)
            if name in names:
                (twin / inside).parent.mkdir(parents=True, exist_ok=True)
                os.link(folder / name, twin / inside)
    scratch = previous.with_suffix(".tmp")
    scratch.write_text(manifest)
    scratch.replace(previous)


if __name__ == "__main__":
    request = json.loads(sys.argv[1])
    main(Path(request["folder"]), request["twins"])
    print("easgd-reply {}")
