"""Attaches a job whose PyTorch is a real one for the CPU, so that `vramscope holders` walks its tensors."""

from vramscope.agent import service
from vramscope.allocator.adapter import AllocatorAdapter
from vramscope.holders import scan, tensors
from worker import take_gpu


def attach():
    take_gpu()
    tensors.DEVICE_TYPE = "cpu"
    # The answer must not depend on how busy the machine is.
    scan._WORK_SECONDS = 100
    # This adapter has no figures of its own to read. With no snapshot, each storage counts as its size.
    AllocatorAdapter.observe_errors = lambda *_: None
    service.add("allocator")
