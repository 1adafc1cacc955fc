"""Moving a torch scheduler to where the job stands, which is further back once the job has been extended."""

import copy
import logging
import warnings

from torch.optim.lr_scheduler import LRScheduler

logger = logging.getLogger("easgd")


class Follower:
    def __init__(self, scheduler: LRScheduler) -> None:
        self.scheduler = scheduler
        self._start = scheduler.last_epoch
        # The peak rates are left out, since the job's owner may change them.
        self._state = copy.deepcopy({key: value for key, value in scheduler.state_dict().items() if key != "base_lrs"})
        self._factors = [float(group["lr"] / (group["initial_lr"] or 1)) for group in scheduler.optimizer.param_groups]
        self._revision = 0

    def move_to(self, step: int, revision: int) -> None:
        """It goes back only for a new `revision` of the plan. Otherwise leases arrive a little out of order."""
        scheduler = self.scheduler
        if revision != self._revision and step < scheduler.last_epoch:
            scheduler.load_state_dict(scheduler.state_dict() | copy.deepcopy(self._state))
            for group, factor in zip(scheduler.optimizer.param_groups, self._factors, strict=True):
                group["lr"] = factor * group["initial_lr"]
            if step < self._start:
                logger.warning(
                    "The job has been extended, but the scheduler cannot go back before step %d, where its saved state "
                    "put it. Build it anew, and do not load that state.",
                    self._start,
                )
        self._revision = revision
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that it steps before the optimizer
            for _ in range(step - scheduler.last_epoch):
                scheduler.step()
