"""Shows this process's live and cached GPU memory in vramscope."""

from .frameworks import watch as _watch

__all__ = ["attach"]


def attach() -> None:
    """Attach this process, now if it uses CUDA already, and otherwise once it does.

    Until then this imports no framework, starts no thread and makes no CUDA call. It prints
    nothing and raises nothing; the monitor shows what went wrong. A second call changes nothing.
    """
    _watch.watch()
