import shutil
from contextlib import closing

import pytest

from benchmarks.sshd import SSHD
from support.launches import Rig


@pytest.fixture
def rig(tmp_path):
    if not (SSHD and shutil.which("rsync")):
        pytest.skip("needs OpenSSH's server and rsync, which .ci/run installs")
    with closing(Rig(tmp_path)) as rig:
        yield rig
