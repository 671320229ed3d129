"""Keeps the GIL on this thread across Python code, including a job's audit hooks, which run on any thread.

A thread asks for the GIL only after it has waited for one switch interval. The interval is raised just as we
take the GIL, and put back before we release it, so no thread of the job sees it changed.
"""

from __future__ import annotations

import contextlib
from typing import Iterator

from .atomic import lazily
from .stdlib import sys, time

# Should we lose the GIL after all, a thread that is waiting for it would wait this long. So it is short by default.
_BRIEF_SECONDS = 0.1


@contextlib.contextmanager
def kept(seconds: float = _BRIEF_SECONDS, after_sleeping: float = 0) -> Iterator[None]:
    """The sleep lets those that were waiting already have their turn. A call that blocks still releases it."""
    found: list[float] = []
    try:
        steps = (
            lazily(time.sleep, after_sleeping),
            map(found.append, lazily(sys.getswitchinterval)),
            lazily(sys.setswitchinterval, seconds),
        )
        next(zip(*steps))
        yield
    finally:
        if found and abs(sys.getswitchinterval() - seconds) < 2e-6:
            # Python rounds down to a microsecond.
            sys.setswitchinterval(found[0] + 5e-7)
