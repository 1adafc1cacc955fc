"""Telling the user what joining has done to a worker's weights."""

import logging
from datetime import timedelta

from easgd.protocol import messages as m

logger = logging.getLogger("easgd")

START_AFRESH = "To start afresh, give this worker a new folder"


def announce(welcome: m.Welcome, past: m.ResumeInfo | None, worker: str, center: str, is_first: bool) -> None:
    """`past` is what the worker knew of the job before, and `is_first` marks this process's first welcome."""
    if not is_first and past and past.incarnation != welcome.resume_info.incarnation:
        logger.warning("%s has restarted; %s has joined it again", center, worker)
    if is_first and welcome.warning:
        logger.warning("%s.", welcome.warning)
    if welcome.start == "seed" and is_first and past:
        logger.warning(
            "%s has no job, so %s gives it the weights and the progress of the earlier one that it has saved "
            "(%s steps). %s, and the center too.",
            *(center, worker, f"{past.trained.steps:,}", START_AFRESH),
        )
    elif welcome.start == "seed":
        logger.info("%s gives its weights to %s, which has none", worker, center)
    elif is_first:
        _announce_first(welcome, past, worker)


def _announce_first(welcome: m.Welcome, past: m.ResumeInfo | None, worker: str) -> None:
    if past and past.job != welcome.resume_info.job:
        logger.warning(
            "%s has resumed what it saved in another job. It takes this job's weights and progress, but keeps its "
            "optimizer's state and its own count of steps. %s.",
            *(worker, START_AFRESH),
        )
    adopts = welcome.start == "adopt"
    takes = "takes the center's weights in place of its own" if adopts else "keeps its own weights"
    age = ""
    if origin := welcome.origin:
        age = f"was seeded by {origin.worker} {timedelta(seconds=round(origin.seconds_ago))} ago, and "
    exchanges = welcome.resume_info.version
    # With nobody else there, this may be a forgotten center, when its user meant to start afresh.
    is_surprising = adopts and exchanges and welcome.workers == 1 and not past
    level = logging.WARNING if is_surprising else logging.INFO
    logger.log(level, "%s %s. The job %shas had %s exchange(s).", worker, takes, age, f"{exchanges:,}")
