"""Keeps the agent from starting in a job that could be harmed by it.

`vramscope attach` makes its own checks from outside, before it touches the job. These serve every way of attaching.
"""

from __future__ import annotations

from ..frameworks.adapter import RefusedError
from .stdlib import posix

# The agent keeps four. `limits.rs` has the same figure.
_SPARE_DESCRIPTORS = 32


def check() -> None:
    # Listing them takes one.
    spare = posix.sysconf("SC_OPEN_MAX") - len(posix.listdir("/proc/self/fd")) + 1
    if spare < _SPARE_DESCRIPTORS:
        raise RefusedError(f"the job has only {spare} file descriptors to spare")
