"""How some ranks meet in a store that earlier attempts may have used."""

import uuid
from collections.abc import Callable

import torch.distributed as dist

from easgd.util.clock import SYSTEM_CLOCK

POLL_SECONDS = 0.01


def fresh_prefix(store: dist.Store, rank: int, size: int, on_wait: Callable[[set[int]], None]) -> str:
    """A key prefix that these ranks share, and that nobody has used. `on_wait` gets the absent ones, and may raise.

    The store outlives a restart, with the last attempt's addresses in it, and each node's agent counts its
    own restarts. So each rank posts a nonce, and rank 0 answers every nonce until all have acknowledged.
    """
    nonce = uuid.uuid4().hex
    if rank != 0:
        store.set(f"easgd/nonce/{rank}", nonce)
        while not store.check([f"easgd/answer/{nonce}"]):
            on_wait({0})
            SYSTEM_CLOCK.sleep(POLL_SECONDS)
        prefix: str = store.get(f"easgd/answer/{nonce}").decode()
        store.set(f"easgd/ack/{prefix}/{rank}", "")
        return prefix
    while absent := {other for other in range(1, size) if not store.check([f"easgd/ack/{nonce}/{other}"])}:
        on_wait(absent)
        for other in absent:
            if store.check([f"easgd/nonce/{other}"]):
                store.set(f"easgd/answer/{store.get(f'easgd/nonce/{other}').decode()}", nonce)
        SYSTEM_CLOCK.sleep(POLL_SECONDS)
    return nonce
