"""Empty-cache returns what it predicts, and harms nothing."""

import re

import pytest
from harness import (
    BUILT,
    EXPANDABLE,
    MIB,
    SCRIPTS,
    Job,
    compare_losses,
    document,
    entry,
    mib,
    smi_used,
    vramscope,
)

FREED = "big = [block(1000 * MIB) for _ in range(4)] + [block(1)]; del big"
FRAGMENTED = """
import random
big = [block(1000 * MIB) for _ in range(4)]; del big
random.seed(0)
kept = [block(random.randint(1, 30 * MIB)) for _ in range(200)][::9]
"""
GRAPH_POOL = """
graph, seed = torch.cuda.CUDAGraph(), torch.ones(1, device="cuda")
with torch.cuda.graph(graph):
    scratch = torch.zeros(1024 * MIB, dtype=torch.uint8, device="cuda")
    result = seed + scratch[:1]
    del scratch
"""
SIDE_STREAM = """
side, tensor = torch.cuda.Stream(), block(500 * MIB)
tensor.record_stream(side)
del tensor
"""
# The environment, the code that sets the case up, and whether anything should come back.
CASES = {
    "default, fragmented": ({}, FRAGMENTED, None),
    "default, all freed": ({}, FREED, True),
    "default, live graph pool": ({}, GRAPH_POOL, False),
    "expandable, fragmented": (EXPANDABLE, FRAGMENTED, True),
    "expandable, live graph pool": (EXPANDABLE, GRAPH_POOL, False),
    "default, deleted graph": ({}, GRAPH_POOL + "del graph", True),
    "expandable, deleted graph": (EXPANDABLE, GRAPH_POOL + "del graph", True),
    "default, waiting for a stream": ({}, SIDE_STREAM, True),
}


def through_the_command(job):
    (foretold,) = document("empty-cache", job.pid, "--dry-run")["results"]
    before = smi_used()[job.pid]
    (result,) = document("empty-cache", job.pid)["results"]
    fell = before - smi_used()[job.pid]
    for size in (result["predicted"], result["returned"], result["driver_returned"], fell):
        assert abs(size - foretold["predicted"]) <= 2 * MIB, (foretold, result, fell)
    predicted, returned = foretold["predicted"], result["returned"]
    return returned, f"predicted {mib(predicted)}, returned {mib(returned)}, driver fell {mib(fell)}"


def through_the_screen(job, screen):
    (foretold,) = document("empty-cache", job.pid, "--dry-run")["results"]
    before = smi_used()[job.pid]
    screen.select(job.pid)
    screen.press("E")
    promise = re.search(r"would return (.*?B)\.", screen.line_with(f"{job.pid} would return"))[1]
    screen.press("y")
    report = screen.line_with(f"{job.pid} returned")
    fell = before - smi_used()[job.pid]
    assert f"returned {promise} (predicted {promise})" in report
    assert abs(fell - foretold["predicted"]) <= 2 * MIB
    return f"predicted {promise}, returned {promise}, driver fell {mib(fell)}"


@pytest.mark.parametrize("case", CASES)
def test_it_returns_what_it_predicts(puppet, screen, measured, case):
    environment, code, gives_back = CASES[case]
    first, second = puppet(environment=environment), puppet(environment=environment)
    for job in (first, second):
        job(code)
        job("torch.cuda.synchronize()")
    shown = entry(first.pid)["memory"]
    returned, figures = through_the_command(first)
    measured(f"cached {mib(shown['cached'])}; command: {figures}")
    measured(f"E: {through_the_screen(second, screen)}")
    assert shown["releasable"] == returned if shown["releasable_exact"] else shown["releasable"] >= returned
    assert gives_back in (None, returned > 0)
    if "live graph" in case:
        assert first("graph.replay(); result.item()") == 1


def test_the_rust_job_returns_what_it_predicts(start, screen, measured):
    first, second = (start(Job([str(BUILT / "examples" / "job"), "--hold"], {})) for _ in range(2))
    own, _ = first.read(), second.read()
    shown = entry(first.pid)
    assert (shown["source"], shown["memory"]["used"]) == ("allocator", smi_used()[first.pid])
    assert all(shown["memory"][name] == own[name] for name in ("live", "cached", "releasable"))
    returned, figures = through_the_command(first)
    measured(f"cached {mib(own['cached'])}; command: {figures}")
    measured(f"E: {through_the_screen(second, screen)}")
    assert returned == own["releasable"] > 0
    assert first.step()["live"] == own["live"]


@pytest.mark.parametrize("environment", [{}, EXPANDABLE], ids=["default", "expandable"])
def test_requests_during_captures_change_no_loss(start, measured, environment):
    script = SCRIPTS / "graph_training.py"
    job = start(script, environment=environment)
    job.read()
    fruitful, report = compare_losses(start, measured, job, script, 200, environment)
    assert fruitful >= 100
    assert report["captures"] >= 20


CUPY_GRAPH_ON_PYTORCH = """
import cupy

def borrow(size):
    owner = block(size)
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(owner.data_ptr(), size, owner), 0)

torch.cuda.init()
cupy.cuda.set_allocator(borrow)
ones = cupy.ones(16 * MIB, "f4")
result, stream = cupy.zeros_like(ones), cupy.cuda.Stream(non_blocking=True)
# This compiles the kernels, and leaves a block in PyTorch's cache for the graph's temporary.
cupy.add(ones + ones, ones, out=result)
torch.cuda.synchronize()
with stream:
    stream.begin_capture()
    cupy.add(ones + ones, ones, out=result)
    graph = stream.end_capture()
result.fill(0)
torch.cuda.synchronize()
"""
FROZEN_CAPTURE = """
import gc
seed, graph, side = torch.ones(1, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
(seed + 1).item(), block(500 * MIB).numel()
torch.cuda.set_stream(side)
graph.capture_begin()
result = seed + 1
gc.freeze()
"""


@pytest.mark.parametrize("is_late", [False, True], ids=["run", "attach"])
def test_a_cupy_graph_on_pytorchs_allocator_keeps_pytorchs_cache(puppet, is_late):
    job = puppet(attached=not is_late)
    job(CUPY_GRAPH_ON_PYTORCH)
    if is_late:
        vramscope("attach", job.pid, "--yes")
    held = job("torch.cuda.memory_reserved()")
    (refused,) = document("empty-cache", job.pid, code=1)["results"]
    assert "CuPy graph" in refused["error"]
    assert job("torch.cuda.memory_reserved()") == held >= job("torch.cuda.memory_allocated()") + 64 * MIB
    assert job("graph.launch(stream); stream.synchronize(); float(result.min())") == 3


def test_a_capture_that_gc_freeze_hides_is_waited_for(puppet):
    job = puppet(attached=False)
    job(FROZEN_CAPTURE)
    vramscope("attach", job.pid, "--yes")
    (refused,) = document("empty-cache", job.pid, "--timeout", 2, code=1)["results"]
    assert "capturing a CUDA graph" in refused["error"]
    job("graph.capture_end()")
    (emptied,) = document("empty-cache", job.pid)["results"]
    assert emptied["returned"] == emptied["predicted"] >= 500 * MIB
    assert job("graph.replay(); result.item()") == 2
