"""Other frameworks' CUDA graphs, which may use memory that PyTorch counts as cache. That cache must then stay."""

from __future__ import annotations

from typing import Callable

from ..._runtime import log
from .. import captures

# For each framework, whether its graphs may point into the cache, and why an empty-cache is then refused.
_checks: list[tuple[Callable[[], bool], str]] = []
_listeners: list[Callable[[bool], None]] = []


def add_check(may_use_cache: Callable[[], bool], reason: str) -> None:
    """The framework calls `announce` whenever the answer may have changed."""
    _checks.append((may_use_cache, reason))


def reason_to_keep_cache() -> str | None:
    return next((reason for may_use_cache, reason in _checks if may_use_cache()), None)


def listen(listener: Callable[[bool], None]) -> None:
    """It is told whether the cache must stay, now and at every change."""
    _listeners.append(listener)
    announce()


def announce() -> None:
    with captures.lock, log.Attempt("tell the allocator of another framework's graph"):
        for listener in _listeners:
            listener(reason_to_keep_cache() is not None)
