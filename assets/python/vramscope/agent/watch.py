"""Waits for a framework to initialise CUDA, and only then loads the rest of the agent.

This runs at the start of every attached Python, so it imports nothing that is not loaded already.
"""

import os
import sys
from posix import O_CLOEXEC, O_RDONLY, close, read
from posix import open as open_descriptor

from .. import magic
from .._runtime import log
from ..frameworks import FRAMEWORKS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Callable, Sequence

# Set by `vramscope run --allocator`: the library that is to replace PyTorch's allocator.
_allocator_path = os.environ.get("VRAMSCOPE_ALLOCATOR")
# Why the agent could not be started, for `vramscope attach` to show.
failure: "str | None" = None


def _seccomp_state() -> "list[bytes]":
    """This thread's mode and its number of filters, or nothing if they cannot be read."""
    try:
        status = open_descriptor("/proc/thread-self/status", O_RDONLY | O_CLOEXEC)
    except OSError:
        return []
    try:
        return [line for line in read(status, 1 << 16).split(b"\n") if line.startswith(b"Seccomp")]
    finally:
        close(status)


_seccomp_at_start = _seccomp_state()


def _start(framework: str) -> None:
    global failure
    try:
        if _seccomp_at_start and _seccomp_state() not in (_seccomp_at_start, []):
            raise PermissionError(
                "the job has added a seccomp filter, which could kill it for the agent's calls"
            )
        from . import service

        service.add(framework)
    except Exception as error:
        # With no channel there is nowhere to report to. The monitor says "not attached".
        log.failure("start the agent", error)
        failure = f"{type(error).__name__}: {error}"


def _awaiting(name: str) -> "Callable[[Any], None]":
    def await_first_use(module: "Any") -> None:
        ours = __import__(f"vramscope.frameworks.{name}", fromlist=["on_first_use"])
        ours.on_first_use(module, lambda: _start(name))

    return await_first_use


def _swap_allocator(torch: "Any") -> None:
    try:
        from ..frameworks.torch import swap

        swap.swap(torch, str(_allocator_path))
    except Exception as error:
        # The user asked for this, so the job must not go on without it, even on a second import.
        _awaited["torch"] = _swap_allocator
        message = f"vramscope: cannot replace PyTorch's allocator: {error}; run without --allocator"
        print(message, file=sys.stderr)
        raise SystemExit(1) from error


# What is to be called with each module, once the job has imported it.
_awaited = {module: _awaiting(name) for name, module in FRAMEWORKS.items()}
_awaited[magic.SHELL_MODULE] = magic.register_when_started
if _allocator_path:
    _awaited["torch"] = _swap_allocator


def _imported(name: str) -> None:
    # A framework that we do not understand is left alone.
    with log.Attempt(f"watch {name}"):
        _awaited.pop(name)(sys.modules[name])


class _ImportWatcher:
    """A finder that finds nothing itself, and calls `_imported` after an awaited module has run."""

    def __init__(self) -> None:
        # A finder that we ask may ask all the others in its turn, and so ask us again.
        self._finding: set[str] = set()

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in _awaited or name in self._finding:
            return None
        self._finding.add(name)
        try:
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                if spec is not None:
                    _call_back_after(spec.loader, name)
                    return spec
            return None
        finally:
            self._finding.discard(name)


def _call_back_after(loader: "Any", name: str) -> None:
    # The loader keeps its identity and type: `inspect` and `importlib.resources` depend on both.
    def exec_module(module: "ModuleType") -> None:
        original(module)
        if module.__name__ == name:
            loader.exec_module = original
            _imported(name)

    try:
        original = loader.exec_module
        loader.exec_module = exec_module
    except AttributeError:
        pass


_watcher = _ImportWatcher()


def watch(place: int = 0) -> None:
    for name in [name for name in _awaited if name in sys.modules]:
        _imported(name)
    if _awaited and _watcher not in sys.meta_path:
        sys.meta_path.insert(place, _watcher)


def watch_running_job() -> None:
    """For `vramscope attach`. It is too late to replace the allocator, whatever the job has inherited."""
    _awaited.pop("torch", None)
    # Behind the job's own import hooks, which it may take off again by their place.
    watch(sys.meta_path.index(sys.modules["_frozen_importlib"].BuiltinImporter))
