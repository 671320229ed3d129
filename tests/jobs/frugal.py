"""What the jobs of `tests/python/harmless.py` share. They have no byte to spare, and note all that they notice."""

import ctypes
import gc
import json
import os
import queue  # noqa: F401
import signal
import sqlite3
import sys
import threading
import time  # noqa: F401
import traceback
import types  # noqa: F401

import torch

SIZE = 64 << 20
IS_REAL = hasattr(torch, "__version__")
if IS_REAL:
    import on_cpu

    on_cpu.attach()
else:
    torch.cuda.fraction = 1.5 * SIZE / (79 << 30)


class _Malloc(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in "arena a b c mapped d e used f g".split())


_malloc = ctypes.PYFUNCTYPE(_Malloc)(("mallinfo2", ctypes.CDLL(None))) if IS_REAL else None
_state = {"steps": 0, "peak": 0, "faults": []}
_finalised, _asked, _ending = [], [], []


class Output:
    def __init__(self):
        # A connection may be used only on the thread that made it.
        self.database, self.step = sqlite3.connect(":memory:"), _state["steps"]
        self.maker = threading.get_ident()
        self.logits = torch.empty(SIZE, dtype=torch.uint8, device="cpu" if IS_REAL else None)

    def __del__(self):
        _finalised.append((self.step, threading.get_ident()))
        if threading.get_ident() != self.maker:
            traceback.print_stack()
        self.database.close()


def _live():
    return _malloc().mapped if IS_REAL else torch.cuda._sum(0, "allocated_size")


def make():
    output = Output()
    _state["peak"] = max(_state["peak"], round((_live() - _state.setdefault("floor", _live() - SIZE)) / SIZE))
    return output


def _settings():
    return [gc.isenabled(), gc.get_threshold(), len(gc.callbacks), sys.getswitchinterval(), len(sys.modules)]


def check():
    """The step's object has just been dropped."""
    if _finalised != [(_state["steps"], threading.get_ident())]:
        _state["faults"].append(
            f"at step {_state['steps']} on {threading.get_ident()}, {_finalised} had gone"
        )
    if _settings() != _state.setdefault("settings", _settings()):
        _state["faults"].append(f"{_state['settings']} became {_settings()}")
    _finalised.clear()
    _state["steps"] += 1
    if _state["steps"] == 1:
        print('"warm"', flush=True)


def _descriptors():
    found = {name: os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")}
    # The listing has one of its own, and the agent's readings may be under way.
    return {name: path for name, path in found.items() if not path.startswith("/proc/")}


def is_wanted():
    if _asked:
        _asked.clear()
        noticed = {
            "modules": sorted(sys.modules),
            "descriptors": _descriptors(),
            "frozen": gc.get_freeze_count() > 1000,
            "handlers": [repr(signal.getsignal(number)) for number in sorted(signal.valid_signals())],
            "threads": len(threading.enumerate()),
            "hooks": repr([sys.gettrace(), sys.getprofile(), sys.excepthook, sys.meta_path]),
        }
        print(json.dumps({"value": {**_state, **noticed}}), flush=True)
    return not _ending


def _listen():
    for _ in sys.stdin:
        _asked.append(True)
    _ending.append(True)


def serve(work, on_main):
    first, second = (work, _listen) if on_main else (_listen, work)
    threading.excepthook = lambda failure: (sys.__excepthook__(*failure[:3]), os._exit(1))
    threading.Thread(target=second, daemon=on_main).start()
    first()
