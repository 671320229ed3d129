"""The parts of CPython's C API that keep the agent and the job from noticing each other.

It depends on the layout of CPython's modules and built-in functions. `stdlib` and `collector` build on it.
"""

from __future__ import annotations

import _thread
import ctypes
import sys
from ctypes import c_char_p, c_int, c_void_p, py_object
from itertools import starmap
from types import BuiltinFunctionType, ModuleType
from typing import Any, Callable, Iterator

_WORD = ctypes.sizeof(c_void_p)
# The words of a `PyModuleDef` between its object header and `m_methods`. The stable ABI fixes this.
_WORDS_BEFORE_METHODS = 6
_METH_VARARGS, _METH_KEYWORDS, _METH_NOARGS, _METH_FASTCALL = 1, 2, 4, 0x80


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("function", c_void_p), ("flags", c_int), ("doc", c_void_p))


def api(name: str, result: Any, *parameters: Any) -> Any:
    # The attributes of `ctypes.pythonapi` are shared with the job, so their types must not be set.
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_module_definition = api("PyModule_GetDef", c_void_p, py_object)
_new_function = api("PyCFunction_NewEx", py_object, c_void_p, py_object, c_void_p)
leak_reference = api("Py_IncRef", None, py_object)


def _lasting_copy(definition: _MethodDef) -> _MethodDef:
    # A function points at its definition, and may outlive this module when the interpreter ends.
    copy = _MethodDef.from_buffer_copy(definition)
    leak_reference(copy)
    return copy


def functions_of(module: ModuleType) -> dict[str, Any]:
    """New objects for the functions that a C module was built with, whatever its attributes are now."""
    field = _module_definition(module) + object.__basicsize__ + _WORDS_BEFORE_METHODS * _WORD
    table = ctypes.POINTER(_MethodDef).from_address(field)
    functions: dict[str, Any] = {}
    while (entry := table[len(functions)]).name:
        functions[entry.name.decode()] = _new_function(ctypes.addressof(_lasting_copy(entry)), module, None)
    return functions


def redirect(builtin: object, target: Callable[..., object]) -> None:
    """Make a module's built-in function call `target`, through every reference that anyone has to it."""
    if type(builtin) is not BuiltinFunctionType:
        raise TypeError(f"{builtin!r} is not a built-in function")
    # A `PyCFunctionObject` has its definition, the first argument of its C function, its module's name, its
    # weak references, and a shortcut for calling it. With no shortcut, Python goes by the definition's flags.
    fields = (ctypes.c_size_t * 5).from_address(id(builtin) + object.__basicsize__)
    definition, shortcut = _lasting_copy(_MethodDef.from_address(fields[0])), fields[4]
    if definition.flags in (_METH_VARARGS, _METH_NOARGS):
        # Under both conventions the second argument is a tuple or null, which is what this function takes.
        caller = "PyObject_CallObject"
    elif definition.flags & ~_METH_KEYWORDS == _METH_FASTCALL:
        caller, definition.flags, shortcut = "PyObject_Call", _METH_VARARGS | _METH_KEYWORDS, 0
    else:
        raise TypeError(f"{builtin!r} has an unknown calling convention")
    definition.function = ctypes.cast(api(caller, None), c_void_p).value
    # As long as the first argument is a module, the function prints and pickles as it did.
    callee = type("module", (ModuleType,), {"__call__": staticmethod(target)})(builtin.__module__)
    leak_reference(callee)
    # In one step, because a thread may call it meanwhile.
    fields[:] = [ctypes.addressof(definition), id(callee), fields[2], fields[3], shortcut]


def start_untraced_thread(run: Callable[[], None]) -> None:
    """Start a thread that neither `threading` nor any profiler, debugger or coverage tool knows of.

    From Python 3.12 those tools hear of every thread, except one that is inside a tool's callback.
    The thread is marked as such by iterators, because even one Python frame would be reported.
    """
    steps: list[Iterator[object]] = []
    if sys.version_info >= (3, 12):
        state = starmap(api("PyThreadState_Get", c_void_p), [()])
        steps.append(map(api("PyThreadState_EnterTracing", None, c_void_p), state))
    steps.append(starmap(run, [()]))
    functions_of(_thread)["start_new_thread"](next, (zip(*steps),))
