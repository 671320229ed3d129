"""Replaces PyTorch's allocator with ours, for `vramscope run --allocator`.

`agent.watch` calls it when PyTorch has been imported. It is too late once CUDA is initialised.
"""

from __future__ import annotations

from typing import Any

from . import stats, unsupported
from .library import Library

# Without any one of these, PyTorch would silently let memory be reused while it is in use.
_HOOKS = {
    "set_record_stream_fn": "vramscope_torch_record_stream",
    "set_reset_fn": "vramscope_torch_empty_cache",
    "set_base_alloc_fn": "vramscope_torch_base_allocation",
    "set_begin_allocate_to_pool": "vramscope_torch_begin_pool",
    "set_end_allocate_to_pool_fn": "vramscope_torch_end_pool",
    "set_release_pool": "vramscope_torch_release_pool",
}

# Our allocator, once PyTorch runs on it.
plugged: Library | None = None


def swap(torch: Any, path: str) -> None:
    global plugged
    if not torch.version.cuda:
        raise RuntimeError("this PyTorch was built without CUDA")
    if torch.cuda.is_initialized():
        raise RuntimeError("PyTorch has initialised CUDA already")
    library, memory = Library(path), torch.cuda.memory
    allocator = memory.CUDAPluggableAllocator(path, "vramscope_torch_alloc", "vramscope_torch_free")
    hooks = allocator.allocator()
    for setter, function in _HOOKS.items():
        if not hasattr(hooks, setter):
            raise RuntimeError(f"this PyTorch is too old to have the hook {setter}")
        getattr(hooks, setter)(library.address(function))
    memory.change_current_allocator(allocator)
    plugged = library
    stats.install(torch, library)
    unsupported.install(torch)
    _declare_external_streams(torch, library)


def _declare_external_streams(torch: Any, library: Library) -> None:
    """PyTorch never destroys its own streams. Another library may destroy one that it lent to PyTorch."""
    if hasattr(torch.cuda, "ExternalStream"):
        create = torch.cuda.ExternalStream.__new__

        def create_declared(cls: type, *arguments: Any, **keywords: Any) -> Any:
            stream = create(cls, *arguments, **keywords)
            library.add_external_stream(stream.cuda_stream)
            return stream

        torch.cuda.ExternalStream.__new__ = staticmethod(create_declared)
    if hasattr(torch._C, "_cuda_getStreamFromExternal"):
        wrap = torch._C._cuda_getStreamFromExternal

        def wrap_declared(handle: int, device: int) -> Any:
            library.add_external_stream(handle)
            return wrap(handle, device)

        torch._C._cuda_getStreamFromExternal = wrap_declared
