"""Restarts, reconnections and the end of a launch, on a clock that the test holds."""

from hypothesis import given
from hypothesis import strategies as st

from easgd.launch.supervision import (
    ALL_AWAY_SECONDS,
    MAX_RESTARTS,
    START_SECONDS,
    STEADY_SECONDS,
    Course,
    State,
    Verdict,
    judge,
)

SIGKILL = 137


def running(now=0):
    course = Course()
    course.start(now)
    course.hear(now + 1)
    return course


def failed_at_the_start():
    course = Course()
    course.start(0)
    course.exit(1, 1)
    return course


def never_reached():
    course = Course()
    course.lose_connection(0, "refused")
    return course


def test_a_script_is_restarted_a_few_times_and_earns_them_back():
    course = running()
    for _ in range(MAX_RESTARTS):
        assert course.exit(SIGKILL, 5) > 0
        course.start(6)
    assert course.exit(SIGKILL, 7 + STEADY_SECONDS) > 0
    for _ in range(MAX_RESTARTS):
        course.start(1000)
        pause = course.exit(SIGKILL, 1001)
    assert (pause, course.state) == (None, State.FAILED)
    assert "signal 9" in course.detail


def test_a_script_that_fails_everywhere_ends_the_launch_at_once():
    assert judge([failed_at_the_start(), failed_at_the_start(), never_reached()], 2) == Verdict.SCRIPT_FAILS
    assert judge([failed_at_the_start(), running()], 2) is None
    assert judge([failed_at_the_start(), Course(State.INSTALLING)], 2) is None


def test_a_restart_does_not_hide_the_failure_until_it_joins():
    course = failed_at_the_start()
    course.start(2)
    course.hear(1.5)  # the center's memory of the one before
    assert judge([course], 3) == Verdict.SCRIPT_FAILS
    course.hear(4)
    assert judge([course], 5) is None


def test_an_error_in_the_middle_of_training_gets_one_more_try():
    course = running()
    course.exit(1, 5)
    assert judge([course], 5) is None
    course.start(6)
    course.hear(7)
    course.exit(1, 8)
    assert judge([course], 8) == Verdict.SCRIPT_FAILS


def test_a_start_that_leads_to_nothing_becomes_overdue():
    course = Course()
    course.start(5)
    assert not course.is_overdue(4 + START_SECONDS) and course.is_overdue(6 + START_SECONDS)
    assert not running().is_overdue(6 + START_SECONDS)


def test_only_a_host_that_has_answered_is_waited_for():
    assert judge([never_reached()], 0) == Verdict.NO_HOST
    course = Course()
    course.enter(State.INSTALLING, 0)
    pauses = [course.lose_connection(10 + second, "cut") for second in range(2000)]
    assert pauses == sorted(pauses) and 0 < pauses[0] < pauses[-1] < 60
    assert judge([course], 9 + ALL_AWAY_SECONDS) is None
    assert judge([course], 11 + ALL_AWAY_SECONDS) == Verdict.NO_HOST


EVENTS = st.sampled_from(["hear", "cut", 0, 1, SIGKILL])


@given(st.lists(st.lists(EVENTS, max_size=8), min_size=1, max_size=3))
def test_a_launch_ends_unless_a_script_is_running_or_due(histories):
    courses = []
    for history in histories:
        course = Course()
        for now, event in enumerate(history):
            if course.state in (State.DONE, State.FAILED):
                break
            if course.state not in (State.STARTING, State.RUNNING):
                course.start(now - 0.5)
            if event == "hear":
                course.hear(now)
            elif event == "cut":
                course.lose_connection(now, "cut")
            else:
                course.exit(event, now)
        assert course.restarts <= MAX_RESTARTS
        courses.append(course)
    states = {course.state for course in courses}
    if State.RUNNING in states:
        assert judge(courses, 10) is None
    if states <= {State.AWAY, State.FAILED, State.DONE}:
        assert judge(courses, 10 + ALL_AWAY_SECONDS)
