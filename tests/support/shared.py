"""Work that all the processes of a test session share."""

import hashlib
import os
import pickle
from pathlib import Path

from filelock import FileLock


def once(key, make):
    """What `make` returned in the first process that asked with that key. A fixture is made anew by each of xdist's."""
    path = Path(os.environ["EASGD_TEST_SHARED"], hashlib.sha256(repr(key).encode()).hexdigest())
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            path.with_suffix(".new").write_bytes(pickle.dumps(make()))
            path.with_suffix(".new").replace(path)
    return pickle.loads(path.read_bytes())
