"""A stand-in for the parts of CuPy that the agent meets, over the stand-in CUDA driver."""

from . import cuda

_default_memory_pool = cuda.MemoryPool()
cuda.set_allocator(_default_memory_pool.malloc)


def get_default_memory_pool():
    return _default_memory_pool


def empty(size):
    return cuda.get_allocator()(size)
