"""Loads the native part where the driver has not, and reads its ledger. `src/channel/ledger.rs` has its layout."""

from __future__ import annotations

import contextlib
import ctypes

from ._runtime import proc
from ._runtime.files import OUR_FILES
from ._runtime.stdlib import posix, struct, time

_LINK = "/memfd:vramscope-ledger (deleted)"
_PID, _IS_SHARING, _REFUSED_MS = 1, 11, 21
_NO_ROOM_AT, _LONGEST_STRING = 8 << 10, 4 << 10
# The error comes a little after the refusal.
_RECENT_SECONDS = 5


def load() -> None:
    """It starts itself, unless it is there already or is turned off. The agent works without it."""
    with contextlib.suppress(OSError):
        ctypes.CDLL(OUR_FILES + "libvramscope_native.so")


def sharing() -> str | None:
    """`None` unless this job shares. Then why no room could be made just now, which may be empty."""
    pid = posix.getpid()
    for ledger in proc.read_memfds(
        pid, _LINK, lambda file: posix.pread(file, _NO_ROOM_AT + _LONGEST_STRING, 0)
    ):
        fields = struct.unpack_from("<32Q", ledger)
        if fields[_PID] == pid and fields[_IS_SHARING]:
            is_recent = time.time() - fields[_REFUSED_MS] / 1000 < _RECENT_SECONDS
            return ledger[_NO_ROOM_AT:].partition(b"\0")[0].decode(errors="replace") if is_recent else ""
    return None
