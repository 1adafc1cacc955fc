"""Process groups that claim to have NCCL, and the check that all ranks call it in one order.

NCCL's kernels wait for their peers on the device. If two ranks start their common collectives in different orders,
even on different communicators, each may wait for one that the other has not begun.
"""

from collections import Counter
from contextlib import contextmanager
from copy import copy
from typing import NamedTuple
from unittest import mock

import torch.distributed as dist

from easgd.exchange.collective.group import RankGroup
from support.pretend.gpu import caller

# For each other rank, the collectives that this process has begun with it. The store outlives a pretend GPU.
_begun = Counter()
_groups_made = Counter()


class OrderError(AssertionError):
    """It is raised and not just noted, because the ranks would now wait for each other."""


class Group(NamedTuple):
    name: str
    members: list
    backends: dict


class Nccl:
    def __init__(self, config):
        self._config = config
        self._private = {}
        """The groups that the product has built by hand, of which torch knows nothing."""

    @contextmanager
    def installed(self):
        new_group = RankGroup._new_group

        def with_gloo(ranks, *arguments):
            real = copy(ranks)
            real.backends = {"cpu": "gloo"}
            group, members = new_group(real, *arguments), tuple(ranks.members)
            _groups_made[members] += 1
            self._private[group] = Group(f"{members} #{_groups_made[members]}", ranks.members, ranks.backends)
            return group

        with (
            mock.patch.object(dist, "get_backend_config", lambda group=None: self._config),
            mock.patch.object(RankGroup, "_new_group", with_gloo),
        ):
            yield

    def describe(self, boxed):
        group = dist.ProcessGroup.unbox(boxed)
        if group in self._private:
            return self._private[group]
        backends = dict(pair.split(":") for pair in self._config.split(","))
        return Group(group.group_name, dist.get_process_group_ranks(group), backends)

    def check_order(self, group, operator):
        store, rank = dist.group.WORLD.get_group_store(), dist.get_rank()
        ours, others = f"{operator} on group {group.name}", [other for other in group.members if other != rank]
        for other in others:
            _begun[other] += 1
            store.set(f"pretend/{rank}/{other}/{_begun[other]}", ours)
        for other in others:
            if (theirs := store.get(f"pretend/{other}/{rank}/{_begun[other]}").decode()) != ours:
                raise OrderError(f"NCCL is called out of order: {ours} at {caller()}, but rank {other} calls {theirs}")
