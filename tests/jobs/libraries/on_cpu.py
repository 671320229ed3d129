"""Attaches a job whose PyTorch is a real one for the CPU, so that `vramscope holders` walks its tensors."""

import in_ram
from vramscope.agent import service
from worker import take_gpu


def attach():
    take_gpu()
    in_ram.register()
    service.add("torch")
