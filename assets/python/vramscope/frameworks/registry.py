"""Every framework of `FRAMEWORKS`, by name. The layers above know the frameworks only through this."""

from __future__ import annotations

import sys

from . import FRAMEWORKS
from .base import Adapter, Framework

ALL: dict[str, Framework] = {
    name: __import__(f"{__package__}.{name}", fromlist=["describe"]).describe() for name in FRAMEWORKS
}


def register(name: str, framework: Framework) -> None:
    """Puts another description in the place of one of `FRAMEWORKS`."""
    ALL[name] = framework


def imported() -> dict[str, Framework]:
    return {name: each for name, each in ALL.items() if sys.modules.get(FRAMEWORKS[name]) is not None}


def adapter(name: str) -> Adapter:
    return _announced(ALL[name].adapter())


def own_caches() -> list[Adapter]:
    """Those that are first made here assume the worst of what the process did earlier, as a late agent's do."""
    return [_announced(cache) for each in imported().values() if (cache := each.own_cache())]


def _announced(new: Adapter) -> Adapter:
    for each in imported().values() if new.is_late else ():
        each.note_late_start()
    return new


def release_remedy() -> str:
    return f"call {' or '.join(filter(None, (each.release_call for each in ALL.values())))} in the job itself"
