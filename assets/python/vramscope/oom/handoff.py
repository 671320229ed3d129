"""The observer that PyTorch calls on running out of memory. It holds that thread while the agent's works.

No Python frame runs on the failing thread. One would be listed by the job's profiler, compiled by
`torch.compile` and counted against the recursion limit, and the job's signal handlers would run inside it
and have their exceptions take the error's place. So the observer is a class whose `__init__` and `__del__`
are built-in functions: calling it stores the arguments, and dropping the result advances a chain of iterators.
"""

from __future__ import annotations

import contextlib
import ctypes
from ctypes import c_int, c_longlong, c_void_p
from functools import partial
from itertools import repeat, starmap
from typing import Any, Callable, Iterator, NamedTuple

from ..agent import capi
from ..agent.stdlib import struct, thread

# The longest that a thread is held, in microseconds. Only a hung disk or driver takes so long.
_TIMEOUT_US = 15_000_000
_FOR_EVER = -1
_ARGUMENTS = "4q"


def _lock_call(name: str, result: Any, *parameters: Any) -> Any:
    # These give up the interpreter's lock, and unlike a `threading.Lock` they run no signal handler.
    return ctypes.CFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_new_lock = _lock_call("PyThread_allocate_lock", c_void_p)
_acquire = _lock_call("PyThread_acquire_lock_timed", c_int, c_void_p, c_longlong, c_int)
_release = _lock_call("PyThread_release_lock", None, c_void_p)


class Call(NamedTuple):
    """The observer's arguments, in PyTorch's order, and the thread that it holds."""

    ordinal: int
    requested: int
    # The most that the allocator may take: the whole GPU, unless a memory fraction is set.
    allowed: int
    free: int
    thread: int


def _each(function: Callable[..., object], *arguments: object) -> Iterator[object]:
    return starmap(function, repeat(arguments))


class Handoff:
    """Threads that fail together take turns. Advancing `rings` wakes the agent."""

    def __init__(self, rings: Iterator[object]) -> None:
        arguments, turn = bytearray(struct.calcsize(_ARGUMENTS)), _new_lock()
        self._done = _new_lock()
        self._waiting: list[Any] = []
        self._served: object = None
        # Whether the last wait was answered. After a timeout, nobody waits until the agent is back.
        self._is_answering = [1]
        self._timeouts = [0, _TIMEOUT_US]
        arrivals = zip(
            _each(struct.unpack, _ARGUMENTS, arguments),
            _each(thread.get_ident),
            _each(_acquire, turn, _FOR_EVER, 0),
            # Takes up an answer that came too late for the thread before.
            _each(_acquire, self._done, 0, 0),
        )
        timeouts = map(self._timeouts.__getitem__, map(self._is_answering.__getitem__, repeat(0)))
        steps = zip(
            map(self._waiting.append, arrivals),
            rings,
            map(
                self._is_answering.__setitem__,
                repeat(0),
                map(_acquire, repeat(self._done), timeouts, repeat(0)),
            ),
            _each(self._waiting.clear),
            _each(_release, turn),
        )
        methods: dict[str, Any] = {
            "__init__": partial(struct.pack_into, _ARGUMENTS, arguments, 0),
            "__del__": steps.__next__,
        }
        self.observer: Callable[[int, int, int, int], object] = type(
            "Observer", (), {name: staticmethod(method) for name, method in methods.items()}
        )
        # An allocation can fail while the interpreter is being taken apart.
        capi.leak_reference(self.observer)

    @contextlib.contextmanager
    def held(self) -> Iterator[Call | None]:
        """For the agent's thread: the call that is waiting, if any. Its thread goes on at the end."""
        self._is_answering[0] = 1
        arrival = next(iter(self._waiting), None)
        if arrival is None or arrival is self._served:
            yield None
            return
        self._served = arrival
        try:
            yield Call._make((*arrival[0], arrival[1]))
        finally:
            if any(each is arrival for each in self._waiting):
                # To release a lock that is free is a fatal error.
                _acquire(self._done, 0, 0)
                _release(self._done)

    def close(self) -> None:
        """The agent has stopped, so no thread is held from now on."""
        with self.held():
            self._timeouts[1] = 0
