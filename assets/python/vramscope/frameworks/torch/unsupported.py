"""Gives a reason and a remedy for each thing that PyTorch cannot do under a plugged-in allocator.

Left alone, these fail deep inside PyTorch with the name of a C++ method, or are silently ignored.
"""

from __future__ import annotations

from typing import Any, Callable, NoReturn

_IPC = ("sharing CUDA tensors between processes", "send CPU tensors")
_POOLS = ("allocating from a pool outside a graph capture", "leave out torch.cuda.MemPool")
_SNAPSHOTS = ("taking memory snapshots", "use `vramscope holders`")
_TREES = ("compiling with CUDA graph trees", "use torch.compile's default mode or max-autotune-no-cudagraphs")


def _refusal(what: str, remedy: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise RuntimeError(
            f"{what} does not work under `vramscope run --allocator`; {remedy}, or run without --allocator"
        )

    return refuse


def install(torch: Any) -> None:
    for owner, name, reason in (
        (torch._C, "_cuda_memorySnapshot", _SNAPSHOTS),
        (torch._C, "_cuda_record_memory_history", _SNAPSHOTS),
        (torch._C, "_cuda_record_memory_history_legacy", _SNAPSHOTS),
        # Graph trees warm up in a pool with no capture, which only PyTorch's own allocator can do.
        (torch._C, "_cuda_beginAllocateCurrentThreadToPool", _TREES),
        (torch._C, "_cuda_beginAllocateToPool", _POOLS),
        (torch._C, "_cuda_getCheckpointState", _TREES),
        (torch._C, "_cuda_setCheckpointPoolState", _TREES),
        (torch._C, "_cuda_checkPoolLiveAllocations", _TREES),
        (torch.UntypedStorage, "_share_cuda_", _IPC),
        (torch.UntypedStorage, "_new_shared_cuda", _IPC),
    ):
        if hasattr(owner, name):
            setattr(owner, name, _refusal(*reason))
    if hasattr(torch.cuda, "MemPool"):
        torch.cuda.MemPool.__init__ = _refusal(*_POOLS)
    _refuse_benchmark(torch)
    _refuse_fraction(torch)


def _refuse_benchmark(torch: Any) -> None:
    set_benchmark = torch._C._set_cudnn_benchmark

    def checked(wanted: bool) -> None:
        if wanted:
            _refusal("cudnn.benchmark", "leave it False")()
        set_benchmark(wanted)

    torch._C._set_cudnn_benchmark = checked
    # The module's property took hold of the original while PyTorch was being imported.
    vars(type(torch.backends.cudnn))["benchmark"].setter = checked


def _refuse_fraction(torch: Any) -> None:
    def checked(fraction: float, device: int) -> None:
        if fraction < 1:
            _refusal("set_per_process_memory_fraction", "leave it at 1.0")()

    torch._C._cuda_setMemoryFraction = checked
    torch._C._cuda_getMemoryFraction = lambda device: 1.0
