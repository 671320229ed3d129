"""Has the traps of the real module: a new thread starts on device 0, `empty_cache` creates a
context on the current device, and it frees even during a capture, as PyTorch 2.16 does."""

import collections
import contextlib
import ctypes
import itertools
import sys
import threading

from . import memory

_initialized = False
_queued_calls = []
_driver = None
_thread = threading.local()
_contexts = {}
_segments = []
_totals = collections.defaultdict(collections.Counter)
_pool_numbers = itertools.count(1)
_capture_pool = (0, 0)
# For tests: the thread of each call of `empty_cache`.
emptied_on = []
_observers = []
# Tests set these: the memory fraction, and what other processes hold, which the stand-in driver ignores.
fraction, elsewhere = 1, 0


class OutOfMemoryError(RuntimeError):
    pass


def _call(name, *arguments):
    status = getattr(_driver, name)(*arguments)
    if status:
        raise RuntimeError(f"{name}: CUDA error {status}")


def is_initialized():
    return _initialized


def is_current_stream_capturing():
    _enter(current_device())
    return _capture_pool != (0, 0)


def is_available():
    return True


def reset_peak_memory_stats():
    sys.modules["torch"]._C._cuda_resetPeakMemoryStats(current_device())


def set_per_process_memory_fraction(share):
    init()
    sys.modules["torch"]._C._cuda_setMemoryFraction(share, current_device())


def _set_fraction(share, _device):
    global fraction
    fraction = share


def _reset_peak(device):
    _totals[device]["peak_live"] = _sum(device, "allocated_size")


def _lazy_call(call):
    call() if _initialized else _queued_calls.append(call)


def init():
    global _driver, _initialized
    if not _initialized:
        _driver = ctypes.CDLL("libcuda.so.1")
        _call("cuInit", 0)
        for call in _queued_calls:
            call()
        _initialized = True


def _enter(device):
    init()
    if device not in _contexts:
        _contexts[device] = ctypes.c_void_p()
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(_contexts[device]), device)
    _call("cuCtxSetCurrent", _contexts[device])


def current_device():
    return getattr(_thread, "device", 0)


def set_device(device):
    _enter(device)
    _thread.device = device


def _allocate(size, device):
    device = current_device() if device is None else device
    _enter(device)
    if memory.current:
        address = ctypes.c_uint64(memory.current.alloc(size, device, 0))
        return {"device": device, "total_size": size, "address": address}
    wanted = {"device": device, "total_size": size, "allocated_size": 0, "segment_pool_id": _capture_pool}
    segment = next((each for each in _segments if wanted.items() <= each.items()), None)
    if segment is None:
        _require_room(size, device)
        segment = {**wanted, "address": ctypes.c_uint64(), "is_expandable": False}
        mode = ctypes.c_int(2)  # Relaxed, which allows allocating during a capture.
        _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
        _call("cuMemAlloc_v2", ctypes.byref(segment["address"]), ctypes.c_size_t(size))
        _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
        _segments.append(segment)
        memory._note("segment_alloc", segment)
    segment["allocated_size"] = size
    memory._note("alloc", segment)
    totals = _totals[device]
    totals["allocations"] += 1
    totals["peak_live"] = max(totals["peak_live"], _sum(device, "allocated_size"))
    totals["peak_held"] = max(totals["peak_held"], _sum(device, "total_size"))
    return segment


def allocate_without_driver():
    """For tests that need thousands of tensors, which the usual way takes too long over."""
    global _allocate
    _enter(0)
    _call("cuMemAlloc_v2", ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(1 << 30))
    addresses = itertools.count(1 << 50, 1 << 30)

    def _allocate(size, _):
        sizes = {"total_size": size, "allocated_size": size}
        _segments.append({"device": 0, **sizes, "address": ctypes.c_uint64(next(addresses))})
        return _segments[-1]


def _require_room(size, device):
    """Unlike the real allocator this never releases its cache first, so all of that is stuck."""
    free, total, room = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_size_t()
    _call("standinRoom", ctypes.byref(room))
    _call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    free, allowed = free.value - elsewhere, int(total.value * fraction)
    if size > min(room.value - elsewhere, allowed - _sum(device, "total_size")):
        _totals[device]["ooms"] += 1
        for observer in _observers:
            observer(device, size, allowed, free)
        raise OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")


def _free(segment):
    segment["allocated_size"] = 0
    memory._note("free_completed", segment)
    if memory.current:
        memory.current.free(segment["address"].value, segment["total_size"], segment["device"], 0)


def empty_cache():
    if memory.current:
        return memory.current.reset()
    context = ctypes.c_void_p()
    _call("cuCtxGetCurrent", ctypes.byref(context))
    if not context:
        _enter(current_device())
    emptied_on.append(threading.get_ident())
    for segment in list(_segments):
        if not segment["allocated_size"] and segment["segment_pool_id"] not in _Graph._pools:
            _segments.remove(segment)
            memory._note("segment_free", segment)
            _call("cuMemFree_v2", segment["address"])
            _totals[segment["device"]]["freed"] += segment["total_size"]


def _sum(device, field):
    return sum(segment[field] for segment in _segments if segment["device"] == device)


def memory_snapshot():
    def described(segment):
        block = {
            "size": segment["total_size"],
            "requested_size": segment.get("requested_size", segment["total_size"]),
            "state": "active_allocated" if segment["allocated_size"] else "inactive",
        }
        return {**segment, "address": segment["address"].value, "blocks": [block]}

    return [described(segment) for segment in _segments]


def memory_stats_as_nested_dict(device):
    totals, live = _totals[device], _sum(device, "allocated_size")
    groups = {
        "allocated_bytes": {"current": live, "peak": totals["peak_live"]},
        "active_bytes": {"current": live},
        "inactive_split_bytes": {"current": 0},
        "reserved_bytes": {
            "current": _sum(device, "total_size"),
            "peak": totals["peak_held"],
            "freed": totals["freed"],
        },
        "segment": {"current": sum(segment["device"] == device for segment in _segments)},
        "allocation": {"allocated": totals["allocations"], "current": len(_segments)},
    }
    counts = {"num_alloc_retries": totals["retries"], "num_ooms": totals["ooms"]}
    return {**{name: {"all": group} for name, group in groups.items()}, **counts}


class _Graph:
    _pools = set()  # noqa: RUF012
    _pool = None

    def capture_begin(self):
        global _capture_pool
        _enter(current_device())
        self._stream = ctypes.c_void_p()
        _call("cuStreamCreate", ctypes.byref(self._stream), 1)
        _call("cuStreamBeginCapture_v2", self._stream, 0)
        self._pool = _capture_pool = (next(_pool_numbers), 0)
        self._pools.add(self._pool)

    def _end(self):
        global _capture_pool
        _capture_pool = (0, 0)
        _call("cuStreamEndCapture", self._stream, ctypes.byref(ctypes.c_void_p()))

    def pool(self):
        if self._pool in (None, _capture_pool):
            raise RuntimeError("Called CUDAGraph::pool() without a preceding successful capture.")
        return self._pool

    def reset(self):
        self._pools.discard(self._pool)

    def __del__(self):
        self._pools.discard(self._pool)


class CUDAGraph(_Graph):
    def capture_end_pre(self):
        self._end()

    def capture_end_post(self):
        pass

    def capture_end(self):
        self.capture_end_pre()
        self.capture_end_post()


class ExternalStream:
    def __new__(cls, stream_ptr, device=None):
        stream = super().__new__(cls)
        stream.cuda_stream = stream_ptr
        return stream


class MemPool:
    def __init__(self):
        self.id = (0, next(_pool_numbers))
        _Graph._pools.add(self.id)

    def __del__(self):
        _Graph._pools.discard(self.id)


@contextlib.contextmanager
def use_mem_pool(pool):
    global _capture_pool
    _capture_pool = pool.id
    try:
        yield
    finally:
        _capture_pool = (0, 0)
