"""Attaches a job whose PyTorch is a real one for the CPU, on the allocator of `small_gpu.cpp`, which can fill up."""

import collections
import ctypes
import os
import pathlib
import subprocess
import sys
import traceback
import types

HERE = pathlib.Path(__file__).resolve().parent
LIBRARY = HERE.parents[1] / "target/tmp/small_gpu.so"
_MOST_BLOCKS = 100_000


def build():
    """conda-forge keeps PyTorch's headers and libraries under the environment's prefix."""
    source = HERE / "small_gpu.cpp"
    if not LIBRARY.exists() or LIBRARY.stat().st_mtime < source.stat().st_mtime:
        flags = ["-std=c++20", "-shared", "-fPIC", "-O1", f"-I{sys.prefix}/include", f"-L{sys.prefix}/lib"]
        subprocess.run(["c++", *flags, source, "-lc10", "-o", LIBRARY], check=True)


def attach(room):
    """Returns a function that gives the peak."""
    from vramscope.agent import service
    from vramscope.frameworks import driver, nvml, registry
    from vramscope.frameworks.base import Adapter, Pool
    from vramscope.frameworks.torch import history, snapshots
    from vramscope.frameworks.torch.description import PyTorch
    from vramscope.holders import scanner, tensors
    from vramscope.oom import inspection, recorder
    from vramscope.profile import recording

    library = ctypes.PyDLL(str(LIBRARY))
    assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 0

    def counters():
        library.read_counters(figures := (ctypes.c_int64 * 3)())
        return list(figures)

    def segments(with_frames=False):
        numbers = (ctypes.c_int64 * (2 * _MOST_BLOCKS))()
        count = library.read_blocks(numbers, ctypes.c_int64(len(numbers)))
        return [
            {"device": 0, "address": address, "total_size": size, "allocated_size": size}
            | {"blocks": [{"size": size, "requested_size": size, "state": "active_allocated"}]}
            for address, size in zip(numbers[:count:2], numbers[1:count:2])
        ]

    class InRam(Adapter):
        def pools(self, watched):
            live, peak, allocations = counters()
            pool = Pool(driver.device_uuids()[0], 0, "vramscope", live, 0, 0, True, False)
            return [pool._replace(peak_live=peak, allocations=allocations)]

        def observe_errors(self, observer):
            InRam.callback = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(observer)
            library.install(ctypes.c_int64(room), InRam.callback)

    class TorchInRam(PyTorch):
        device_type = "cpu"

        def adapter(self):
            return InRam()

    class History:
        """It keeps the events as PyTorch's own allocator does, in which each block is a segment."""

        current, callbacks = None, []

        def check(self):
            pass

        def __init__(self, events):
            self._events = collections.deque(maxlen=events)
            # The job's thread may still be about to call an earlier one.
            History.callbacks.append(ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(self._record))
            library.set_recorder(History.callbacks[-1])

        def _record(self, address, size):
            stack = traceback.walk_stack(sys._getframe().f_back) if size > 0 else ()
            frames = [
                {"filename": it.f_code.co_filename, "line": line, "name": it.f_code.co_name}
                for it, line in stack
            ]
            actions = ("segment_alloc", "alloc") if size > 0 else ("free_completed", "segment_free")
            self._events.extend(
                [{"action": it, "addr": address, "size": abs(size), "frames": frames} for it in actions]
            )

        def snapshot(self):
            # Until the two agree, the job has allocated in between.
            while True:
                before, events, listed = counters(), list(self._events), segments()
                made = [each for each in events[-2:] if each["action"] == "alloc"]
                is_whole = all(any(it["address"] == each["addr"] for it in listed) for each in made)
                if before == counters() and is_whole:
                    return {"segments": listed, "device_traces": [events]}

        def close(self):
            library.set_recorder(None)

    def stats():
        live, peak, allocations = counters()
        figures = {"all": {"current": live, "peak": peak, "allocated": allocations}}
        return [dict.fromkeys(("allocated_bytes", "reserved_bytes", "allocation"), figures)]

    history.History, history.require, history.is_recording = History, lambda _: None, bool
    recording.counters = types.SimpleNamespace(by_ordinal=stats, total=lambda *_: counters()[2])
    recording._room = lambda _: (room, False, 0)
    registry.register("torch", TorchInRam())
    snapshots.take, driver.total_memory = segments, lambda _: room
    nvml.read = lambda _: nvml.Reading("GPU-0", room - counters()[0], {os.getpid(): counters()[0]})
    # The answer must not depend on how busy the machine is.
    scanner._WORK_SECONDS = recorder._INSPECTION_SECONDS = inspection._FACTS_SECONDS = 8
    inspection._FURTHER_SECONDS = 8
    # On a GPU this would be in RAM, and so need no room.
    tensors.Tensors()
    service.add("torch")
    return lambda: counters()[1]
