"""The cause of each row and its remedy, in words. The executable and the Python functions both print these.

A cause is stated only on evidence from the walk: the classes along a name, or the shape of a graph. In a sentence,
`{tidy}` and `{garbage}` stand for commands, which `report.Wording` fills in for its reader.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from ..frameworks import driver, registry
from .kinds import CLASS_NAME, Role
from .leftovers import OUTPUT, TRACEBACK
from .names import Name
from .purposes import ACTIVATIONS, KV_CACHE, OF_A_MODEL
from .references import METRIC
from .roots import COMPILER, FORWARD, PASSES, Owner
from .rows import BUCKETS, MODEL, STEP, Row, Rows
from .steps import ANY, ANY_LAYER, GRAD, GRAPH, Path, phrase

_MIB = 1 << 20
# A storage counts as pinned by its views if it is this large, and this many times what they show.
_SMALLEST_PINNED, _PINNED_RATIO = _MIB, 4
_USUAL_STREAMS = 3
_RESET_COMPILER = "`torch.compiler.reset()`"

_KNOWN_CACHES = {cache.cause: cache for each in registry.ALL.values() for cache in each.known_caches}
_BY_CAUSE = {
    **{cause: cache.advice for cause, cache in _KNOWN_CACHES.items()},
    TRACEBACK: "Python keeps the last error's variables: `{tidy}` drops them.",
    OUTPUT: "The output of a cell, kept in its history: `{tidy}` drops it.",
    "exception": "A stored exception keeps its frames' variables: keep `str(error)`.",
    "compiler": f"{_RESET_COMPILER} empties them.",
    "atexit": "Kept until exit: `atexit.unregister()` it.",
    "c_code": "No variable reaches it. A running loop or an extension holds it.",
    "context": "A function keeps its output on `ctx`: use `ctx.save_for_backward()`.",
    "gradient_cycle": "`backward(create_graph=True)` made a cycle that is never collected: set `.grad = None` "
    "after it, or use `torch.autograd.grad()`.",
    "view_cycle": "A view holds its base from C++, so the cycle is never collected: delete that attribute.",
    "flat_parameters": "FSDP's cycles run through C++, and are never collected. Once no FSDP model is in use, call "
    "`vars(p).clear()` for each `p` in `gc.get_objects()` with `type(p) is torch.nn.Parameter and "
    'hasattr(p, "_is_flat_param")`, and then `gc.collect()`.',
    BUCKETS: "DistributedDataParallel's gradient buckets: they go only with the wrapper.",
    "metric": "A metric's state, which grows with every update: call its `.reset()`.",
    "kv_cache": "The cache of keys and values: it grows with each token, and goes with the sequence.",
    "lru_cache": "A function's cache keeps its arguments and results: call `.cache_clear()`.",
    "generator": "A suspended generator keeps its variables: finish it or `.close()` it.",
    "stored_graphs": "Each drags its autograd graph along: store `.item()` or `.detach()`.",
    "summed_graphs": "A running sum keeps every step's graph: add `.item()` or `.detach()`.",
    "activations": "Activations, kept for a backward pass. If none follows, use `no_grad()`.",
    STEP: "Activations, which scale with the batch.",
    "views": "Views that show little of it pin it all: `.clone()` them.",
    "collection": "Clear it if it is not needed, or keep what it collects on the CPU.",
}
# With one of these causes, the shape of a graph or of a view says nothing more.
_CONCLUSIVE = {TRACEBACK, OUTPUT, "exception", "gradient_cycle", "kv_cache", "context"}
_BY_CLASS = {
    METRIC: "metric",
    **dict.fromkeys(KV_CACHE, "kv_cache"),
    "functools._lru_cache_wrapper": "lru_cache",
    "builtins.generator": "generator",
    "builtins.BaseException": "exception",
    "builtins.traceback": "exception",
}

GARBAGE = "is garbage in reference cycles: `gc.collect()` frees it, as does `{tidy}` if it has no finaliser"
GARBAGE_UNCOLLECTED = "is garbage in reference cycles, and the collector is off: `gc.collect()` frees it"
SENT = "was sent to another process, and stays until that one lets go and this one calls `torch.cuda.ipc_collect()`"
HELD_FROM_CPP = "is unnamed: tensors that only C or C++ code refers to"
IN_GRAPH_POOLS = "is unnamed, in the pools of CUDA graphs"
PRIVATE_POOLS = (
    "more is cache in private pools, such as a `torch.cuda.MemPool`; it returns once its pool is deleted"
)
OPAQUE_GRAPHS = "is unnamed; this PyTorch is too old to show what autograd graphs hold"
TEMPORARIES = "was freed a moment later, as the temporaries of a step are"
UNNAMED = "is unnamed"
UNSEARCHED = "is unnamed; {garbage} looks further, and holds the job for longer"

NOT_TIDIED = {
    "collector_off": "of garbage stays, as the job has turned its collector off",
    "finalisers": "has finalisers: only `vramscope.tidy()` in the job frees it",
    "unsearched": "is unnamed, in a job too large to search for garbage",
    "uncollected": "of garbage could not be collected safely; the job must do it",
    "changed": "was not dropped, as it has changed since it was listed",
}


def workspaces(streams: int) -> str:
    if streams <= _USUAL_STREAMS:
        return "is in cuBLAS workspaces, going by their sizes; they stay until exit"
    return f"is in cuBLAS workspaces, one for each of {streams} streams: reuse a stream, as each stays until exit"


def graph_pools(is_compilers: bool) -> str:
    of_compiler = f'mode="reduce-overhead" keeps them until {_RESET_COMPILER}'
    remedy = of_compiler if is_compilers else "delete the graphs and their outputs"
    return f"more is cache that is stuck in the pools of CUDA graphs: {remedy}, then empty the cache"


class Diagnosis(NamedTuple):
    cause: str
    advice: list[str]
    autograd: int
    pinned_by_views: int


def diagnose(rows: Rows, row: Row, names: list[Name], is_in_backward: bool) -> Diagnosis:
    sizes = rows.memory.sizes
    direct = _without_graphs(rows, [node for name in names for _, _, node in name.reference.members])
    held = {block for block in row.blocks if not direct.isdisjoint(rows.nodes[block])}
    autograd = 0 if row.sort == MODEL else row.bytes - rows.memory.size_of(held)
    least = {block: max(_PINNED_RATIO * rows.viewed[block], _SMALLEST_PINNED) for block in held}
    pinned = sum(sizes[block] for block in held if sizes[block] >= least[block]) if row.sort != BUCKETS else 0
    activations = sum(sizes[block] for block in row.blocks if rows.purpose[block] == ACTIVATIONS)

    causes = [cause for name in names if (cause := _from_name(rows, name, row))]
    of_a_model = sum(sizes[block] for block in row.blocks if rows.purpose[block] in OF_A_MODEL)
    is_model = row.sort == MODEL or 2 * of_a_model > row.bytes
    if "kv_cache" in causes and 2 * _cache_bytes(rows, row, names) <= row.bytes:
        causes = [cause for cause in causes if cause != "kv_cache"]
    if row.sort in (STEP, BUCKETS):
        causes = [row.sort]
    elif row.sort != MODEL and _CONCLUSIVE.isdisjoint(causes):
        if 2 * max(autograd, activations) > row.bytes and (cause := _from_graphs(rows, names)):
            causes.insert(0, cause)
        elif 2 * pinned > row.bytes:
            causes.insert(0, "views")
        elif not causes and not is_model and _is_collection(rows, row, names[0]):
            causes.append("collection")
    causes = list(dict.fromkeys(causes))
    advice = [_remedy(cause, names, is_in_backward) for cause in causes]
    families = {name.reference.family for name in names if name.path() != COMPILER}
    if len(families) > 1 and row.sort != STEP and causes[:1] != ["collection"]:
        advice.insert(0, "These reach the same memory, and all of them must go to free it.")
    return Diagnosis(causes[0] if causes else MODEL if is_model else "variable", advice, autograd, pinned)


def _remedy(cause: str, names: list[Name], is_in_backward: bool) -> str:
    if cause in (TRACEBACK, OUTPUT) and any(name.reference.root.owner < Owner.LEFTOVER for name in names):
        return "Once no variable holds it, `{tidy}` drops the output or traceback."
    if cause == "compiler" and len(names) > 1:
        return f"torch.compile's caches keep it too, until {_RESET_COMPILER}."
    if cause == "collection" and driver.unified:
        return "Clear it if it is not needed. On the CPU it would take the same system memory."
    # With a backward pass under way, the graph is plainly needed.
    return _BY_CAUSE[STEP if cause == "activations" and is_in_backward else cause]


def _cache_bytes(rows: Rows, row: Row, names: list[Name]) -> int:
    """The keys and values themselves, without the graphs that they may drag along."""
    caches = [name for name in names if _from_name(rows, name, row) == "kv_cache"]
    own = _without_graphs(rows, [node for name in caches for _, node in name.members])
    return sum(rows.memory.sizes[block] for block in row.blocks if not own.isdisjoint(rows.nodes[block]))


def _is_collection(rows: Rows, row: Row, name: Name) -> bool:
    is_container = rows.paths.roles[name.members[0][1]] is Role.CONTAINER
    is_many = is_container or ANY in name.pattern or ANY_LAYER in name.pattern
    return is_many and rows.memory.count(row.blocks) > 2 and name.reference.root.owner == Owner.USER


def _from_name(rows: Rows, name: Name, row: Row) -> str | None:
    cause = name.reference.root.cause
    if name.reference.root.owner != Owner.USER and (known := _known_cache(rows, row)):
        return known
    kinds = [rows.paths.graph.kinds[node] for node in reversed(name.way)]
    classes = (each for kind in kinds for each in sorted(kind.names & _BY_CLASS.keys()))
    by_class = _BY_CLASS.get(next(classes, ""))
    if cause in ("", *PASSES, "c_code") and by_class and (row.sort != MODEL or by_class != "metric"):
        return by_class
    return cause if cause not in PASSES else None


def _known_cache(rows: Rows, row: Row) -> str | None:
    paths = rows.paths
    parents = [parent for node in rows.nodes[min(row.blocks)] for _, parent in paths.parents[node]]
    classes = {name for parent in parents for name in paths.graph.kinds[parent].names}
    return next((cause for cause, cache in _KNOWN_CACHES.items() if cache.classes & classes), None)


def _from_graphs(rows: Rows, names: list[Name]) -> str | None:
    """Tells graphs that are piling up from the one graph of an ordinary forward pass."""
    paths = rows.paths
    for name in names:
        reached = _without_graphs(rows, [node for _, node in name.members])
        tops = {node: child for node in reached for step, child in paths.children[node] if step == GRAPH}
        if any(step == GRAD for node in tops for step, _ in paths.parents[node]):
            return "gradient_cycle"
        kinds = [paths.graph.kinds[node] for node in (*name.way, *reached)]
        is_collection = any(kind.container in (list, deque) or kind.cls is dict for kind in kinds)
        # The layers of a cache of keys and values all come from one pass.
        graphs = {top for node, top in tops.items() if not _is_in_cache(rows, node)}
        if len(graphs) > (2 if ANY not in name.pattern else 1) and is_collection:
            return "stored_graphs"
        if any(_is_running_sum(rows, top) for top in tops.values()):
            return "summed_graphs"
        if tops:
            return "activations"
    return None


def _is_in_cache(rows: Rows, node: int) -> bool:
    return any(KV_CACHE & rows.paths.graph.kinds[each].names for each in rows.paths.way_back(node))


def _is_running_sum(rows: Rows, top: int) -> bool:
    """`total += loss` leaves a chain of additions, whose other operands are all made in the same way."""
    paths = rows.paths
    operands: list[int] = []
    while len(operands) < 4 and CLASS_NAME(paths.graph.kinds[top].cls).startswith("AddBackward"):
        following = [child for _, child in paths.graph.children[top] if paths.roles[child] is Role.NODE]
        if len(following) != 2:
            break
        top = following[0]
        operands.append(id(paths.graph.kinds[following[1]]))
    return len(operands) >= 3 and len(set(operands)) == 1


def _without_graphs(rows: Rows, starts: list[int]) -> set[int]:
    return rows.paths.descendants(starts, lambda _, child: rows.paths.roles[child] is not Role.NODE)


def paths_of(row: Row, names: list[Name], cause: str) -> list[Path]:
    """The compiler's caches are a path only where they are the whole cause."""
    if cause in _KNOWN_CACHES:
        return [phrase(_KNOWN_CACHES[cause].name)]
    if row.sort == STEP:
        # Dozens of running functions have a hold on these, and none is for anyone to delete.
        is_forward = any(name.reference.root.cause == FORWARD for name in names)
        return [phrase("the forward pass under way" if is_forward else "the step under way")]
    found = [name.path() for name in names]
    return [path for path in found if path != COMPILER] or found
