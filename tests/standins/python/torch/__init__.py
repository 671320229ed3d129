"""A stand-in for the parts of PyTorch that the agent meets, over the stand-in CUDA driver."""

from . import cuda


class Tensor:
    """One allocation, which is a whole segment."""

    def __init__(self, size, device=None):
        self._segment = cuda._allocate(size, device)

    def __del__(self):
        self._segment["allocated_size"] = 0
