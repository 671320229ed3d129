"""The parts of CPython's C API that keep the agent and the job from noticing each other.

It depends on the layout of CPython's modules and built-in functions. `stdlib` and `collector` build on it.
"""

from __future__ import annotations

import _thread
import ctypes
from ctypes import c_int, c_size_t, c_void_p, py_object
from itertools import starmap
from types import BuiltinFunctionType, ModuleType
from typing import Any, Callable, Iterable, Iterator

from . import cpython
from .cpython import WORD

# The words of a `PyModuleDef` between its object header and `m_methods`. The stable ABI fixes this.
_WORDS_BEFORE_METHODS = 6
_METH_VARARGS, _METH_KEYWORDS, _METH_NOARGS, _METH_FASTCALL = 1, 2, 4, 0x80
# A `PyMethodDef` is a name, a function, flags and a docstring. From Python 3.14 a `ctypes.Structure` would
# import a module, which `vramscope attach` must not do.
_MethodDef = c_size_t * 4
_NAME, _FUNCTION, _FLAGS = range(3)
# The states of a free-threaded object whose count its owner is yet to merge with the others', and has merged.
_QUEUED, _MERGED = 2, 3
# The usual size of a main thread's stack, which Python's limits on recursion assume.
_STACK_BYTES = 8 << 20


def api(name: str, result: Any, *parameters: Any) -> Any:
    # The attributes of `ctypes.pythonapi` are shared with the job, so their types must not be set.
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_module_definition = api("PyModule_GetDef", c_void_p, py_object)
_new_function = api("PyCFunction_NewEx", py_object, c_void_p, py_object, c_void_p)
leak_reference = api("Py_IncRef", None, py_object)
thread_state = api("PyThreadState_Get", c_void_p)
add_pending_call = api("Py_AddPendingCall", c_int, c_void_p, py_object)
if cpython.HAS_MONITORING:
    # Between these, a thread counts as being inside a tool's callback, and so raises no events.
    enter_tracing = api("PyThreadState_EnterTracing", None, c_void_p)
    leave_tracing = api("PyThreadState_LeaveTracing", None, c_void_p)


def address_of(name: str) -> int:
    """That of a function of the C API."""
    return ctypes.cast(api(name, None), c_void_p).value or 0


def addresses(objects: Iterable[object]) -> memoryview:
    """The `id` of each, copied from a tuple's own memory. `id` itself would call the job's audit hooks each time."""
    listed = tuple(objects)
    return memoryview(ctypes.string_at(id(listed) + tuple.__basicsize__, len(listed) * WORD)).cast("P")


def _lasting_copy(definition: Any) -> Any:
    # A function points at its definition, and may outlive this module when the interpreter ends.
    copy = _MethodDef.from_buffer_copy(definition)
    leak_reference(copy)
    return copy


def functions_of(module: ModuleType) -> dict[str, Any]:
    """New objects for the functions that a C module was built with, whatever its attributes are now."""
    field = _module_definition(module) + object.__basicsize__ + _WORDS_BEFORE_METHODS * WORD
    table = ctypes.POINTER(_MethodDef).from_address(field)
    functions: dict[str, Any] = {}
    while (entry := table[len(functions)])[_NAME]:
        name = ctypes.string_at(entry[_NAME]).decode()
        functions[name] = _new_function(ctypes.addressof(_lasting_copy(entry)), module, None)
    return functions


def disown(item: object, whoever_made_it: bool = False) -> None:
    """For an object of the job's that our asking may have created, such as a `__dict__` or a frame.

    A free-threaded Python leaves the freeing of an object to the thread that made it, which would be late and on
    ours. This gives it to no thread, as Python does when its maker ends. No other thread may be using it.
    """
    if not cpython.IS_FREE_THREADED:
        return
    # The header has the owner, some flags with the owner's count, and the other threads' count with two flags.
    owner, shared = c_size_t.from_address(id(item)), ctypes.c_ssize_t.from_address(id(item) + 2 * WORD)
    local = ctypes.c_uint32.from_address(id(item) + WORD + 4)
    is_chosen = owner.value != 0 if whoever_made_it else owner.value == c_size_t.from_address(id(owner)).value
    if is_chosen and shared.value & _MERGED < _QUEUED:
        owner.value, local.value, shared.value = 0, 0, (shared.value + (local.value << 2)) | _MERGED


def redirect(builtin: object, target: Callable[..., object]) -> None:
    """Make a module's built-in function call `target`, through every reference that anyone has to it."""
    if type(builtin) is not BuiltinFunctionType:
        raise TypeError(f"{builtin!r} is not a built-in function")
    # A `PyCFunctionObject` has its definition, the first argument of its C function, its module's name, its
    # weak references, and a shortcut for calling it. With no shortcut, Python goes by the definition's flags.
    fields = (c_size_t * 5).from_address(id(builtin) + object.__basicsize__)
    definition, shortcut = _lasting_copy(_MethodDef.from_address(fields[0])), fields[4]
    flags = c_int.from_buffer(definition, _FLAGS * WORD)
    if flags.value in (_METH_VARARGS, _METH_NOARGS):
        # Under both conventions the second argument is a tuple or null, which is what this function takes.
        caller = "PyObject_CallObject"
    elif flags.value & ~_METH_KEYWORDS == _METH_FASTCALL:
        caller, flags.value, shortcut = "PyObject_Call", _METH_VARARGS | _METH_KEYWORDS, 0
    else:
        raise TypeError(f"{builtin!r} has an unknown calling convention")
    definition[_FUNCTION] = address_of(caller)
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
    if cpython.HAS_MONITORING:
        steps.append(map(enter_tracing, starmap(thread_state, [()])))
    steps.append(starmap(run, [()]))
    functions = functions_of(_thread)
    start = starmap(functions["start_new_thread"], [(next, (zip(*steps),))])
    set_size = functions["stack_size"]
    if not api("PyThread_get_stacksize", c_size_t)():
        next(start)
        return
    # The job has called `threading.stack_size`, perhaps with too little for us. Its setting is replaced and put
    # back within one C call, so none of its threads sees ours.
    replaced: list[int] = []
    restore = map(set_size, replaced)
    try:
        next(zip(map(replaced.append, map(set_size, [_STACK_BYTES])), start, restore))
    finally:
        next(restore, None)
