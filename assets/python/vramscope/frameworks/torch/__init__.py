"""PyTorch, on its own allocator (`adapter`) or on ours (`plugged`, which `swap` puts in its place).

This is loaded along with PyTorch, even in jobs that never use CUDA, so the rest is imported only when it is wanted.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from ..base import Framework


def on_first_use(cuda: "Any", start: "Callable[[], None]") -> None:
    # Runs the call inside PyTorch's own initialisation, or at once if that is past. A child forked
    # before then inherits the queue, and so attaches in its own right.
    cuda._lazy_call(start)


def describe() -> "Framework":
    from .description import PyTorch

    return PyTorch()
