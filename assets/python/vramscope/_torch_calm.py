"""Waits for moments at which a tensor's C++ fields can be read.

PyTorch lets go of the interpreter's lock in the middle of changing them, which is just when this
thread gets to run. Reading `p.grad` while another thread is inside `p.grad = None` crashes the job.
"""

from __future__ import annotations

import dis
import time
from types import FrameType
from typing import Callable

from . import _frames
from ._pacer import Pacer

_ASSIGNMENTS = {dis.opmap["STORE_ATTR"], dis.opmap["DELETE_ATTR"]}
_IN_PLACE = {
    code
    for name, code in dis.opmap.items()
    if name.startswith("INPLACE_") or name in ("BINARY_OP", "STORE_SUBSCR")
}
_BACKWARD_CALLS = ("_engine_run_backward", "backward", "grad")
# In all, for one walk. A server may always be in a forward pass.
_PATIENCE_SECONDS = 2


def _instruction(frame: FrameType) -> int:
    return frame.f_code.co_code[max(frame.f_lasti, 0)]


def _changes_fields(top: FrameType) -> bool:
    """Assigning `.grad` or `.data`; or a backward pass, which sets gradients and releases saved tensors."""
    code = top.f_code
    return _instruction(top) in _ASSIGNMENTS or (
        code.co_name in _BACKWARD_CALLS and "/torch/autograd/" in code.co_filename
    )


def _changes_graphs(top: FrameType) -> bool:
    """Also an operation in place, which gives a tensor a new `grad_fn`. Any forward pass may be in one."""
    frame: FrameType | None = top
    while frame is not None and frame.f_code.co_name not in ("_call_impl", "forward"):
        frame = frame.f_back
    return frame is not None or _instruction(top) in _IN_PLACE or _changes_fields(top)


def _any_thread(is_busy: Callable[[FrameType], bool]) -> bool:
    return any(map(is_busy, _frames.of_other_threads().values()))


class Calm:
    """The job cannot start another change until this thread rests, so read at once after waiting."""

    def __init__(self, pacer: Pacer) -> None:
        self._pacer = pacer
        self._patience: float = _PATIENCE_SECONDS
        self.gave_up = False

    def for_fields(self) -> None:
        self._pacer.tick()
        while _any_thread(_changes_fields):
            self._pacer.rest()
            self._pacer.check()

    def for_graphs(self) -> bool:
        """Returns False if no such moment came."""
        self._pacer.tick()
        while _any_thread(_changes_graphs):
            if self._patience <= 0:
                self.gave_up = True
                return False
            started = time.monotonic()
            self._pacer.rest()
            self._pacer.check()
            self._patience -= time.monotonic() - started
        return True
