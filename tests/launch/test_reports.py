"""What a launch and `easgd status` tell the user."""

import pytest

from easgd import status
from easgd.util.errors import ExchangeError
from support.processes import wait_until


@pytest.mark.e2e
def test_a_job_whose_workers_all_diverge_is_recorded_as_failed_with_the_cause(rig):
    script = rig.project / "tiny.py"
    script.write_text(script.read_text().replace("lr=0.05", "lr=1e30"))
    launcher = rig.launch("local", "tiny.py", 100_000, 0)
    assert launcher.wait() == 1 and "DivergedError" in launcher.output
    assert rig.summary()["status"] == "failed" and "DivergedError" in rig.summary()["error"]
    with pytest.raises(ExchangeError, match=r"(?s)the job has failed: .*DivergedError"):
        status.show_summary(rig.job, as_json=False)


@pytest.mark.e2e
def test_two_workers_of_one_host_have_the_names_that_the_status_shows(rig):
    launcher = rig.launch("local,local", "tiny.py", 100_000, 0.02)
    rig.wait_for(launcher, ": joined the job", times=2)
    names = {worker["id"] for worker in wait_until(rig.status, "the center to answer")["workers"]}
    assert rig.easgd("control", rig.job, "finish").wait() == launcher.wait() == 0, launcher.output
    assert names == {"local", "local_2"}
    for name in names:
        assert f"\n{name}: joined the job" in launcher.output and f"\n{name}: any files" in launcher.output
