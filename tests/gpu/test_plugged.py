"""PyTorch on our allocator: the same results, and the same ways to ask about memory."""

import sys

import pytest
from harness import (
    MIB,
    PRELUDE,
    PUPPET,
    SCRIPTS,
    VRAMSCOPE,
    Job,
    compare_losses,
    document,
    entry,
    mib,
    smi_used,
    wait_for,
)

HELPERS = """
def failure(code):
    try:
        exec(code)
    except Exception as error:
        return [type(error).__name__, str(error)]
    return ["", "nothing was raised"]
"""


def plugged(script):
    return Job([VRAMSCOPE, "run", "--allocator", "--", sys.executable, str(script)], {})


@pytest.fixture
def job(start):
    job = start(plugged(PUPPET))
    job(PRELUDE + HELPERS)
    assert job("torch.cuda.get_allocator_backend()") == "pluggable"
    return job


@pytest.mark.parametrize("script", ["stream_training.py", "graph_training.py"])
def test_losses_are_bit_identical_while_requests_arrive(start, measured, script):
    job = start(plugged(SCRIPTS / script))
    job.read()
    wait_for(lambda: (entry(job.pid) or {}).get("source") == "allocator")
    fruitful, report = compare_losses(start, measured, job, SCRIPTS / script, 80)
    assert fruitful >= 20
    assert len(report["losses"]) >= 40


def test_out_of_memory_is_caught_and_the_job_goes_on(job, measured):
    job("kept = torch.ones(MIB, device='cuda'); total = torch.cuda.mem_get_info()[1]")
    for size in ("total + 1024 * MIB", "1 << 60"):
        kind, message = job(f"failure('block({size})')")
        assert (kind, message[:18]) == ("OutOfMemoryError", "CUDA out of memory"), message
        assert job("(kept + block(4 * MIB).fill_(0).view(torch.float32)).sum().item()") == MIB
    measured(message)
    assert job("torch.cuda.memory_stats()['num_ooms']") == 2
    assert job("torch.cuda.memory_reserved()") < 256 * MIB


def test_the_job_and_the_monitor_have_the_same_figures(job, measured):
    job("kept = block(100 * MIB); block(300 * MIB); block(0); torch.cuda.synchronize()")
    figures = "[c.memory_allocated(), c.max_memory_allocated(), c.memory_reserved(), c.max_memory_reserved()]"
    live, peak, held, peak_held = job(f"c = torch.cuda; {figures}")
    assert (live, peak) == (100 * MIB, 400 * MIB)
    assert peak_held >= held >= peak
    assert job("torch.accelerator.memory_allocated()") == live
    assert "Allocated memory" in job("c.memory_summary()")

    wait_for(lambda: entry(job.pid)["memory"]["cached"] == held - live)
    shown = entry(job.pid)
    assert (shown["source"], shown["memory"]["live"]) == ("allocator", live)
    assert shown["memory"]["releasable_exact"]
    (holder,) = document("holders", job.pid)["holders"]
    assert (holder["paths"], holder["bytes"]) == (["kept"], live)

    before = smi_used()[job.pid]
    (result,) = document("empty-cache", job.pid)["results"]
    fell = before - smi_used()[job.pid]
    measured(f"cached {mib(held - live)}, returned {mib(result['returned'])}, driver fell {mib(fell)}")
    assert result["returned"] == shown["memory"]["releasable"] > 250 * MIB
    assert abs(fell - result["returned"]) <= 2 * MIB

    job("block(300 * MIB); c.empty_cache(); c.reset_peak_memory_stats()")
    live, peak, held, peak_held = job(figures)
    assert live == peak == 100 * MIB
    assert held == peak_held < 150 * MIB


def test_a_graph_keeps_its_memory_until_it_is_deleted(job):
    job("""
        graph, seed = torch.cuda.CUDAGraph(), torch.ones(1, device="cuda")
        with torch.cuda.graph(graph):
            scratch = torch.full((64 * MIB,), 2.0, device="cuda")
            result = seed + scratch[-1:]
            del scratch
        torch.cuda.empty_cache()
        other = torch.zeros(64 * MIB, device="cuda")
    """)
    assert job("graph.replay(); result.item(), other.max().item()") == [3, 0]
    assert job("del other; torch.cuda.empty_cache(); torch.cuda.memory_reserved()") >= 256 * MIB
    assert job("del graph, result; torch.cuda.empty_cache(); torch.cuda.memory_reserved()") < 128 * MIB


def test_an_external_stream_may_be_destroyed(job):
    job("""
        from cuda.bindings import driver
        block(512)
        torch.cuda.empty_cache()
        before, handle = torch.cuda.memory_reserved(), driver.cuStreamCreate(1)[1]
        with torch.cuda.stream(torch.cuda.ExternalStream(int(handle))):
            torch.ones(64 * MIB, device="cuda")
        driver.cuStreamDestroy(handle)
    """)
    assert job("torch.cuda.empty_cache(); torch.cuda.memory_reserved() - before") <= 0


def test_pages_are_marked_for_rdma_where_the_device_has_it(job, measured):
    """NVIDIA's own bindings give the names, so this checks our use of the header too."""
    supported, marked = job("""
        from cuda.bindings import driver
        tensor = block(MIB)
        which = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED
        page = driver.cuMemRetainAllocationHandle(tensor.data_ptr())[1]
        properties = driver.cuMemGetAllocationPropertiesFromHandle(page)[1]
        driver.cuDeviceGetAttribute(which, 0)[1], properties.allocFlags.gpuDirectRDMACapable
    """)
    measured(f"supported {supported}, marked {marked}")
    assert marked == supported


def test_what_cannot_work_says_so(job):
    for code in (
        "torch.backends.cudnn.benchmark = True",
        "torch.cuda.memory_snapshot()",
        "torch.cuda.memory._record_memory_history()",
        "torch.multiprocessing.reductions.reduce_tensor(block(512))",
        "torch.cuda.set_per_process_memory_fraction(0.5)",
        "torch.cuda.MemPool()",
    ):
        assert "run without --allocator" in job(f"failure({code!r})")[1], code
    assert job("torch.nn.Conv2d(3, 8, 3).cuda()(torch.ones(1, 3, 9, 9).cuda()).isfinite().all().item()")


def test_memory_that_a_graph_points_at_outlasts_an_empty_cache(start):
    job = start(plugged(PUPPET))
    job("""
        import torch
        before, graph = torch.ones(64 << 20, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            total = (before + 1).sum(dtype=torch.float64)
            del before
        torch.cuda.empty_cache()
    """)
    assert job("graph.replay(); total.item()") == 128 << 20
    held = job("""
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(200):
                graph.replay()
        del graph, total
        torch.cuda.empty_cache()
        torch.cuda.synchronize()
        torch.cuda.memory_reserved()
    """)
    assert held < 16 << 20
