"""What a launch and `easgd status` tell the user."""

import pytest

from easgd import status
from easgd.util.errors import ExchangeError


@pytest.mark.e2e
def test_a_job_whose_workers_all_diverge_is_recorded_as_failed_with_the_cause(rig):
    script = rig.project / "tiny.py"
    script.write_text(script.read_text().replace("lr=0.05", "lr=1e30"))
    launcher = rig.launch("local", "tiny.py", 100_000, 0)
    assert launcher.wait() == 1 and "DivergedError" in launcher.output
    assert rig.summary()["status"] == "failed" and "DivergedError" in rig.summary()["error"]
    with pytest.raises(ExchangeError, match=r"(?s)the job has failed: .*DivergedError"):
        status.show_summary(rig.job, as_json=False)
