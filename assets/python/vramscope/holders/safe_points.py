"""Waits for moments at which a tensor's C++ fields can be read.

PyTorch lets go of the interpreter's lock in the middle of changing them, which is just when this
thread gets to run. Reading `p.grad` while another thread is inside `p.grad = None` crashes the job.
"""

from __future__ import annotations

import dis
from types import CodeType, FrameType
from typing import Callable, Iterator

from ..agent.pacer import Pacer
from ..agent.stdlib import time
from . import frames

_ASSIGNMENTS = {dis.opmap["STORE_ATTR"], dis.opmap["DELETE_ATTR"]}
_IN_PLACE = {
    code
    for name, code in dis.opmap.items()
    if name.startswith("INPLACE_") or name in ("BINARY_OP", "STORE_SUBSCR")
}
_BACKWARD_CALLS = ("_engine_run_backward", "backward", "grad")
_SETTERS = ("setattr", "delattr", "__setattr__", "__delattr__", "__set__", "set_", "resize_", "detach_")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_LOADS = ("LOAD_NAME", "LOAD_GLOBAL", *_ATTRIBUTE_LOADS)
# The most that one walk waits for graphs in all, because a server may always be in a forward pass.
_GRAPH_WAIT_SECONDS = 2


def _instruction(frame: FrameType) -> int:
    return frame.f_code.co_code[max(frame.f_lasti, 0)]


def _is_setter(name: str) -> bool:
    return name in _SETTERS


def _is_in_place(name: str) -> bool:
    """Such as `add_`, but neither `_` nor `__init__`."""
    return name.endswith("_") and name[-2:-1] not in ("", "_")


class _Calls:
    """Tells whether a frame is on a line that calls a function of some kind, judged by its name."""

    def __init__(self, is_of_kind: Callable[[str], bool]) -> None:
        self._is_of_kind = is_of_kind
        self._lines: dict[int, tuple[CodeType, set[int | None]]] = {}

    def made_by(self, frame: FrameType) -> bool:
        code = frame.f_code
        if id(code) not in self._lines:
            is_suspect = any(map(self._is_of_kind, code.co_names))
            self._lines[id(code)] = code, set(self._find(code) if is_suspect else ())
            if is_suspect:
                return True  # That took long enough for the job to have moved on, so it needs a fresh look.
        return frame.f_lineno in self._lines[id(code)][1]

    def _find(self, code: CodeType) -> Iterator[int | None]:
        starts, line = dict(dis.findlinestarts(code)), None
        instructions = list(dis.get_instructions(code))
        for this, following in zip(instructions, instructions[1:]):
            line = starts.get(this.offset, line)
            # In `queue_.get()`, which may wait for ever, the name is not what is called.
            is_last_name = this.opname in _LOADS and following.opname not in _ATTRIBUTE_LOADS
            if is_last_name and self._is_of_kind(this.argval):
                yield line


def _any_thread(is_busy: Callable[[FrameType], bool]) -> bool:
    return any(map(is_busy, frames.of_other_threads().values()))


class SafePoints:
    """The job cannot start another change until this thread rests, so read at once after waiting."""

    def __init__(self, pacer: Pacer) -> None:
        self._pacer = pacer
        self._wait_left: float = _GRAPH_WAIT_SECONDS
        self._setters, self._in_place = _Calls(_is_setter), _Calls(_is_in_place)
        self.gave_up = False

    def wait_for_fields(self) -> None:
        self._pacer.tick()
        while _any_thread(self._changes_fields):
            self._pacer.rest()
            self._pacer.check()

    def wait_for_graphs(self) -> bool:
        """Returns False if no such moment came."""
        self._pacer.tick()
        while _any_thread(self._changes_graphs):
            if self._wait_left <= 0:
                self.gave_up = True
                return False
            started = time.monotonic()
            self._pacer.rest()
            self._pacer.check()
            self._wait_left -= time.monotonic() - started
        return True

    def _changes_fields(self, top: FrameType) -> bool:
        """Assigning `.grad` or `.data`; or a backward pass, which sets gradients and releases saved tensors."""
        code = top.f_code
        return (
            _instruction(top) in _ASSIGNMENTS
            or (code.co_name in _BACKWARD_CALLS and "/torch/autograd/" in code.co_filename)
            or self._setters.made_by(top)
        )

    def _changes_graphs(self, top: FrameType) -> bool:
        """Also an operation in place, which gives a tensor a new `grad_fn`. Any forward pass may be in one."""
        frame: FrameType | None = top
        while frame is not None and frame.f_code.co_name not in ("_call_impl", "forward"):
            frame = frame.f_back
        return (
            frame is not None
            or _instruction(top) in _IN_PLACE
            or self._in_place.made_by(top)
            or self._changes_fields(top)
        )
