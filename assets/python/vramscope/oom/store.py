"""Keeps a process's latest report in a file that only its user can read.

A report appears whole or not at all. A disk may hang, so the job's collections go on while it is waited for.
`src/allocator/oom/store.rs` follows the same rules for jobs with no Python.
"""

from __future__ import annotations

import contextlib
from os import O_CLOEXEC, O_CREAT, O_EXCL, O_WRONLY
from typing import Any

from ..agent.collector import wait_in
from ..agent.json import dumps
from ..agent.stdlib import environ, posix

_MOST_REPORTS = 100
_MOST_BYTES = 256 << 10


def _directory() -> bytes | None:
    state, home = environ.get(b"XDG_STATE_HOME", b""), environ.get(b"HOME", b"")
    if state.startswith(b"/"):
        return state + b"/vramscope"
    # Under sudo, HOME may be another user's, and must not gain folders of root's.
    is_ours = (
        home.startswith(b"/")
        and wait_in(posix.access, home, 0)
        and posix.stat(home).st_uid == posix.geteuid()
    )
    return home + b"/.local/state/vramscope" if is_ours else None


def save(report: dict[str, Any]) -> bool:
    """Returns whether the file was written. A full or read-only disk is no error."""
    data = dumps(report).encode(errors="replace")
    if len(data) > _MOST_BYTES:
        data = dumps({**report, "holders": None}).encode(errors="replace")
    # Nodes may share a home, and a PID comes round again.
    name = f"oom-{report['pid']}-{report['start']}-{report['gpu_uuid'][4:12]}.json".encode()
    try:
        directory = _directory()
        if directory is None:
            return False
        _make(directory)
        if posix.stat(directory).st_uid != posix.geteuid():
            return False
        _put(directory + b"/" + name, data + b"\n")
        _prune(directory)
    except OSError:
        return False
    return True


def _make(directory: bytes) -> None:
    if directory and not wait_in(posix.access, directory, 0):
        _make(directory.rpartition(b"/")[0])
        with contextlib.suppress(FileExistsError):
            wait_in(posix.mkdir, directory, 0o700)


def _put(path: bytes, data: bytes) -> None:
    draft = path + b".draft"
    try:
        descriptor = wait_in(posix.open, draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0o600)
        try:
            while data:
                data = data[wait_in(posix.write, descriptor, data) :]
        finally:
            wait_in(posix.close, descriptor)
        wait_in(posix.rename, draft, path)
    except OSError:
        wait_in(posix.unlink, draft)
        raise


def _prune(directory: bytes) -> None:
    """Drafts count too, so that those of killed jobs go in their turn."""
    paths = [directory + b"/" + name for name in posix.listdir(directory) if name.startswith(b"oom-")]
    if len(paths) > _MOST_REPORTS:
        # Another rank may be removing the same files.
        with contextlib.suppress(OSError):
            for path in sorted(paths, key=lambda path: posix.lstat(path).st_mtime_ns)[:-_MOST_REPORTS]:
                wait_in(posix.unlink, path)
