"""What the rest of the package needs from a framework. Each overrides only what applies to it."""

from __future__ import annotations

import functools
import operator
from typing import Any, Callable, ContextManager, List, NamedTuple, Pattern


class Pool(NamedTuple):
    """One allocator's figures on one device, in bytes. `docs/channel.md` defines the fields."""

    device: bytes
    ordinal: int
    backend: str
    live: int
    cached: int
    releasable: int
    releasable_exact: bool
    can_release: bool
    expandable: bool = False
    peak_live: int = 0
    peak_held: int = 0
    retries: int = 0
    ooms: int = 0
    allocations: int = 0
    mostly_graph_pools: bool = False
    mostly_private_pools: bool = False
    # The most that the pool may take, where that is known.
    limit: int | None = None


class Storage(NamedTuple):
    """The memory behind one tensor or array."""

    address: int
    size: int
    # How much of it the tensor shows.
    viewed: int
    # The name of the framework whose allocator it came from. Empty if the holder only borrows it.
    framework: str = "torch"


class Form(NamedTuple):
    """The shape and the type of one tensor or array."""

    shape: tuple[int, ...]
    dtype: str
    # The bytes of one element.
    width: int

    @property
    def elements(self) -> int:
        return functools.reduce(operator.mul, self.shape, 1)

    @property
    def bytes(self) -> int:
        return self.elements * self.width

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    def fields(self) -> dict[str, Any]:
        return {"shape": list(self.shape), "dtype": self.dtype}


def numpy_form(shape: Any, dtype: Any) -> Form:
    return Form(tuple(shape), dtype.type.__name__, dtype.itemsize)


class KnownCache(NamedTuple):
    """A cache inside a framework, which `holders` reports under a name of its own."""

    cause: str
    # The classes that refer to its memory, each as its top package and its name.
    classes: frozenset[str]
    name: str
    advice: str


class ParameterTrees(NamedTuple):
    """How to recognise weights and optimizer state that are plain containers of arrays."""

    weight_classes: frozenset[str]
    # It is searched for in the name of a variable, an attribute or a key.
    weight_name: Pattern[str]
    optimizer_class_prefixes: tuple[str, ...]


class ArrayReader(NamedTuple):
    # None if the job has not loaded it.
    cls: Any
    # Neither may wait for the GPU.
    storages: Callable[[Any], list[Storage]]
    form: Callable[[Any], Form] | None = None


# Is called with the ordinal, and the bytes that were requested, are allowed and are free.
Observer = Callable[[int, int, int, int], object]
# `hold.run`: one try at calling a function while the job's threads are held.
Hold = Callable[[Callable[[], Any]], List[Any]]


def wrap_method(cls: type, name: str, around: Callable[[Any], ContextManager[None]]) -> None:
    """From now on the method runs inside `around(self)`. A class that lacks it, in an older release, is left alone."""
    method: Any = getattr(cls, name, None)

    @functools.wraps(method)
    def wrapper(owner: Any, /, *arguments: Any, **keywords: Any) -> Any:
        with around(owner):
            return method(owner, *arguments, **keywords)

    if method is not None:
        setattr(cls, name, wrapper)


class Adapter:
    """One allocator. It is built once the framework uses CUDA, or long after. Building a second is harmless."""

    # It was built after CUDA was first used, so other frameworks' graphs may point into its cache already.
    is_late = False

    def pools(self, watched: bool) -> list[Pool]:
        """The figures to publish. `watched` means that a monitor is waiting for them."""
        return []

    def pools_for_report(self) -> list[Pool]:
        """The figures for the report of an error, with any that the allocator publishes by itself."""
        return self.pools(watched=False)

    def observe_errors(self, observer: Observer) -> None:
        """Has the allocator call `observer` when it runs out of memory, if it can."""

    def predict(self) -> tuple[int, bool]:
        """The bytes that `release` would return, and whether that is exact or a bound."""
        return 0, True

    def select(self, ordinal: int) -> None:
        """Put this thread on a device where the job holds memory, and so has a context."""

    def release(self) -> int:
        """Return the cache to the driver, and say how many bytes that was. No capture is under way."""
        return 0


class Framework:
    # The `backend` of each of its pools, and the size that its allocator rounds a block up to.
    backends: tuple[str, ...] = ()
    block_unit = 512
    # The type of device that its allocator serves, as the framework calls it.
    device_type = "cuda"
    # Its name in a sentence.
    title = ""
    # Patterns for how its messages begin: when its allocator fails, and when a library or the driver does.
    oom_messages: tuple[str, ...] = ()
    outside_oom_messages: tuple[str, ...] = ()
    # The module of an error class that has its text only in `str`.
    error_module: str | None = None
    # How a job makes the pool give up what it does not use, and how it sets the pool's limit. The second is
    # formatted with a `fraction` of the GPU and with `bytes`.
    shrink_advice = limit_advice = ""
    # Its pool keeps all its cache when it fails, and a compiler asks for all of a computation's temporaries at once.
    is_planned = False
    # A thread that is in one of these modules is launching work on the GPUs.
    launching_modules: tuple[str, ...] = ()
    # What a job can call to empty its own cache.
    release_call: str | None = None
    known_caches: tuple[KnownCache, ...] = ()
    parameter_trees: ParameterTrees | None = None

    def adapter(self) -> Adapter:
        """For the agent."""
        raise NotImplementedError

    def own_cache(self) -> Adapter | None:
        """For the job's own call of `vramscope.tidy()`, if there is a cache to empty."""
        return None

    def live(self) -> int | None:
        """The bytes in use on all devices. None if its allocator keeps no count."""
        return sum(pool.live for pool in self.adapter().pools(watched=False))

    def array_readers(self) -> list[ArrayReader]:
        return []

    def note_late_start(self) -> None:
        """Some framework's adapter `is_late`."""

    def examine_earlier_graphs(self, hold: Hold) -> bool:
        """Looks for CUDA graphs from before the job attached. False if the job could not be held just now."""
        return True
