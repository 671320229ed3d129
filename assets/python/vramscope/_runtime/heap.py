"""Goes through every object that the collector tracks. It holds them all meanwhile, so it is only for a pause."""

from __future__ import annotations

from itertools import compress, repeat
from operator import is_not
from types import ModuleType
from typing import Any, Callable

from .stdlib import gc
from .work import TimeLimit, TooLargeError

# How many objects are handled at a time, inside the interpreter's own loops.
CHUNK = 1000
_FROZEN_AT_START = 1000


def visit(each_chunk: Callable[[list[Any]], object], limit: TimeLimit, most: int | None = None) -> bool:
    """Stops at the first chunk for which the function returns a true value, and returns whether there was one.

    It is not a generator, which would be among its own objects, and so keep them all if it were abandoned.
    """
    objects = gc.get_objects()
    try:
        if most is not None and len(objects) > most:
            raise TooLargeError
        while objects:
            limit.check()
            chunk = _without_modules(objects[-CHUNK:])
            del objects[-CHUNK:]
            if each_chunk(chunk):
                return True
        return False
    finally:
        objects.clear()  # Our own frames are among them, and the cycle would keep them all.


def _without_modules(objects: list[Any]) -> list[Any]:
    """A module must never be asked what it refers to. Before Python 3.12.6, `_asyncio` answers with objects that it
    has freed, and they are then freed again, which hangs or crashes the job. A module's namespace is listed too."""
    return list(compress(objects, map(is_not, map(type, objects), repeat(ModuleType))))


def is_much_frozen() -> bool:
    """Whether `gc.freeze()` hides objects from the collector. Python 3.12 starts with a few hundred frozen."""
    return bool(gc.get_freeze_count() > _FROZEN_AT_START)


def with_subclasses(*classes: type) -> list[type]:
    family = list(classes)
    for member in family:
        family += type.__subclasses__(member)
    return family
