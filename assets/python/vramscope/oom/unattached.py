"""Learns how much cache a neighbour with no agent could give, by asking the executable, which can peek at it.

That starts a process, so it is done only for an error that has ended the job or a notebook's cell.
"""

from __future__ import annotations

import contextlib
import re
from os import O_CLOEXEC, O_NONBLOCK, O_RDWR, POSIX_SPAWN_DUP2, POSIX_SPAWN_OPEN

from .._runtime import collector, proc
from .._runtime.files import OUR_FILES
from .._runtime.stdlib import environ, posix
from .._runtime.work import TimeLimit
from .figures import Figures, Report

_SECONDS, _POLL_SECONDS = 3.0, 0.01
_KILL = 9


def add_splits(report: Report) -> None:
    it = Figures(report)
    for each in report["neighbours"] or ():
        if each["cached"] is None and each["command"] and it.is_much(each["used"]) and _is_ours(each["pid"]):
            printed = _run("--json", "--pid", str(each["pid"]), "--idle", "0.4")
            # The first would be another GPU's, if it has several.
            found = re.findall(
                rb'"cached": ?(\d+),\s*"releasable": ?(\d+),\s*"releasable_exact": ?(\w+)', printed
            )
            if len(found) == 1:
                ((cached, releasable, is_exact),) = found
                each.update(
                    cached=int(cached),
                    releasable=int(releasable),
                    spare=int(releasable),
                    spare_exact=is_exact == b"true",
                    is_attached=False,
                )
            return


def _is_ours(pid: int) -> bool:
    with contextlib.suppress(OSError):  # It has ended.
        return bool(posix.stat(f"/proc/{pid}").st_uid == posix.geteuid())
    return False


def _executable() -> bytes:
    """`vramscope run` leaves its own path beside the copy of the package that it unpacks."""
    with contextlib.suppress(OSError), proc.opened(f"{OUR_FILES}../executable") as note:
        return bytes(posix.read(note, 4096))
    return b"vramscope"


def _run(*arguments: str) -> bytes:
    """What it has printed by the time that it ends, or is ended for being slow."""
    reader, writer = posix.pipe2(O_CLOEXEC | O_NONBLOCK)
    printed, limit = b"", TimeLimit(_SECONDS)
    try:
        streams = [
            (POSIX_SPAWN_DUP2, writer, 1),
            *((POSIX_SPAWN_OPEN, it, "/dev/null", O_RDWR, 0) for it in (0, 2)),
        ]
        child = posix.posix_spawnp(
            _executable(), ["vramscope", *arguments], dict(environ), file_actions=streams
        )
        # A job that ignores SIGCHLD, or waits for any child, may have reaped it.
        with contextlib.suppress(ChildProcessError):
            while posix.waitpid(child, 1)[0] == 0:
                if limit.left() < 0:
                    posix.kill(child, _KILL)
                    collector.wait_in(posix.waitpid, child, 0)
                    break
                collector.sleep(_POLL_SECONDS)
        with contextlib.suppress(BlockingIOError):
            printed = posix.read(reader, 1 << 16)
    finally:
        posix.close(reader)
        posix.close(writer)
    return printed
