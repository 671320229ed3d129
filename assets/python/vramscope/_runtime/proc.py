"""Reads `/proc`, and other small files, with the agent's private system calls."""

from __future__ import annotations

import contextlib
from os import O_CLOEXEC, O_NOCTTY, O_NONBLOCK, O_RDONLY
from typing import Callable, Iterator, NamedTuple

from .stdlib import posix, time

# Some conda builds of Python lack this constant.
_O_PATH = 0o10000000


class Stat(NamedTuple):
    name: bytes
    state: bytes
    # In clock ticks since the machine started.
    start_time: int
    parent: int = 0


@contextlib.contextmanager
def opened(path: str, flags: int = O_RDONLY) -> Iterator[int]:
    descriptor = posix.open(path, flags | O_CLOEXEC)
    try:
        yield descriptor
    finally:
        posix.close(descriptor)


def read_memfds(pid: int, link: str, read: Callable[[int], bytes]) -> list[bytes]:
    """What `read` gives for each file that the process has open under this link. One that fails is left out."""
    found = {}
    with contextlib.suppress(OSError):
        for name in posix.listdir(f"/proc/{pid}/fd"):
            path = f"/proc/{pid}/fd/{name}"
            with contextlib.suppress(OSError):
                if posix.readlink(path) != link:
                    continue
                # Pinned and checked again before it is opened, since the number may be reused at any moment.
                with opened(path, _O_PATH) as pinned:
                    if posix.readlink(f"/proc/self/fd/{pinned}") == link:
                        with opened(f"/proc/self/fd/{pinned}", O_RDONLY | O_NONBLOCK | O_NOCTTY) as file:
                            found[posix.fstat(file).st_ino] = read(file)
    return list(found.values())


def stat(entry: int | str) -> Stat:
    """`entry` is a PID, `self`, or `self/task/N`."""
    with opened(f"/proc/{entry}/stat") as descriptor:
        # Field 2 is the name, which may hold anything. What follows its `)` begins at field 3.
        head, _, tail = posix.read(descriptor, 4096).rpartition(b")")
    fields = tail.split()
    return Stat(head.partition(b"(")[2], fields[0], int(fields[22 - 3]), int(fields[1]))


def task_of(ident: int) -> int:
    """The kernel's number for a thread, which must not have ended."""
    return ~(time.pthread_getcpuclockid(ident) >> 3)


def clock_of(task: int) -> int:
    """The clock of a thread's processor time. `pthread_getcpuclockid` would crash if the thread had ended."""
    return ~task << 3 | 6
