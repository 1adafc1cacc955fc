"""Messages over a Gloo group of two. Gloo aborts on a message larger than its buffer, so sizes go first."""

import torch
import torch.distributed as dist

from easgd.protocol.messages import Buffer, Frames
from easgd.util.memory import bytes_of, tensor_of


def send(group: dist.ProcessGroup, peer: int, frames: Frames) -> None:
    """No frames at all is the goodbye that ends the other side's thread. Raises RuntimeError."""
    sizes = torch.tensor([*map(len, frames), 0, 0][:2])
    dist.send(sizes, peer, group)
    for frame in frames:
        dist.send(tensor_of(frame), peer, group)


def receive(group: dist.ProcessGroup, peer: int) -> list[Buffer]:
    sizes = torch.empty(2, dtype=torch.long)
    dist.recv(sizes, peer, group)
    frames = [torch.empty(size, dtype=torch.uint8) for size in sizes.tolist() if size]
    for frame in frames:
        dist.recv(frame, peer, group)
    return [bytes_of(frame) for frame in frames]
