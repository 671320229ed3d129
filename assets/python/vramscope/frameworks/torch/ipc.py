"""Notes the storages that a job sends to other processes.

PyTorch keeps such a block live after its tensor has gone, for as long as the receiver has it. Nothing shows
that afterwards, so `holders` looks the address up here.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Iterator

from ..._runtime import log
from ..base import wrap_method

_REMEMBERED = 4096
# The size of each storage that was sent, by its address, the latest last.
sent: dict[int, int] = {}


@functools.lru_cache(maxsize=None)
def follow(torch: Any) -> None:
    """However often this is called, the method is wrapped once."""
    wrap_method(getattr(torch, "UntypedStorage", object), "_share_cuda_", _sending)


@contextlib.contextmanager
def _sending(storage: Any) -> Iterator[None]:
    yield
    with log.Attempt("note a storage that was sent"):
        sent.pop(storage.data_ptr(), None)
        sent[storage.data_ptr()] = storage.nbytes()
        if len(sent) > _REMEMBERED:
            del sent[next(iter(sent))]
