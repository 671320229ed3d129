"""CuPy: its memory pools, graphs, arrays and errors.

Releasable is only a bound. CuPy gives a graph no pool of its own, so a graph may point at any block in the cache of
the allocator that it was captured on. That cache is then never released.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from functools import partial
from itertools import chain, compress, repeat
from operator import itemgetter, methodcaller
from typing import Any, Callable, Iterator, NamedTuple

from .._runtime import instances, log
from .._runtime.atomic import in_one_call, lazily
from .._runtime.files import globals_of
from .._runtime.stdlib import gc
from . import captures, driver, fork_lock
from .base import Adapter, ArrayReader, Framework, Hold, KnownCache, Pool, Storage, numpy_form, wrap_method
from .torch import counters, foreign_graphs

# Whether a graph may point into CuPy's own cache, and into PyTorch's.
_may_have_captured = _may_have_captured_on_pytorch = False
# For the stream of each capture that is under way, by its `id`: how many blocks PyTorch had allocated before it.
# That is -1 if CuPy's arrays may be PyTorch's blocks, which the graph can use without allocating any.
_capturing: dict[int, int] = {}
# The ordinal of each part of a pool that has been seen. Arrays outlast their pool's turn as the allocator.
_parts: dict[weakref.ref[Any], int] = {}
# CuPy's class of graphs, for as long as there may be some from before the job attached that nobody has looked for.
_unsearched: list[type] = []
_WHY_PYTORCH_KEEPS_CACHE = (
    "a CuPy graph may point into PyTorch's cache, and would break if that were freed; capture CuPy's graphs "
    "on CuPy's own pool, in a job that is attached from its start"
)
foreign_graphs.add_check(lambda: bool(_capturing) or _may_have_captured_on_pytorch, _WHY_PYTORCH_KEEPS_CACHE)


@functools.lru_cache(maxsize=None)
def follow(cupy: Any) -> None:
    """Follows captures from now on. One from before has left no trace, so it assumes that there was one."""
    global _may_have_captured, _may_have_captured_on_pytorch
    with contextlib.suppress(AttributeError, TypeError):  # Old releases cannot capture.
        wrap_method(cupy.cuda.stream._BaseStream, "begin_capture", partial(_beginning_capture, cupy))
        wrap_method(cupy.cuda.stream._BaseStream, "end_capture", _ending_capture)
    has_memory, has_own_allocator = True, False
    with log.Attempt("find what CuPy did before attaching"):
        has_memory = any(part.held for parts in _sizes(cupy).values() for part in parts)
        has_own_allocator = _has_own_allocator(cupy)
    _may_have_captured |= has_memory
    _may_have_captured_on_pytorch |= counters.is_in_use() and not has_own_allocator


@functools.lru_cache(maxsize=None)
def _follow_late(cupy: Any) -> None:
    """For a job that had used PyTorch before. A graph of CuPy's from then may point into PyTorch's cache."""
    follow(cupy)
    _unsearched.extend(filter(None, [getattr(cupy.cuda, "Graph", None)]))


def on_first_use(cupy: Any, start: Callable[[], None]) -> None:
    """CuPy announces nothing, so its allocator is wrapped until the first allocation."""
    cuda = cupy.cuda
    follow(cupy)
    if _sizes(cupy):
        start()
        return
    set_allocator, waiting = cuda.set_allocator, True

    @functools.wraps(set_allocator)
    def set_and_wrap(allocator: Any = None) -> None:
        with log.Attempt("find CuPy's pools"):
            _find_parts(cupy)
        set_allocator(allocator)
        chosen = cuda.get_allocator()

        def allocate(size: int) -> Any:
            nonlocal waiting
            memory = chosen(size)
            # An empty array needs no CUDA.
            if size and cuda.get_allocator() is allocate:
                with contextlib.suppress(ValueError):  # Refused inside `using_allocator`.
                    set_allocator(chosen)
            if size and waiting:
                waiting = False
                start()
            return memory

        if waiting:
            # Jobs find their pool through this, and so does `_chosen_pool`.
            vars(allocate)["__self__"] = getattr(chosen, "__self__", None)
            set_allocator(allocate)

    set_and_wrap(cuda.get_allocator())
    cuda.set_allocator = set_and_wrap


@contextlib.contextmanager
def _beginning_capture(cupy: Any, stream: Any) -> Iterator[None]:
    global _may_have_captured
    with captures.lock:
        _may_have_captured = True
        is_repeated = id(stream) in _capturing
        _capturing.setdefault(id(stream), -1)
    with log.Attempt("note the start of a CuPy capture"):
        if not is_repeated and _has_own_allocator(cupy):
            _capturing[id(stream)] = counters.total("allocation", "allocated")
    foreign_graphs.announce()
    try:
        yield
    except Exception:
        if not is_repeated:
            _capturing.pop(id(stream), None)
            foreign_graphs.announce()
        raise


@contextlib.contextmanager
def _ending_capture(stream: Any) -> Iterator[None]:
    global _may_have_captured_on_pytorch
    # If this fails, the capture stays on the list.
    with log.Attempt("note the end of a CuPy capture"):
        before, after = _capturing.get(id(stream)), counters.total("allocation", "allocated")
        _may_have_captured_on_pytorch |= counters.is_in_use() and before != after
        _capturing.pop(id(stream), None)
    foreign_graphs.announce()
    yield


def _has_own_allocator(cupy: Any) -> bool:
    """Whether new arrays come from a pool of CuPy's that is on top of the driver, and not of another allocator."""
    return any(map(bool, _own_fields(cupy, _chosen_pool(cupy))))


def _chosen_pool(cupy: Any) -> Iterator[Any]:
    owner = map(getattr, lazily(cupy.cuda.get_allocator), ["__self__"], [None])
    return filter(partial(type.__instancecheck__, cupy.cuda.MemoryPool), owner)


def _own_fields(cupy: Any, pools: Iterator[Any]) -> Iterator[list[Any]]:
    """The fields of each pool. One on top of another allocator, such as PyTorch's, is counted there and left out."""
    return filter(methodcaller("__contains__", cupy.cuda.memory._malloc), map(gc.get_referents, pools))


def _find_parts(cupy: Any) -> None:
    """Notes each ordinal's part of the pools in use.

    A pool's own methods serve the calling thread's device, and selecting a device creates a context
    on it. The parts need no CUDA call to read, but only the collector's view of a pool shows them.
    """
    pools = chain(lazily(cupy.get_default_memory_pool), _chosen_pool(cupy))
    fields: list[Any] = []
    # Each is an ordinal and its part. They are in a tuple, or before CuPy 14 in a dictionary.
    pairs: list[tuple[int, Any]] = []
    chosen: list[tuple[int, Any]] = []
    tables = chain(
        map(enumerate, filter(partial(type.__instancecheck__, tuple), fields)),
        map(dict.items, filter(partial(type.__instancecheck__, dict), fields)),
    )
    are_parts = map(isinstance, map(itemgetter(1), pairs), repeat(cupy.cuda.memory.SingleDeviceMemoryPool))
    references = map(weakref.ref, map(itemgetter(1), chosen), repeat(_parts.pop))
    in_one_call(
        partial(fields.extend, chain.from_iterable(_own_fields(cupy, pools))),
        partial(pairs.extend, chain.from_iterable(tables)),
        partial(chosen.extend, compress(pairs, are_parts)),
        partial(_parts.update, zip(references, map(itemgetter(0), chosen))),
        *(each.clear for each in (fields, pairs, chosen)),
    )


def _ask(part: weakref.ref[Any], method: str) -> int:
    """Calls a part's method, unless the job has dropped the part."""
    return next(map(methodcaller(method), filter(None, lazily(part))), 0)


class _Sizes(NamedTuple):
    live: int
    held: int
    # 0 if there is none.
    limit: int


def _sizes(cupy: Any) -> dict[int, list[_Sizes]]:
    """Those of each part, by its ordinal."""
    _find_parts(cupy)
    found: dict[int, list[_Sizes]] = {}
    for part, ordinal in _parts.copy().items():
        sizes = _Sizes(_ask(part, "used_bytes"), _ask(part, "total_bytes"), _ask(part, "get_limit"))
        found.setdefault(ordinal, []).append(sizes)
    return found


def _limit(parts: list[_Sizes]) -> int | None:
    """Each pool has its own, so one that the job has left for another does not count."""
    limits = [part.limit for part in parts if part.held] or [max(part.limit for part in parts)]
    return sum(limits) if all(limits) else None


class CupyAdapter(Adapter):
    def __init__(self) -> None:
        self._cupy: Any = sys.modules["cupy"]
        follow(self._cupy)

    def pools(self, watched: bool) -> list[Pool]:
        return [_pool(ordinal, parts) for ordinal, parts in _sizes(self._cupy).items()]

    def predict(self) -> tuple[int, bool]:
        bound = sum(pool.releasable for pool in self.pools(watched=False))
        return bound, bound == 0

    def select(self, ordinal: int) -> None:
        self._cupy.cuda.runtime.setDevice(ordinal)

    def release(self) -> int:
        returned = 0
        for part, ordinal in _parts.copy().items():
            before = _ask(part, "total_bytes")
            if before and not _may_have_captured:
                self.select(ordinal)
                fork_lock.run(partial(_ask, part, "free_all_blocks"))
                returned += max(before - _ask(part, "total_bytes"), 0)
        return returned


def _pool(ordinal: int, parts: list[_Sizes]) -> Pool:
    live = sum(part.live for part in parts)
    cached = max(sum(part.held for part in parts) - live, 0)
    # Only blocks that are not split can go, and CuPy does not say which those are.
    bound = 0 if _may_have_captured else cached
    device = driver.device_uuids()[ordinal]
    pool = Pool(device, ordinal, "cupy", live, cached, bound, releasable_exact=bound == 0, can_release=True)
    return pool._replace(limit=_limit(parts))


def _storages(pointer: Any, viewed: int | None = None) -> list[Storage]:
    memory = None if pointer is None else pointer.mem
    if memory is None or not memory.ptr:
        return []
    viewed = memory.size if viewed is None else viewed
    if type(memory) is globals_of("cupy.cuda.memory").get("PooledMemory"):
        return [Storage(memory.ptr, memory.size, viewed, "cupy")]
    return [Storage(pointer.ptr, 1, viewed, "")]


_FFT_PLANS = KnownCache(
    cause="fft_plans",
    classes=frozenset({"cupy.Plan1d", "cupy.PlanNd"}),
    name="CuPy's FFT plan cache",
    advice="`cupy.fft.config.get_plan_cache().clear()` empties it.",
)


class CuPy(Framework):
    backends = launching_modules = ("cupy",)
    title = "CuPy"
    oom_messages, error_module = ("Out of memory allocating",), "cupy.cuda.memory"
    outside_oom_messages = ("cudaErrorMemoryAllocation", "CUDA_ERROR_OUT_OF_MEMORY", r"CU\w+_ALLOC_FAILED")
    shrink_advice = "call `cupy.get_default_memory_pool().free_all_blocks()` first"
    limit_advice = "`set_limit(size={bytes})`"
    release_call = "CuPy's free_all_blocks()"
    known_caches = (_FFT_PLANS,)

    def adapter(self) -> Adapter:
        return CupyAdapter()

    own_cache = adapter

    def array_readers(self) -> list[ArrayReader]:
        core = globals_of("cupy._core.core")
        array: Any = core.get("_ndarray_base") or core.get("ndarray")
        return [
            ArrayReader(
                array,
                lambda item: _storages(array.data.__get__(item), array.nbytes.__get__(item)),
                lambda item: numpy_form(array.shape.__get__(item), array.dtype.__get__(item)),
            ),
            ArrayReader(globals_of("cupy.cuda.memory").get("MemoryPointer"), _storages),
        ]

    def note_late_start(self) -> None:
        _follow_late(sys.modules["cupy"])

    def examine_earlier_graphs(self, hold: Hold) -> bool:
        global _may_have_captured_on_pytorch
        for has_found in hold(lambda: any(map(instances.may_exist, _unsearched))) if _unsearched else ():
            _may_have_captured_on_pytorch |= has_found
            _unsearched.clear()
            foreign_graphs.announce()
        return not _unsearched


describe = CuPy
