"""The agent's one thread: it publishes the adapters' figures and serves the mailbox.

`watch` starts it when the job first uses CUDA. It serves one request at a time, through
`requests`. That and the out-of-memory recorder are most of the code, and figures need neither.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
from functools import partial
from typing import TYPE_CHECKING, Any, ContextManager

from .. import native
from .._runtime import capi, collector, log
from .._runtime.stdlib import atexit, posix, signal, thread, time
from .._runtime.work import RefusedError
from ..channel import EMPTY_CACHE, PREDICT, WHILE_LOCKED, Channel, Doorbell, Request
from ..frameworks import driver, fork_lock, registry
from ..frameworks.base import Adapter, Pool
from .history import History

if TYPE_CHECKING:
    from ..oom.recorder import Recorder
    from .requests import Requests
    from .whole_run import WholeRun

# As a rule all code is imported on the job's thread, since an import runs the job's import hooks. `vramscope attach`
# has no such thread, and must compile every file, so there the figures come first and the rest is loaded later.
# This module's `__import__` is then a method of the private importer of `loader.py`.
_IS_LOADED_PRIVATELY = "is_vramscopes" in vars(type(getattr(__import__, "__self__", None)))
# The agent keeps four. `limits.rs` has the same figure, for the check that `vramscope attach` makes from outside.
_SPARE_DESCRIPTORS = 32
# The kernel sends these to the thread at fault. Were they blocked, it would skip the job's crash handler.
_FAULTS = {getattr(_signal, f"SIG{name}") for name in ("ABRT", "BUS", "FPE", "ILL", "SEGV", "SYS", "TRAP")}
# How often an unwatched job publishes, which is also how finely it sees its floor.
_TICK_SECONDS = 0.25
# The same for a job whose peak is being followed.
_PROFILING_SECONDS = 0.05
# How often a long request checks that its requester is still there.
_REQUESTER_CHECK_SECONDS = 0.05


class _Requester:
    """The monitor behind a request. It may be interrupted or killed, or stop waiting."""

    def __init__(self, channel: Channel, request: Request) -> None:
        self._channel, self._request = channel, request
        self._holds_lock = bool(request.flags & WHILE_LOCKED)
        self._next_check = 0.0
        self._has_left = False

    def has_left(self) -> bool:
        if not self._has_left and time.monotonic() >= self._next_check:
            is_dead = self._holds_lock and not self._channel.is_locked()
            self._has_left = is_dead or self._channel.request() != self._request
            self._next_check = time.monotonic() + _REQUESTER_CHECK_SECONDS
        return self._has_left


class _Agent:
    def __init__(self) -> None:
        self.pid = posix.getpid()
        # Listing them takes one.
        spare = posix.sysconf("SC_OPEN_MAX") - len(posix.listdir("/proc/self/fd")) + 1
        if spare < _SPARE_DESCRIPTORS:
            raise RefusedError(f"the job has only {spare} file descriptors to spare")
        self._doorbell = Doorbell()
        try:
            self._channel = Channel(self._doorbell)
        except BaseException:
            self._doorbell.close()
            raise
        self._history = History()
        self._adapters: list[Adapter] = []
        self._added: set[str] = set()
        self._fault: str | None = None
        self._served: int | None = None
        self._next_tick = 0.0
        self.has_thread = False
        self._stopping = self._has_failed = False
        self._running = thread.allocate_lock()
        self._recorder: Recorder | None = None
        self._requests: Requests | None = None
        self._whole_run: WholeRun | None = None

    def complete(self) -> Requests:
        """Imports the rest of the code, and starts to listen for out-of-memory errors. Hold `_starting`."""
        from ..oom.recorder import Recorder
        from . import whole_run
        from .requests import Requests

        self._requests = Requests(self._adapters)
        if whole_run.is_wanted():
            self._whole_run = whole_run.WholeRun(self._every_pool, self._rest, self._doorbell.ring)
        self._recorder = Recorder(self._doorbell.rings(), self._every_pool, lambda: self._publish(False))
        if self._whole_run:
            self._recorder.endings.follow_os_exit(self._finish_run)
        for adapter in self._adapters:
            self._observe_errors(adapter)
        return self._requests

    def _observe_errors(self, adapter: Adapter) -> None:
        if self._recorder:
            # A job that has plugged in an allocator of its own is refused, and loses only the reports.
            with contextlib.suppress(RuntimeError):
                adapter.observe_errors(self._recorder.handoff.observer)

    def add(self, framework: str) -> None:
        if framework in self._added:
            return
        self._added.add(framework)
        try:
            adapter = registry.adapter(framework)
            self._adapters.append(adapter)
            self._observe_errors(adapter)
        except Exception as error:
            log.failure(f"follow {framework}", error)
            self._fault = _describe(error)

    def start(self) -> None:
        atexit.register(self.stop)
        posix.register_at_fork(after_in_child=self._doorbell.close)
        capi.start_untraced_thread(self._run)
        self.has_thread = True

    def stop(self) -> None:
        # A thread that is inside the framework's C++ when the interpreter ends aborts the process.
        with contextlib.suppress(KeyboardInterrupt, SystemExit), log.Attempt("stop the agent"):
            if self.pid == posix.getpid() and not self._stopping:
                if self._recorder:
                    self._recorder.endings.at_exit()
                self._finish_run()
                self._stopping = True
                self._doorbell.ring()
                self._running.acquire(timeout=fork_lock.TIMEOUT_SECONDS)

    def _finish_run(self) -> None:
        if self._whole_run and self.has_thread and not self._has_failed:
            self._whole_run.finish()

    def _run(self) -> None:
        collector.pause()
        with self._running:
            try:
                # Signals sent to the process must reach the job's threads, as they would without us.
                signal.pthread_sigmask(_signal.SIG_SETMASK, signal.valid_signals() - _FAULTS)
                driver.relax_capture_mode()
                self._publish(watched=False)
                requests = self._requests or self._complete_late()
                if requests:
                    requests.serve_on_this_thread()
                while requests and not self._stopping:
                    self._serve(requests)
                    if self._whole_run:
                        self._whole_run.tick()
                    seconds = _PROFILING_SECONDS if self._whole_run else _TICK_SECONDS
                    # The last round publishes what the job holds as it begins to exit.
                    self._publish(watched=self._wait(seconds) and not self._stopping)
                if self._recorder:
                    self._recorder.save()
            except BaseException as error:
                self._has_failed = True
                log.failure("keep the agent running", error)
                self._channel.publish([], _describe(error))
            finally:
                if self._recorder:
                    self._recorder.handoff.close()
                collector.resume()

    def _complete_late(self) -> Requests | None:
        """The monitor that attached the job is about to ring, and is answered first."""
        self._rest(_TICK_SECONDS)
        with _import_lock(), _starting:
            return None if self._stopping else self.complete()

    def _wait(self, seconds: float) -> bool:
        """Sleeps, and attends to a thread that has run out of memory. Returns whether a monitor rang."""
        has_rung = self._doorbell.wait(seconds)
        return not (self._recorder and self._recorder.serve()) and has_rung

    def _every_pool(self) -> list[Pool]:
        return [pool for adapter in self._adapters for pool in adapter.pools_for_report()]

    def _publish(self, watched: bool) -> None:
        pools: list[Pool] = []
        fault = self._fault
        for adapter in self._adapters:
            try:
                pools += adapter.pools(watched)
            except Exception as error:
                log.failure("read an allocator's figures", error)
                fault = _describe(error)
        if self._recorder:
            self._recorder.peaks.note(pools)
        now = time.monotonic()
        self._next_tick = now + _TICK_SECONDS
        sections = self._history.sections(pools, int(now * 1000))
        self._channel.publish([*sections, self._recorder.section if self._recorder else b""], fault)

    def _rest(self, seconds: float) -> None:
        """A pause in a long request, which keeps the figures as fresh as they are between requests."""
        watched = self._wait(seconds)
        if watched or time.monotonic() >= self._next_tick:
            self._publish(watched)

    def _serve(self, requests: Requests) -> None:
        # A request that came during another has had its ring answered already.
        while (request := self._channel.request()) and request.id != self._served and not self._stopping:
            self._served = request.id
            requester = _Requester(self._channel, request)
            if time.time() > request.deadline or requester.has_left():
                continue
            work = "waiting for the GPU" if request.ask in (PREDICT, EMPTY_CACHE) else "walking its objects"
            self._channel.reply(request, {"working": work})
            try:
                answer = requests.answer(request, partial(self._rest_for, requester))
                self._publish(watched=False)
                self._channel.reply(request, answer)
            except Exception as error:
                log.failure(f"serve request {request.ask}", error)
                self._channel.reply(request, {"error": _describe(error)})

    def _rest_for(self, requester: _Requester, seconds: float) -> None:
        self._rest(seconds)
        if self._stopping:
            raise RefusedError("the job is exiting")
        if requester.has_left():
            raise RefusedError("the request was withdrawn")


def _import_lock() -> ContextManager[object]:
    """It is taken before `_starting`, whose holder may import. A fork gets a new one."""
    importer: Any = getattr(__import__, "__self__", None)
    return importer.lock if _IS_LOADED_PRIVATELY else contextlib.nullcontext()


def _describe(error: BaseException) -> str:
    return str(error) if isinstance(error, RefusedError) else f"{type(error).__name__}: {error}"


_agent: _Agent | None = None
_starting = thread.allocate_lock()


def add(framework: str) -> None:
    """Publish the figures of the framework of that name, starting the agent if need be."""
    global _agent
    with _import_lock(), _starting:
        if _agent is None:
            _agent = _Agent()
            if not _IS_LOADED_PRIVATELY:
                native.load()
                _agent.complete()
            _agent.add(framework)
            _agent.start()
        elif _agent.pid == posix.getpid():
            _agent.add(framework)


def is_started() -> bool:
    return _agent is not None and _agent.has_thread


def stop() -> None:
    if _agent is not None:
        _agent.stop()
