"""Imports the agent from memory and starts it, in a job that is already running. `inject.py` calls `load`.

No file is read or written for the agent's own modules, so the job's user and file system do not matter. The
monitor knows the answers "exiting", "no framework" and "forbidden by …", and shows any other as it is.
"""

from __future__ import annotations

import _thread
import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Callable

# How long an exit or a fork waits for the load.
_WAIT_SECONDS = 10


class _Importer:
    def __init__(self, files: dict[str, str]) -> None:
        self._files = files
        self._get_pid = os.getpid
        self._pid = self._get_pid()
        # Held by whichever thread is loading: a monitor's, or the agent's.
        self.lock = _thread.allocate_lock()

    def _path(self, name: str) -> str | None:
        stem = name.replace(".", "/")
        return next((path for path in (f"{stem}/__init__.py", f"{stem}.py") if path in self._files), None)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        found = self._path(name)
        if found is None:
            return None
        is_package = found.endswith("/__init__.py")
        spec: ModuleSpec = sys.modules["_frozen_importlib"].ModuleSpec(name, self, is_package=is_package)
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        path = str(self._path(module.__name__))
        module.__file__ = f"<vramscope>/{path}"
        exec(compile(self._files[path], module.__file__, "exec", dont_inherit=True), vars(module))

    def wait(self) -> None:
        """A child that was forked during the load would inherit our import locks, held for ever."""
        if self._pid == self._get_pid() and self.lock.acquire(timeout=_WAIT_SECONDS):
            self.lock.release()

    def at_exit(self) -> None:
        """A job that began to exit during the load would not run the agent's own exit handler."""
        self.wait()
        getattr(sys.modules.get("vramscope.agent.service"), "stop", int)()


def _forbidden_by() -> str | None:
    """The monitor has checked the variables that the job started with. These are the ones it has now."""
    if os.environ.get("VRAMSCOPE_ATTACH") == "0":
        return "VRAMSCOPE_ATTACH=0"
    if os.environ.get("PYTHON_DISABLE_REMOTE_DEBUG"):
        return "PYTHON_DISABLE_REMOTE_DEBUG"
    if {"disable-remote-debug", "disable_remote_debug"} & set(sys._xoptions):
        return "-X disable-remote-debug"
    return None


def _is_exiting() -> bool:
    """A script that has ended may still wait days for its threads, so that alone is not an exit."""
    threading = sys.modules.get("threading")
    if threading is None:
        return False
    main = threading.main_thread()
    has_ended = getattr(threading, "_SHUTTING_DOWN", False) or getattr(main, "_is_stopped", False)
    return has_ended and all(thread.daemon or thread is main for thread in threading.enumerate())


def _can_start_threads() -> bool:
    is_strict = (3, 12, 0) <= sys.version_info[:3] < (3, 12, 3)
    return not (is_strict and getattr(sys.modules.get("threading"), "_SHUTTING_DOWN", False))


def load(files: dict[str, str], enable_collector: list[Callable[[], None]]) -> str:
    """The collector is off. `enable_collector` has what turns it on, unless the job itself had it off."""
    if setting := _forbidden_by():
        return f"forbidden by {setting}"
    if _is_exiting():
        return "exiting"
    if not _can_start_threads():
        return "its script has ended, after which Python 3.12 before 3.12.3 allows no new thread"
    # Two monitors may be here at once. Both use the first one's importer, and take turns.
    ours: Any = type(sys)(__name__)
    ours.importer = _Importer(files)
    importer = sys.modules.setdefault(__name__, ours).importer
    with importer.lock:
        if "vramscope" in sys.modules and importer not in sys.meta_path:
            return _use_the_jobs_copy()
        if importer not in sys.meta_path:
            atexit.register(importer.at_exit)
            os.register_at_fork(before=importer.wait)
            sys.meta_path.insert(0, importer)
        return _start(enable_collector, importer)


def _use_the_jobs_copy() -> str:
    """Two copies would each take over the collector's settings, and could each start an agent."""
    if not any(name.startswith("vramscope.") for name in sys.modules.copy()):
        return "the job has a module of its own that is named vramscope"
    sys.modules["vramscope"].attach()
    return ""


def _start(enable_collector: list[Callable[[], None]], importer: _Importer) -> str:
    from vramscope.agent import collector

    # From here on the collector is kept off this thread in a way that the job cannot see.
    collector.pause()
    try:
        while enable_collector:
            enable_collector.pop()()
        from vramscope.agent import service
        from vramscope.frameworks import watch

        service.late_imports = importer.lock
        watch.watch_running_job()
        return "" if service.is_started() else watch.failure or "no framework"
    finally:
        collector.resume()
