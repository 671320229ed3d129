"""Installed by `vramscope hook install` as `_vramscope_hook/__init__.py`, beside a copy of the agent.

Every Python of the environment starts here, so the agent is left unread until a framework is imported.
The text of `vramscope/frameworks/__init__.py` is put in front of this, for its `FRAMEWORKS`.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

    from vramscope.frameworks import FRAMEWORKS

_awaited = set(FRAMEWORKS)
# Python has yet to put the script's directory in front of this entry.
_first_entry = sys.path[0]


def _find_agent(path: "list[str]") -> "ModuleSpec | None":
    from importlib.machinery import PathFinder

    # The copy comes last, so that it never hides a package that pip installed.
    return PathFinder.find_spec("vramscope", [*path, os.path.dirname(__file__)])


def _attach() -> None:
    _awaited.clear()
    if os.environ.get("VRAMSCOPE_ATTACH") == "0":
        return
    try:
        if "vramscope" not in sys.modules:
            # A script of the job's that happens to have this name must not be run.
            start = sys.path.index(_first_entry) if _first_entry in sys.path else 0
            _load(_find_agent(sys.path[start:]))
        sys.modules["vramscope"].attach()
    except Exception as error:
        # A job must start whatever is wrong with its monitor.
        if "vramscope._runtime.log" in sys.modules:
            sys.modules["vramscope._runtime.log"].failure("attach", error)


def _load(spec: "ModuleSpec | None") -> None:
    from importlib.util import module_from_spec

    if spec is not None and spec.loader is not None:
        module = sys.modules[spec.name] = module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[spec.name]
            raise


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name == "vramscope":
            return _find_agent(sys.path)
        if name not in _awaited:
            return None
        from importlib.util import find_spec

        _attach()
        # From the top, because the agent's own finder has just gone in front of this one.
        return find_spec(name)


sys.meta_path.insert(0, _Finder())
if not _awaited.isdisjoint(sys.modules):
    _attach()
