"""The agent's one thread: it publishes the adapters' figures and serves the mailbox."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import importlib
import os
import signal
import time

from . import _channel, _driver, _emptying, _gc, _release
from ._adapter import Adapter, Pool, RefusedError
from ._ledger import Ledger

# How often an unwatched job publishes, which is also how finely it sees its floor.
_TICK_SECONDS = 0.25


class _Agent:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self._doorbell = _channel.Doorbell()
        self._channel = _channel.Channel(self._doorbell)
        self._ledger = Ledger()
        self._adapters: list[Adapter] = []
        self._added: set[str] = set()
        self._fault: str | None = None
        self._served: int | None = None
        self._stopping = False
        self._running = _thread.allocate_lock()

    def add(self, adapter: str) -> None:
        if adapter in self._added:
            return
        self._added.add(adapter)
        try:
            self._adapters.append(importlib.import_module(f"{__package__}.{adapter}").Adapter())
        except Exception as error:
            self._fault = _describe(error)

    def start(self) -> None:
        atexit.register(self._stop)
        os.register_at_fork(after_in_child=self._doorbell.close)
        # Not a `threading.Thread`: some jobs join every thread that `threading` lists.
        _thread.start_new_thread(self._run, (_thread.get_native_id(),))

    def _stop(self) -> None:
        # A thread that is inside the framework's C++ when the interpreter ends aborts the process.
        with contextlib.suppress(BaseException):
            if self.pid == os.getpid():
                self._stopping = True
                self._doorbell.ring()
                self._running.acquire(timeout=_release.PATIENCE_SECONDS)

    def _run(self, starter: int) -> None:
        with self._running:
            try:
                _gc.pause()
                if _thread.get_native_id() == starter:
                    raise RefusedError("the job has replaced threads with green threads")
                # Signals sent to the process must reach the job's threads, as they would without us.
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
                _driver.relax_capture_mode()
                watched = False
                while not self._stopping:
                    self._publish(watched)
                    self._serve()
                    watched = self._doorbell.wait(_TICK_SECONDS)
            except BaseException as error:
                self._channel.publish([], _describe(error))
            finally:
                _gc.resume()

    def _publish(self, watched: bool) -> None:
        pools: list[Pool] = []
        fault = self._fault
        for adapter in self._adapters:
            try:
                pools += adapter.pools(watched)
            except Exception as error:
                fault = _describe(error)
        self._channel.publish(self._ledger.sections(pools, int(time.monotonic() * 1000)), fault)

    def _serve(self) -> None:
        request = self._channel.request()
        if request is None or request.id == self._served:
            return
        self._served = request.id
        if time.time() > request.deadline:
            return
        work = "walking its objects" if request.ask == _channel.HOLDERS else "waiting for the GPU"
        self._channel.reply(request, {"working": work})
        try:
            answer = self._answer(request)
            self._publish(watched=False)
            self._channel.reply(request, answer)
        except Exception as error:
            self._channel.reply(request, {"error": _describe(error)})

    def _answer(self, request: _channel.Request) -> dict[str, object]:
        if request.ask == _channel.PREDICT:
            return _emptying.predict(self._adapters)
        if request.ask == _channel.EMPTY_CACHE:
            return _emptying.empty(self._adapters, request.deadline)
        if request.ask == _channel.HOLDERS:
            return self._holders(request)
        raise RefusedError("the job's agent is older than this request; restart the job to update it")

    def _holders(self, request: _channel.Request) -> dict[str, object]:
        from . import _holders, _plugged, _torch

        for adapter in self._adapters:
            if isinstance(adapter, (_torch.Adapter, _plugged.Adapter)):
                garbage = bool(request.flags & _channel.WITH_GARBAGE)
                _gc.defer_full()
                try:
                    return _holders.explain(
                        adapter.live_blocks, request.deadline, garbage, lambda: self._stopping
                    )
                finally:
                    _gc.allow_full()
        raise RefusedError("only PyTorch's tensors can be named, and the job has none")


def _describe(error: BaseException) -> str:
    return str(error) if isinstance(error, RefusedError) else f"{type(error).__name__}: {error}"


_agent: _Agent | None = None
_starting = _thread.allocate_lock()


def add(adapter: str) -> None:
    """Publish the figures of the adapter in the module of that name, starting the agent if need be."""
    global _agent
    with _starting:
        if _agent is None:
            _agent = _Agent()
            _agent.add(adapter)
            _agent.start()
        elif _agent.pid == os.getpid():
            _agent.add(adapter)
