"""Removes the files that an earlier start of this job copied, and that the project no longer has.

`rsync --delete` cannot tell those from the script's own checkpoints.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path


def main(folder: Path) -> None:
    manifest = (folder / "manifest.json").read_text()
    previous = folder / "previous-manifest.json"
    if previous.exists():
        for name in set(json.loads(previous.read_text())) - set(json.loads(manifest)):
            (folder / name).unlink(missing_ok=True)
    scratch = previous.with_suffix(".tmp")
    scratch.write_text(manifest)
    scratch.replace(previous)


if __name__ == "__main__":
    main(Path(json.loads(sys.argv[1])["folder"]))
    print("easgd-reply {}")
