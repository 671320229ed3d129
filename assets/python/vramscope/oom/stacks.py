"""Finds the lines on which an error happened, and which part of a training step that was.

The frames are other threads', which are held meanwhile. None may be kept, since it would keep its tensors.
"""

from __future__ import annotations

from types import FrameType, TracebackType
from typing import Any, Dict, List

from ..agent.stdlib import sys
from ..holders import roots
from ..holders.frames import outwards

# Innermost first.
Stack = List[Dict[str, Any]]

_THREAD_STARTS = ("<module>", "_run_module_as_main", "_bootstrap")
_MOST_FRAMES = 48
_MOST_CHARACTERS = 256


def is_library(path: str) -> bool:
    # PyTorch may be installed from its own checkout.
    return roots.is_library(path) or "/torch/" in path


def frames_of(thread: int) -> list[FrameType]:
    """Innermost first. Autograd's own thread is continued by the one that waits for it in `backward`."""
    tops = sys._current_frames()
    frames = list(outwards(tops.pop(thread, None)))
    if not frames or frames[-1].f_code.co_name not in _THREAD_STARTS:
        callers = [top for top in tops.values() if _is_backward(top)]
        # With several, there is no telling whose pass it was.
        frames += outwards(callers[0]) if len(callers) == 1 else []
    # This frame is among them, and the cycle would keep them all until a collection.
    tops.clear()
    return frames


def lines_of(traceback: TracebackType | None) -> list[tuple[FrameType, int]]:
    """A finished frame has moved on from the line that raised, which only the traceback remembers."""
    lines = []
    while traceback is not None:
        lines.append((traceback.tb_frame, traceback.tb_lineno))
        traceback = traceback.tb_next
    return lines[::-1]


def _is_backward(frame: FrameType) -> bool:
    code = frame.f_code
    return "/torch/autograd/" in code.co_filename and code.co_name in (
        "backward",
        "grad",
        "_engine_run_backward",
    )


def phase(frames: list[FrameType]) -> str | None:
    if any(map(_is_backward, frames)):
        return "backward"
    if any(frame.f_code.co_name == "_call_impl" for frame in frames):
        return "forward"
    return "optimizer" if any("/torch/optim/" in frame.f_code.co_filename for frame in frames) else None


def describe(lines: list[tuple[FrameType, int]]) -> dict[str, Any]:
    """The report's `stack`, `phase` and `place`, which is the innermost line of the user's own."""
    stack: Stack = [
        {
            "file": frame.f_code.co_filename[-_MOST_CHARACTERS:],
            "line": line or 0,
            "function": frame.f_code.co_name[:_MOST_CHARACTERS],
        }
        for frame, line in lines
    ]
    place = next((each for each in stack if not is_library(each["file"])), stack[0] if stack else None)
    if len(stack) > _MOST_FRAMES:
        # A deep model's middle frames repeat, and the user's are at the two ends.
        del stack[_MOST_FRAMES // 2 : -_MOST_FRAMES // 2]
    return {"stack": stack, "place": place, "phase": phase([frame for frame, _ in lines])}
