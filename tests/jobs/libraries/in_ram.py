"""Describes PyTorch to the agent as if its device were the CPU, so that `holders` can walk a real one with no GPU."""

from vramscope.frameworks import registry
from vramscope.frameworks.base import Adapter
from vramscope.frameworks.torch.description import PyTorch
from vramscope.holders import scanner


class TorchInRam(PyTorch):
    """It has no figures and no snapshot, so each storage counts as its size."""

    device_type = "cpu"

    def adapter(self):
        return Adapter()

    def live(self):
        return None


def register():
    registry.register("torch", TorchInRam())
    # The answer must not depend on how busy the machine is.
    scanner._WORK_SECONDS = 100
