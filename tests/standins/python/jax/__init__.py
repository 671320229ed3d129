"""A stand-in for the parts of JAX that the agent meets, over the stand-in CUDA driver."""

from ._src import xla_bridge


def allocate(size):
    xla_bridge.backends()["cuda"].local_devices()[0].in_use += size
