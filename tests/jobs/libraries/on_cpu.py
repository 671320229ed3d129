"""Attaches a job whose PyTorch is a real one for the CPU, so that `vramscope holders` walks its tensors."""

from vramscope.agent import service
from vramscope.allocator.adapter import AllocatorAdapter
from vramscope.frameworks.torch_segments import Blocks
from vramscope.holders import tensors
from worker import take_gpu


class CpuAdapter(AllocatorAdapter):
    def live_blocks(self):
        # With no snapshot, each storage counts as its own size.
        return Blocks(None)


def attach():
    take_gpu()
    tensors.DEVICE_TYPE = "cpu"
    service._ADAPTERS["cpu"] = CpuAdapter
    service.add("cpu")
