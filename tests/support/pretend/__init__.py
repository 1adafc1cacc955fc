"""A stand-in for a GPU: CPU tensors that claim to be on CUDA, with streams that only keep track of order.

All arithmetic happens at once, on the CPU. What the stand-in checks is whether the same calls would be right on a
device that runs them later. It knows nothing of kernels, cuDNN, NCCL's own behaviour or speed.

    with pretend_gpu() as gpu:
        model.to(gpu.device)
        ...
    assert not gpu.faults
"""

from support.pretend.install import pretend_gpu

__all__ = ["pretend_gpu"]
