"""The job's side of a channel, as `docs/channel.md` specifies it.

It only encodes and decodes. `agent.service` decides what to publish and how to answer, and `oom` reads the channels
of a job's neighbours.
"""

from __future__ import annotations

import contextlib
import ctypes
import operator
import sys
from fcntl import LOCK_NB, LOCK_SH, LOCK_UN
from itertools import repeat
from mmap import mmap
from os import O_CLOEXEC, O_NONBLOCK
from typing import Iterator, NamedTuple, Sequence

from ._runtime import capi, collector, proc
from ._runtime.atomic import repeatedly
from ._runtime.json import dumps
from ._runtime.stdlib import environ, fcntl, posix, struct, time, zlib
from .frameworks.base import Pool

PREDICT, EMPTY_CACHE, HOLDERS, GROWTH, KINDS, PLAN_TIDY, TIDY, PEAK = ASKS = range(1, 9)
# A flag of the holders request.
WITH_GARBAGE = 1
# A flag of the growth request.
WITH_LINES = 4
# A request's flags, shifted down by this much, are its argument: the time between two scans, or a plan's number.
ARGUMENT_SHIFT = 8
# A flag of any request: the requester holds the channel's lock for as long as it wants the answer.
WHILE_LOCKED = 2

# How a channel appears under `/proc/PID/fd`.
LINK = "/memfd:vramscope (deleted)"

_VERSION = 1
_HEADER = "<8sIIIiQQI16x"
_POOL_FIELDS = "<16s16sII9Q"
_WRITER_AGENT = 2
# A flag of the header.
_SCANS_SAFELY = 1
_SIZE = 1 << 20
# Each frame's start and end.
_REQUEST = (64, 4 << 10)
_STATE = (4 << 10, 256 << 10)
_REPLY = (256 << 10, _SIZE)
_HEARTBEAT, _IDENTITY, _POOL, _HISTORY, _FAULT, _OOM, _PAUSE, _LIMIT = 1, 2, 3, 4, 5, 6, 8, 9
_RELEASABLE_EXACT, _CAN_RELEASE, _EXPANDABLE, _MOSTLY_GRAPH_POOLS, _MOSTLY_PRIVATE_POOLS = 1, 2, 4, 8, 32
_TEXT_LIMIT = 1024
_NO_RANK = 0xFFFFFFFF

# Some conda builds of Python lack these constants.
_MFD_CLOEXEC_AND_SEALING = 3
_F_ADD_SEALS = 1033
_SEAL_SEAL_SHRINK_GROW = 7
_SYS_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279}
_POLLIN = 1

_libc = ctypes.CDLL(None, use_errno=True)
# Unlike `select.poll`, this allocates nothing on waking, when that could start a collection.
_poll = ctypes.CDLL(None).poll


class Request(NamedTuple):
    id: int
    deadline: float
    ask: int
    flags: int


class Doorbell:
    """A pipe that monitors write to, so that the agent can sleep until it is wanted."""

    def __init__(self) -> None:
        self.descriptor, self._write_end = posix.pipe2(O_CLOEXEC | O_NONBLOCK)
        # So that an exporter can ring without the right to write everything. `/proc` guards the way here.
        with contextlib.suppress(OSError):
            posix.fchmod(self.descriptor, 0o622)
        self.inode = posix.fstat(self.descriptor).st_ino
        self._polled = self.descriptor

    def wait(self, seconds: float) -> bool:
        """Sleep until the bell rings or the time is up. Returns whether it rang."""
        pollfd = struct.pack("ihh", self._polled, _POLLIN, 0)
        if collector.wait_in(_poll, pollfd, 1, round(seconds * 1000)) <= 0:
            return False
        if _has_inode(self.descriptor, self.inode) and posix.read(self.descriptor, 4096):
            return True
        self._polled = -1  # From now on `wait` only sleeps.
        return False

    def ring(self) -> None:
        # Without its reader, a write would raise SIGPIPE in the job.
        if _has_inode(self._write_end, self.inode) and _has_inode(self.descriptor, self.inode):
            posix.write(self._write_end, b"\0")

    def rings(self) -> Iterator[object]:
        """Each step does what `ring` does, but runs no Python and cannot raise."""
        library, link = ctypes.PyDLL(None), b"pipe:[%d]" % self.inode

        def is_open(descriptor: int) -> Iterator[object]:
            found = ctypes.create_string_buffer(len(link) + 1)
            path = b"/proc/self/fd/%d" % descriptor
            lengths = repeatedly(library.readlink, path, found, len(found))
            return map((len(link), link + b"\0").__eq__, zip(lengths, map(bytes, repeat(found))))

        are_open = map(operator.and_, is_open(self.descriptor), is_open(self._write_end))
        return map(library.write, map((-1, self._write_end).__getitem__, are_open), repeat(b"\0"), repeat(1))

    def close(self) -> None:
        for descriptor in (self.descriptor, self._write_end):
            if _has_inode(descriptor, self.inode):
                posix.close(descriptor)


class Channel:
    """Writes go through a mapping, so they can never land in a file that took over the descriptor."""

    def __init__(self, doorbell: Doorbell) -> None:
        descriptor = _memfd_create()
        posix.fchmod(descriptor, 0o600)
        posix.ftruncate(descriptor, _SIZE)
        self._memory = mmap(descriptor, _SIZE)
        # Never freed: at exit it would close its copy of the descriptor, by then perhaps the job's file.
        capi.leak_reference(self._memory)
        self._descriptor, self._inode = descriptor, posix.fstat(descriptor).st_ino
        self._sequence = 0
        number = struct.pack("<I", _NO_RANK if rank() is None else rank())
        self._identity = _section(_IDENTITY, number + _text(" ".join(sys.argv)))
        who = (posix.getpid(), doorbell.descriptor, proc.stat("self").start_time, doorbell.inode)
        header = struct.pack(_HEADER, b"VRAMSCOP", _VERSION, _WRITER_AGENT, *who, _SCANS_SAFELY)
        self._memory[:64] = header + struct.pack("<I", zlib.crc32(header))
        self.publish([], None)
        fcntl.fcntl(descriptor, _F_ADD_SEALS, _SEAL_SEAL_SHRINK_GROW)

    def publish(self, sections: list[bytes], fault: str | None) -> None:
        self._sequence += 1
        heartbeat = _section(_HEARTBEAT, struct.pack("<QQ", self._sequence, int(time.time() * 1000)))
        faults = [] if fault is None else [_section(_FAULT, _text(fault))]
        self._write(_STATE, b"".join([heartbeat, self._identity, *sections, *faults]))

    def request(self) -> Request | None:
        """The request in the mailbox, unless it is empty or being written."""
        start, end = _REQUEST
        length, checksum = struct.unpack_from("<II", self._memory, start)
        payload = self._memory[start + 8 : min(start + 8 + length, end)]
        if len(payload) < 24 or zlib.crc32(payload) != checksum:
            return None
        number, deadline_ms, ask, flags = struct.unpack_from("<QQII", payload)
        return Request(number, deadline_ms / 1000, ask, flags)

    def reply(self, request: Request, body: dict[str, object]) -> None:
        self._write(_REPLY, struct.pack("<Q", request.id) + dumps(body).encode(errors="replace"))

    def is_locked(self) -> bool:
        """Whether a monitor has its turn at the mailbox. The kernel ends the turn of one that dies."""
        if not _has_inode(self._descriptor, self._inode):
            return True  # There is no telling, so a request runs to its end.
        try:
            fcntl.flock(self._descriptor, LOCK_SH | LOCK_NB)
        except OSError:
            return True
        fcntl.flock(self._descriptor, LOCK_UN)
        return False

    def _write(self, frame: tuple[int, int], payload: bytes) -> None:
        start, end = frame
        data = struct.pack("<II", len(payload), zlib.crc32(payload)) + payload
        if len(data) > end - start:
            raise ValueError(f"{len(data)} bytes do not fit a frame of {end - start}")
        self._memory[start : start + len(data)] = data


def pool_section(pool: Pool, idle_ms: int) -> bytes:
    flags = (
        pool.releasable_exact * _RELEASABLE_EXACT
        + pool.can_release * _CAN_RELEASE
        + pool.expandable * _EXPANDABLE
        + pool.mostly_graph_pools * _MOSTLY_GRAPH_POOLS
        + pool.mostly_private_pools * _MOSTLY_PRIVATE_POOLS
    )
    which = (pool.device, pool.backend.encode(), flags, pool.ordinal)
    sizes = (pool.live, pool.cached, pool.releasable, pool.peak_live, pool.peak_held)
    counts = (pool.retries, pool.ooms, pool.allocations, idle_ms)
    limit = _section(_LIMIT, struct.pack("<Q", pool.limit)) if pool.limit else b""
    return _section(_POOL, struct.pack(_POOL_FIELDS, *which, *sizes, *counts)) + limit


def pause_section(length_ms: int, ago_ms: int) -> bytes:
    """It is about the pool whose section comes before it."""
    return _section(_PAUSE, struct.pack("<2Q", length_ms, ago_ms))


def history_section(device: bytes, period_ms: int, floors_mib: Sequence[int]) -> bytes:
    return _section(_HISTORY, struct.pack(f"<16sI{len(floors_mib)}I", device, period_ms, *floors_mib))


def oom_section(brief: dict[str, object]) -> bytes:
    return _section(_OOM, dumps(brief).encode(errors="replace"))


def read_state(descriptor: int, start: int) -> bytes:
    """The state in a channel. It is empty if it is being written, or its writer did not start at `start`."""
    head = posix.pread(descriptor, _STATE[0] + 8, 0).ljust(_STATE[0] + 8, b"\0")
    _, version, _, _, _, started, *_ = struct.unpack_from(_HEADER, head)
    length, checksum = struct.unpack_from("<II", head, _STATE[0])
    state = posix.pread(descriptor, min(length, _STATE[1] - _STATE[0]), _STATE[0] + 8)
    return state if (version, started, checksum) == (_VERSION, start, zlib.crc32(state)) else b""


def pools_in(state: bytes, device: bytes) -> Iterator[tuple[Pool, int]]:
    """The pools on one device, each with the milliseconds since it last allocated."""
    for body in _bodies(state, _POOL, device, struct.calcsize(_POOL_FIELDS)):
        fields = struct.unpack_from(_POOL_FIELDS, body)
        _, _, flags, ordinal, live, cached, releasable, peak, *_, idle_ms = fields
        abilities = (bool(flags & _RELEASABLE_EXACT), bool(flags & _CAN_RELEASE))
        yield Pool(device, ordinal, "", live, cached, releasable, *abilities, peak_live=peak), idle_ms


def histories_in(state: bytes, device: bytes) -> Iterator[tuple[int, Sequence[int]]]:
    """Each period in milliseconds, with its floors in MiB."""
    for body in _bodies(state, _HISTORY, device, 20):
        period_ms, *floors = struct.unpack_from(f"<{len(body) // 4 - 4}I", body, 16)
        yield period_ms, floors


def _bodies(state: bytes, wanted: int, device: bytes, least: int) -> Iterator[bytes]:
    start = 0
    while start + 8 <= len(state):
        tag, length = struct.unpack_from("<II", state, start)
        body, start = state[start + 8 : start + 8 + length], start + 8 + length
        if tag == wanted and len(body) >= least and body.startswith(device):
            yield body


def _section(tag: int, body: bytes) -> bytes:
    return struct.pack("<II", tag, len(body)) + body


def _text(text: str) -> bytes:
    return text.encode(errors="replace")[:_TEXT_LIMIT]


def rank() -> int | None:
    number = environ.get(b"RANK", b"")
    return int(number) if number.isdigit() and int(number) < _NO_RANK else None


def _has_inode(descriptor: int, inode: int) -> bool:
    # A job may close every descriptor, and the number then goes to one of its own files.
    try:
        return posix.fstat(descriptor).st_ino == inode
    except OSError:
        return False


def _memfd_create() -> int:
    if hasattr(posix, "memfd_create"):
        return posix.memfd_create("vramscope", _MFD_CLOEXEC_AND_SEALING)
    # The system call itself: glibc has had a wrapper only since 2.27.
    number = ctypes.c_long(_SYS_MEMFD_CREATE[posix.uname().machine])
    descriptor = int(_libc.syscall(number, b"vramscope", _MFD_CLOEXEC_AND_SEALING))
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return descriptor
