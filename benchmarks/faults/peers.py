"""The padded task under DDP and torchft, through their own code.

Each process adds a line to `kept-<slot>` when steps of its own become part of the model for good.
"""

import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.faults.padded import Padded
from easgd.training.launch import Launch, join_job
from easgd.util.tensor_files import save_tensors

ROWS, BATCH_SIZE = 100_000, 8
DDP_CHECKPOINT_STEPS = 10
TAU = 16  # twice ours, since DiLoCo waits for each of its exchanges
LIGHTHOUSE = "127.0.0.1:29510"


class Replica:
    def __init__(self, folder: Path, slot: int) -> None:
        self.task = Padded(ROWS, str(folder / f"steps-{slot}"))
        torch.manual_seed(0)
        self.model = self.task.build_model()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        torch.manual_seed(os.getpid())
        self._kept = (folder / f"kept-{slot}").open("a", buffering=1)

    def backward(self, model: nn.Module) -> None:
        self.task.loss(model, torch.randint(ROWS, (BATCH_SIZE,))).backward()

    def note_kept(self, steps: int) -> None:
        self._kept.write(json.dumps([time.time(), steps]) + "\n")

    def state_dict(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


def ddp(folder: Path) -> None:
    launch = Launch.from_environment()
    join_job(launch, timeout=60)  # a plain init_process_group reads the last attempt's addresses, and fails
    replica, checkpoint = Replica(folder, launch.rank), folder / "checkpoint.pt"
    if checkpoint.exists():
        replica.load_state_dict(torch.load(checkpoint))
    wrapped = nn.parallel.DistributedDataParallel(replica.model)
    while True:
        for _ in range(DDP_CHECKPOINT_STEPS):
            replica.optimizer.zero_grad()
            replica.backward(wrapped)
            replica.optimizer.step()
        if launch.rank == 0:
            save_tensors(checkpoint, replica.state_dict())
        replica.note_kept(DDP_CHECKPOINT_STEPS)


def lighthouse() -> None:
    from torchft.coordination import LighthouseServer

    # Far quicker than its defaults (60 s, 100 ms and 5 s), which suit large clusters. The first must outlast
    # a DiLoCo period, or replicas keep missing each other's quorums and throwing their work away.
    server = LighthouseServer(LIGHTHOUSE, 1, join_timeout_ms=1200, quorum_tick_ms=10, heartbeat_timeout_ms=500)
    time.sleep(3600)
    server.shutdown()


def torchft(folder: Path, slot: int, diloco: bool) -> None:
    import torchft as ft
    from torchft.local_sgd import DiLoCo

    replica, timeout = Replica(folder, slot), timedelta(seconds=5)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = ft.Manager(
        ft.ProcessGroupGloo(timeout),
        replica.load_state_dict,
        replica.state_dict,
        min_replica_size=1,
        use_async_quorum=not diloco,
        timeout=timeout,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=f"http://{LIGHTHOUSE}",
        replica_id=f"replica-{slot}",
        hostname="localhost",
    )
    parameters = list(replica.model.parameters())
    if diloco:
        outer = torch.optim.SGD(parameters, lr=0.7, momentum=0.9, nesterov=True)
        DiLoCo(manager, [replica.model], replica.optimizer, outer, sync_every=TAU, pin_memory=False).__enter__()
    optimizer = replica.optimizer if diloco else ft.Optimizer(manager, replica.optimizer)
    while True:
        committed = manager.current_step()
        optimizer.zero_grad()
        replica.backward(replica.model)
        if not diloco:
            # Its DistributedDataParallel fails an assertion in the survivors when a peer dies, so this is by hand.
            gradient = torch.cat([parameter.grad.flatten() for parameter in parameters])
            manager.allreduce(gradient).wait()
            for parameter, part in zip(parameters, gradient.split([p.numel() for p in parameters]), strict=True):
                parameter.grad = part.view_as(parameter)
        optimizer.step()
        if manager.current_step() == committed + 1:
            replica.note_kept(TAU if diloco else 1)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["ddp", folder]:
            ddp(Path(folder))
        case ["lighthouse"]:
            lighthouse()
        case [method, folder, slot]:
            torchft(Path(folder), int(slot), diloco=method == "torchft-diloco")
