"""CuPy and JAX, alone and beside PyTorch, and attaching from code."""

import json

from world import ATTACH, CACHING, CONTEXT, MIB, THREADS, Job, entry_when, events, run, wait_for, within

CUPY = "import cupy; array = cupy.empty(10 * MIB); cupy.empty(30 * MIB)"
OWN_POOL = "import cupy; cupy.cuda.set_allocator(cupy.cuda.MemoryPool().malloc)"
JAX = "import jax; jax.allocate(24 * MIB)"


def shows(job, live, cached):
    """The job's memory, once it has these MiB live and cached."""

    def is_so(entry):
        return (entry["memory"]["live"], entry["memory"]["cached"]) == (live * MIB, cached * MIB)

    return entry_when(job.pid, is_so)["memory"]


def empty(job):
    return run(f"empty-cache {job.pid} --timeout 60")


def has_limits(job, **mib):
    """Waits until the job's pools that hold memory have these limits, in whole MiB."""

    def limits():
        sample = json.loads(run("record - --count 1").ok().splitlines()[-1])
        channels = sample["processes"][str(job.pid)].get("channels", ())
        pools = [pool for each in channels for pool in each["pools"] if pool["live"] + pool["cached"]]
        return {pool["backend"]: pool.get("limit") and pool["limit"] // MIB for pool in pools}

    wait_for(lambda: limits() == mib)


@within("two-gpus")
def test_each_pool_publishes_the_limit_that_it_has_now():
    setting = {"PYTORCH_CUDA_ALLOC_CONF": "per_process_memory_fraction: .5,max_split_size_mb:64"}
    job = Job.attached(JAX, CUPY, CACHING, **setting)
    total = 80 * 1024  # As the stand-in's CUDA reports it.
    has_limits(job, jax=1024, cupy=None, pytorch=total // 2)
    job.run("torch.cuda.set_per_process_memory_fraction(0.25)")
    job.run("cupy.get_default_memory_pool().set_limit(size=500 * MIB)")
    has_limits(job, jax=1024, cupy=500, pytorch=total // 4)
    job.run(f"torch.cuda.set_per_process_memory_fraction(1.0); {OWN_POOL}; more = cupy.empty(MIB)")
    has_limits(job, jax=1024, cupy=None, pytorch=None)
    assert events(job.pid) == ["context gpu=0"]
    # It may have set another before it was attached.
    has_limits(Job.plain(CACHING, ATTACH, **setting), pytorch=None)


@within("two-gpus")
def test_importing_them_or_using_jax_on_the_cpu_starts_nothing():
    job = Job.attached("import cupy, jax", OWN_POOL)
    assert job.run("len(jax.xla_bridge._backends)") == 0
    job.run("os.environ['JAX_PLATFORMS'] = 'cpu'; jax.xla_bridge.backends()")
    assert job.run(f"{THREADS}, 'libcuda' in open('/proc/self/maps').read()") == [1, False]


@within("two-gpus")
def test_cupy_on_gpu_1_is_read_and_emptied_with_no_context_on_gpu_0():
    job = Job.attached("import cupy; cupy.cuda.runtime.setDevice(1)", CUPY)
    assert job.run("cupy.cuda.get_allocator() == cupy.get_default_memory_pool().malloc")
    job.run("splits_a_block = cupy.empty(20 * MIB); cupy.empty(64 * MIB)")
    memory = shows(job, 30, 74)
    assert (memory["releasable"], memory["releasable_exact"]) == (74 * MIB, False)
    assert "returned 64 MiB (predicted up to 74 MiB)" in empty(job).ok()
    assert events(job.pid) == ["context gpu=1"]


@within("two-gpus")
def test_a_cupy_pool_of_the_jobs_own_is_counted():
    shows(Job.attached(OWN_POOL, CUPY), 10, 30)


@within("two-gpus")
def test_cupy_on_pytorchs_allocator_is_counted_once():
    for allocator, live, cached in (("Tensor", 10, 30), ("cupy.cuda.MemoryPool(Tensor).malloc", 40, 0)):
        shows(Job.attached(f"import cupy; cupy.cuda.set_allocator({allocator})", CUPY), live, cached)


@within("two-gpus")
def test_a_cache_that_a_cupy_graph_may_point_into_stays():
    job = Job.attached(CUPY, "cupy.cuda.Stream().begin_capture()")
    empty(job).ok()
    assert shows(job, 10, 30)["releasable"] == 0


@within("two-gpus")
def test_pytorchs_capture_holds_back_cupys_frees():
    job = Job.attached(CUPY, "torch.cuda.init(); graph = torch.cuda.CUDAGraph(); graph.capture_begin()")
    run(f"empty-cache {job.pid} --timeout 3").fails(1, "capturing a CUDA graph")
    job.run("graph.capture_end()")
    assert "returned 30 MiB" in empty(job).ok()
    assert events(job.pid) == ["context gpu=0"]


@within("two-gpus")
def test_frameworks_on_different_gpus_are_emptied():
    assert "returned 30 MiB" in empty(Job.attached(CUPY, "kept = Tensor(8 * MIB, 1)")).ok()


@within("two-gpus")
def test_jax_shows_its_split_and_says_how_to_limit_it():
    job = Job.attached(JAX)
    memory = shows(job, 24, 1000)
    assert (memory["releasable"], memory["releasable_exact"]) == (0, True)
    empty(job).fails(1, "JAX cannot release", "PREALLOCATE=false", "XLA_CLIENT_MEM_FRACTION")


@within("two-gpus")
def test_three_frameworks_add_up_and_those_that_can_release_do():
    job = Job.attached(JAX, CUPY, CACHING)
    assert shows(job, 134, 1330)["other"] == CONTEXT
    said = empty(job).ok()
    assert "returned 330 MiB" in said and "JAX cannot release" in said, said
    shows(job, 134, 1000)


@within("two-gpus")
def test_holders_names_their_arrays_their_caches_and_jaxs_weights():
    def program():
        import itertools
        import sys
        import types

        def define(module, name, *slots, **attributes):
            """The stand-ins have pools but no arrays, so this gives them the classes that are read."""
            cls = type(name, (), {"__module__": module, "__slots__": slots, **attributes})
            setattr(sys.modules.setdefault(module, types.ModuleType(module)), name, cls)

            def make(*values):
                made = cls()
                for slot, value in zip(slots, values):
                    setattr(made, slot, value)
                return made

            return make

        addresses = itertools.count(1 << 40, 1 << 30)
        memory = define("cupy.cuda.memory", "PooledMemory", "ptr", "size")
        pointer = define("cupy.cuda.memory", "MemoryPointer", "ptr", "mem")
        dtype = types.SimpleNamespace(type=type("uint8", (), {}), itemsize=1)
        form = {"shape": property(lambda it: (it.nbytes,)), "dtype": property(lambda _: dtype)}
        ndarray = define("cupy._core.core", "_ndarray_base", "data", "nbytes", **form)
        plan = define("cupy.cuda.cufft", "Plan1d", "work_area")
        jax_array = define(
            "jax._src.array", "ArrayImpl", "_arrays", aval=types.SimpleNamespace(shape=(1,), dtype=dtype)
        )
        adam = define("optax._src.transform", "ScaleByAdamState", "mu")

        def of_cupy(mib):
            address = next(addresses)
            return pointer(address, memory(address, mib << 20))

        def of_jax(mib, platform="gpu"):
            facts = {"platform": platform, "is_ready": True, "on_device_size_in_bytes": mib << 20}
            facts["unsafe_buffer_pointer"] = next(addresses)
            methods = {name: lambda value=value: value for name, value in facts.items()}
            return jax_array([types.SimpleNamespace(**methods)])

        sliver = ndarray(of_cupy(50), 4)
        sys.modules["cupy.cuda.cufft"].plans = [plan(of_cupy(40))]
        model = {"params": {"dense": of_jax(30)}}
        state = adam({"params": of_jax(20)})
        batch, in_ram = of_jax(10), of_jax(60, "cpu")

    job = Job.attached(JAX, CUPY, program, PYTHON_GIL="1")
    rows = run(f"holders {job.pid} --json --timeout 60").json()["holders"]
    kinds = [max(row["by_kind"], key=row["by_kind"].get) for row in rows]
    assert [(row["paths"], row["bytes"] // MIB, row["cause"]) for row in rows] == [
        (["sliver"], 50, "views"),
        (["CuPy's FFT plan cache"], 40, "fft_plans"),
        (["model['params']['dense']"], 30, "model"),
        (["state.mu['params']"], 20, "model"),
        (["batch"], 10, "variable"),
    ]
    assert kinds == ["tensors", "tensors", "weights", "optimizer", "tensors"]
    assert "get_plan_cache().clear()" in rows[1]["advice"][0]


@within("two-gpus")
def test_a_process_that_already_holds_memory_attaches_at_once():
    job = Job.plain(JAX, CUPY, CACHING)
    job.run("graph = torch.cuda.CUDAGraph(); graph.capture_begin(); Tensor(7 * MIB); graph.capture_end()")
    assert job.run(f"{ATTACH}; vramscope.attach(); {THREADS}") == 2
    shows(job, 134, 1337)
    assert "returned 300 MiB (predicted 300 MiB)" in empty(job).ok()


@within("two-gpus")
def test_a_cupy_cache_from_before_attaching_may_be_a_graphs_and_stays():
    late = Job.plain(CUPY, "cupy.cuda.Stream().begin_capture()", ATTACH)
    assert shows(late, 10, 30)["releasable"] == 0
    empty(late).ok()
    shows(late, 10, 30)
    in_time = Job.plain("import cupy", ATTACH, CUPY)
    assert "returned 30 MiB" in empty(in_time).ok()
