"""The places from which a job's objects are reached, the user's before the libraries'.

They are the variables of modules, classes and running functions. `walk` starts from each in turn.
"""

from __future__ import annotations

import enum
import os
import sys
import types
from typing import Any, Iterator, Tuple

from ..agent.stdlib import gc
from . import frames, objects

_MODULE_DICT = vars(types.ModuleType)["__dict__"].__get__
_STANDARD_LIBRARY = os.__file__.rpartition("/")[0]
_STORED_EXCEPTIONS = ("last_traceback", "last_value", "last_exc")
# IPython's additions to the user's namespace, which only lead to `Out` or the shell by other routes.
_IPYTHON_ALIASES = ("_oh", "get_ipython", "exit", "quit")
_NEVER_HOLDERS = ("__builtins__", "__spec__", "__loader__", "__annotations__")
# Large libraries that PyTorch imports, and whose own variables keep no tensors on a GPU.
_SKIPPED_PACKAGES = tuple(
    f"{package}."
    for package in (
        *("vramscope", "sympy", "mpmath", "numpy", "scipy", "pandas", "sklearn", "networkx", "PIL", "typing"),
        *("torch._decomp", "torch._refs", "torch._prims", "torch.onnx", "torch.masked", "torch.ao"),
    )
)
_METHODS = frozenset(
    map(id, (types.FunctionType, types.BuiltinFunctionType, property, classmethod, staticmethod))
)


class Owner(enum.IntEnum):
    USER = 0
    LIBRARY = 1
    # A library's function that is running, and whose variables go when it returns.
    LIBRARY_CALL = 2


# A name, and the table and key under which to find its value. Looking a value up only when its
# turn comes lets the job free it in the meantime.
Root = Tuple[str, Any, str]


class _Variables:
    """Those of a running function, whose frame is found anew each time and never held."""

    def __init__(self, frame: types.FrameType) -> None:
        self._identity = (id(frame), frame.f_code)

    def get(self, name: str) -> object:
        found = (frame for frame in _running_frames() if (id(frame), frame.f_code) == self._identity)
        return next((dict(frames.variables(frame)).get(name) for frame in found), None)


def _is_library(path: object) -> bool:
    return type(path) is not str or "-packages/" in path or path.startswith((_STANDARD_LIBRARY, "<frozen"))


class Roots:
    """Holds no object of the job's but its modules, and reads each root only when its turn comes."""

    def __init__(self) -> None:
        self._namespaces: dict[int, tuple[str, dict[Any, Any]]] = {}
        for name, module in sorted(sys.modules.copy().items(), key=lambda item: item[0] != "__main__"):
            if type(name) is str and id(types.ModuleType) in objects.ancestry(type(module)):
                namespace = _MODULE_DICT(module)
                self._namespaces.setdefault(id(namespace), (name, namespace))

    def root_ids(self) -> set[int]:
        """The `id`s of namespaces and frames whose variables are roots, and so named already."""
        return {*self._namespaces, id(sys.modules), *map(id, _running_frames())}

    def __iter__(self) -> Iterator[tuple[Owner, list[Root]]]:
        """The roots, a module's at a time."""
        yield Owner.USER, _locals(Owner.USER)
        libraries = []
        for name, namespace in self._namespaces.values():
            if name == "__main__" or not _is_library(namespace.get("__file__")):
                yield Owner.USER, list(_globals(name, namespace))
            else:
                libraries.append((name, namespace))
        yield Owner.USER, [(f"sys.{name}", vars(sys), name) for name in _STORED_EXCEPTIONS]
        yield Owner.LIBRARY_CALL, _locals(Owner.LIBRARY_CALL)
        shell = vars(sys.modules["builtins"]).get("get_ipython")
        if type(shell) is types.MethodType:
            yield Owner.LIBRARY, [("get_ipython()", {"": shell.__self__}, "")]
        for name, namespace in libraries:
            yield Owner.LIBRARY, list(_globals(name, namespace))


def _running_frames() -> Iterator[types.FrameType]:
    tops = frames.of_other_threads()
    while tops:
        frame: types.FrameType | None = tops.popitem()[1]
        while frame is not None:
            yield frame
            frame = frame.f_back


def _locals(owner: Owner) -> list[Root]:
    return [
        (objects.local(frame, name), _Variables(frame), name)
        for frame in _running_frames()
        if _is_library(frame.f_code.co_filename) == (owner != Owner.USER)
        for name, value in frames.variables(frame)
        if gc.is_tracked(value)
    ]


def _globals(module: str, namespace: dict[Any, Any]) -> Iterator[Root]:
    if f"{module}.".startswith(_SKIPPED_PACKAGES):
        return
    prefix = "" if module == "__main__" else f"{module}."
    passed_over: tuple[str, ...] = _NEVER_HOLDERS
    if module == "sys":
        passed_over += _STORED_EXCEPTIONS
    elif module == "__main__" and "_oh" in namespace:
        passed_over += _IPYTHON_ALIASES
    for name, value in list(namespace.items()):
        if gc.is_tracked(value) and type(name) is str and name not in passed_over:
            if issubclass(type(value), type):
                yield from _class_variables(prefix + name, value, module)
            else:
                yield prefix + name, namespace, name


def _class_variables(name: str, cls: type, module: str) -> list[Root]:
    home = objects.CLASS_DICT(cls).get("__module__")
    if type(home) is not str or home != module:
        return []
    variables = [item for item in objects.class_items(cls) if id(type(item[1])) not in _METHODS]
    return [
        (f"{name}.{attribute}", objects.CLASS_DICT(cls), attribute)
        for attribute, value in variables
        if gc.is_tracked(value) and attribute[:2] != "__"
    ]
