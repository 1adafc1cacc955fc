"""The front end of a center that a `torchrun` job hosts in its first rank: a thread for each link."""

import logging
import threading
from collections.abc import Mapping, Sequence

import torch.distributed as dist

from easgd.protocol import gloo
from easgd.server.service import Service
from easgd.util.clock import Timer

logger = logging.getLogger("easgd")


class GlooFront:
    """Each rank has groups of its own with the host, because a timeout or a death closes a whole group."""

    def __init__(self, service: Service, groups: Mapping[int, Sequence[dist.ProcessGroup]]) -> None:
        self._service = service
        self._threads = [
            threading.Thread(target=self._serve, args=(rank, group), name=f"easgd-rank-{rank}", daemon=True)
            for rank, pair in groups.items()
            for group in pair
        ]
        for thread in self._threads:
            thread.start()

    def wait_for_goodbyes(self, seconds: float) -> bool:
        timer = Timer()
        for thread in self._threads:
            thread.join(max(0.0, seconds - timer.seconds))
        return not any(thread.is_alive() for thread in self._threads)

    def _serve(self, rank: int, group: dist.ProcessGroup) -> None:
        try:
            while frames := gloo.receive(group, rank, is_idle=True):
                gloo.send(group, rank, self._service.answer(frames))
        except Exception as error:
            logger.warning(
                "The center lost contact with rank %d: %s", rank, (str(error) or repr(error)).splitlines()[0]
            )
