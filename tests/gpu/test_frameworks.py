"""CuPy and JAX against their own figures, attaching late, and the hook."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
from harness import (
    MIB,
    PRELUDE,
    PUPPET,
    VRAMSCOPE,
    Job,
    document,
    entry,
    mib,
    smi_used,
    vramscope,
    wait_for,
)

AGENT_IS_LOADED = "import sys; 'vramscope.agent.service' in sys.modules"
CUPY = """
    import cupy
    pool = cupy.get_default_memory_pool()
    arrays = [cupy.empty(size, "u1") for size in (1, 999, 100 << 20)]
    cupy.empty(300 << 20, "u1")
    [pool.used_bytes(), pool.total_bytes()]
"""
TORCH = """
    kept = block(64 * MIB)
    block(200 * MIB)
    [torch.cuda.memory_allocated(), torch.cuda.memory_reserved()]
"""


@pytest.fixture
def shows(measured):
    """Checks that a job's split is these bytes live and held, and returns its memory."""

    def shows(job, live, held):
        def attached():
            shown = entry(job.pid)
            return (
                shown and shown["source"] == "agent" and shown["memory"]["live"] == live and shown["memory"]
            )

        try:
            memory = wait_for(attached, 15)
        except AssertionError:
            pytest.fail(f"expected {live} live of {held}, and saw {entry(job.pid)}")
        measured(f"live {memory['live']} ({live}), cached {memory['cached']} ({held - live})")
        assert memory["cached"] == held - live
        return memory

    return shows


def empty(job, code=0):
    return document("empty-cache", job.pid, code=code)["results"][0]


def test_cupy_is_exact_and_returns_its_cache(start, shows, measured):
    job = start(PUPPET)
    assert job(f"import cupy; {AGENT_IS_LOADED}") is False
    live, held = job(CUPY)
    shows(job, live, held)
    used, result = smi_used()[job.pid], empty(job)
    measured(f"returned {mib(result['returned'])}; nvidia-smi fell by {mib(used - smi_used()[job.pid])}")
    assert result["returned"] == held - job("pool.total_bytes()") == 300 * MIB
    assert used - smi_used()[job.pid] == 300 * MIB


def test_a_cupy_graph_keeps_the_cache(start, shows):
    job = start(PUPPET)
    live, held = job(CUPY)
    job("""
        stream = cupy.cuda.Stream(non_blocking=True)
        stream.begin_capture()
        graph = stream.end_capture()
    """)
    assert empty(job)["returned"] == 0
    assert shows(job, live, held)["releasable"] == 0


def test_the_limits_that_are_published_are_the_allocators_own(puppet):
    job = puppet()
    job(CUPY)
    job("""
        torch.cuda.set_per_process_memory_fraction(0.01)
        pool.set_limit(size=500 * MIB)
        kept = block(512)
        def fits(size):
            try:
                return block(size) is not None
            except torch.cuda.OutOfMemoryError:
                return False
    """)

    def limits():
        sample = json.loads(vramscope("record", "-", "--count", 1).splitlines()[-1])
        channels = sample["processes"].get(str(job.pid), {}).get("channels", ())
        found = {pool["backend"]: pool.get("limit") for each in channels for pool in each["pools"]}
        return found.get("pytorch") and found.get("cupy") and found

    shown = wait_for(limits)
    assert shown["cupy"] == 500 * MIB
    assert job(f"[fits({shown['pytorch']} + change) for change in (-8 * MIB, MIB)]") == [True, False]


def test_jax_is_exact_and_says_that_it_cannot_release(start, shows):
    job = start(PUPPET, environment={"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.05"})
    assert job(f"import jax, numpy; {AGENT_IS_LOADED}") is False
    assert job("jax._src.xla_bridge.backends_are_initialized()") is False
    live, held = job("""
        array = jax.device_put(numpy.zeros(100 << 20, "u1")).block_until_ready()
        [jax.devices()[0].memory_stats()[name] for name in ("bytes_in_use", "pool_bytes")]
    """)
    assert live >= 100 * MIB
    assert shows(job, live, held)["releasable"] == 0
    assert "XLA_PYTHON_CLIENT_PREALLOCATE=false" in empty(job, code=1)["error"]


def test_pytorch_and_cupy_add_up(puppet, shows):
    job = puppet()
    shows(job, *map(sum, zip(job(TORCH), job(CUPY))))
    assert empty(job)["returned"] == 500 * MIB


def test_attaching_late(puppet, shows):
    job = puppet(attached=False)
    job("""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            block(128 * MIB).zero_()
    """)
    figures = list(map(sum, zip(job(TORCH), job(CUPY))))
    job(f"import sys; sys.path.append({vramscope('python-path').strip()!r})")
    job("import vramscope; vramscope.attach()")
    shows(job, *figures)
    result = empty(job)
    # All but the graph's pool and CuPy's cache, which an earlier CuPy graph could point into.
    assert result["predicted"] == result["returned"] == 200 * MIB
    job("graph.replay(); torch.cuda.synchronize()")


def test_a_cupy_graph_from_before_attaching_still_launches(start, shows):
    job = start(PUPPET, attached=False)
    live, held = job("""
        import cupy
        pool, stream = cupy.get_default_memory_pool(), cupy.cuda.Stream(non_blocking=True)
        with stream:
            ones, result = cupy.ones(16 << 20, "f4"), cupy.zeros(16 << 20, "f4")
            cupy.add(ones + ones, ones, out=result)  # Compiles the kernel, and caches the temporary's block.
            result.fill(0)
            stream.synchronize()
            stream.begin_capture()
            cupy.add(ones + ones, ones, out=result)
            graph = stream.end_capture()
        [pool.used_bytes(), pool.total_bytes()]
    """)
    job(f"import sys; sys.path.append({vramscope('python-path').strip()!r})")
    job("import vramscope; vramscope.attach()")
    assert held > live and shows(job, live, held)["releasable"] == 0
    assert empty(job)["returned"] == 0
    assert job("graph.launch(stream); stream.synchronize(); float(result[-1])") == 3


def test_attaching_during_a_capture_frees_nothing_until_it_ends(puppet):
    job = puppet(attached=False)
    job(f"import sys; sys.path.append({vramscope('python-path').strip()!r})")
    job("""
        import vramscope
        counter, graph = block(1).zero_().add_(1), torch.cuda.CUDAGraph()
        block(200 * MIB)
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.Stream())
        graph.capture_begin()
        counter.add_(1)
        vramscope.attach()
    """)
    assert "capturing" in document("empty-cache", job.pid, "--timeout", 3, code=1)["results"][0]["error"]
    assert job("graph.capture_end(); graph.replay(); counter.item()") == 2
    assert empty(job)["returned"] == 200 * MIB


def test_a_job_under_the_hook(start, shows, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    python = str(tmp_path / "env" / "bin" / "python")
    installed = subprocess.check_output([VRAMSCOPE, "hook", "install", "--json", "--python", python])
    assert json.loads(installed)["site"].startswith(str(tmp_path))
    # This Python may be a venv itself, whose packages --system-site-packages would not reach.
    job = start(Job([python, str(PUPPET)], {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}))
    job(PRELUDE)
    assert job(AGENT_IS_LOADED) is False
    shows(job, *job(TORCH))
    from_pip = importlib.util.find_spec("vramscope")
    assert (from_pip.origin if from_pip else "_vramscope_hook") in job("sys.modules['vramscope'].__file__")
