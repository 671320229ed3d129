"""Notes the storages that a job sends to other processes.

PyTorch keeps such a block live after its tensor has gone, for as long as the receiver has it. Nothing shows
that afterwards, so `holders` looks the address up here.
"""

from __future__ import annotations

import functools
from typing import Any

from .. import log

_REMEMBERED = 4096
# The size of each storage that was sent, by its address, the latest last.
sent: dict[int, int] = {}


@functools.lru_cache(maxsize=None)
def follow(torch: Any) -> None:
    """However often this is called, the method is wrapped once."""
    share = getattr(getattr(torch, "UntypedStorage", None), "_share_cuda_", None)
    if share is None:
        return

    @functools.wraps(share)
    def share_and_note(storage: Any, *arguments: Any, **keywords: Any) -> Any:
        handle = share(storage, *arguments, **keywords)
        with log.Attempt("note a storage that was sent"):
            sent.pop(storage.data_ptr(), None)
            sent[storage.data_ptr()] = storage.nbytes()
            if len(sent) > _REMEMBERED:
                del sent[next(iter(sent))]
        return handle

    torch.UntypedStorage._share_cuda_ = share_and_note
