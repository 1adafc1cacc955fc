"""What a launch and `easgd status` tell the user."""

import sys

import pytest

from easgd import status
from easgd.cli import launched
from easgd.launch.folder import JobFolder
from easgd.protocol.security import Address
from easgd.reporting.summary import Summary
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
    control = rig.easgd("control", rig.job, "finish")
    assert control.wait() == 0, control.output
    assert launcher.wait() == 0, launcher.output
    assert names == {"local", "local_2"}
    for name in names:
        assert f"\n{name}: joined the job" in launcher.output and f"\n{name}: any files" in launcher.output


@pytest.fixture
def running(tmp_path, monkeypatch):
    """A running launch's folder, which `easgd status` is given."""
    folder = JobFolder(tmp_path / "job", ["tiny.py"], None)
    assert folder.try_to_lock()
    folder.publish(Address("127.0.0.1", 1))  # never dialled: each test replaces `ask`
    monkeypatch.setattr(sys, "argv", ["status", str(folder.path)])
    yield folder
    folder.release()


def end(folder, outcome):
    Summary(outcome, 2, 40, 0, 640, 1.0, 0).write(folder.path)


def no_answer(*_):
    raise ExchangeError("cannot reach the center")


@pytest.mark.parametrize("watches", [False, True])
@pytest.mark.parametrize("scripts_go_on", [False, True])
def test_a_job_that_ends_while_it_is_asked_is_shown_as_finished(running, monkeypatch, capsys, watches, scripts_go_on):
    answers = [{"seeded": False, "job": None}] * watches

    def ask(*_):
        if answers:
            return answers.pop()
        assert running.summary() is None, "it asks again after the job's end"
        end(running, "completed")
        if not scripts_go_on:
            running.release()
        return no_answer()

    monkeypatch.setattr(status, "ask", ask)
    sys.argv += ["--watch", "--every", "0.001"] * watches
    assert status.main() == 0 and "Completed after 40 steps" in capsys.readouterr().out


def test_a_launch_that_ends_while_its_token_is_read_is_shown_as_finished(running, monkeypatch, capsys):
    find = launched.Keys.find

    def end_and_find(path):
        end(running, "completed")
        running.withdraw()
        return find(path)

    monkeypatch.setattr(status, "ask", no_answer)
    monkeypatch.setattr(launched.Keys, "find", end_and_find)
    assert status.main() == 0 and "Completed after 40 steps" in capsys.readouterr().out


def test_an_earlier_launchs_summary_does_not_stand_for_a_silent_center(running, monkeypatch, capsys):
    end(running, "interrupted")
    monkeypatch.setattr(status, "ask", no_answer)
    assert status.main() == 1 and capsys.readouterr() == ("", "easgd: error: cannot reach the center\n")
