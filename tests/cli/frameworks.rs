//! CuPy and JAX, alone and beside PyTorch, and attaching from code.

use serde_json::{Value, json};

use crate::job::{ATTACH, CACHING, Job, THREADS};
use crate::world::*;

const CUPY: &str = "import cupy; array = cupy.empty(10 * MIB); cupy.empty(30 * MIB)";
const JAX: &str = "import jax; jax.allocate(24 * MIB)";

/// The job's memory, once it has these MiB live and cached.
#[track_caller]
fn shows(job: &Job, live: u64, cached: u64) -> Value {
    let is_so =
        |entry: &Value| entry["memory"]["live"] == live * MIB && entry["memory"]["cached"] == cached * MIB;
    entry_when(job.pid, is_so)["memory"].take()
}

fn empty(job: &Job) -> Ran {
    run(&format!("empty-cache {} --timeout 60", job.pid))
}

#[test]
fn importing_them_or_using_jax_on_the_cpu_starts_nothing() {
    within("two-gpus", |_| {
        let mut job =
            Job::attached("import cupy, jax; cupy.cuda.set_allocator(cupy.cuda.MemoryPool().malloc)");
        assert_eq!(job.run("len(jax.xla_bridge._backends)"), 0);
        job.run("os.environ['JAX_PLATFORMS'] = 'cpu'; jax.xla_bridge.backends()");
        assert_eq!(
            job.run(&format!("{THREADS}, 'libcuda' in open('/proc/self/maps').read()")),
            json!([1, false])
        );
    });
}

#[test]
fn cupy_on_gpu_1_is_read_and_emptied_with_no_context_on_gpu_0() {
    within("two-gpus", |world| {
        let mut job = Job::attached(&format!("import cupy; cupy.cuda.runtime.setDevice(1); {CUPY}"));
        assert_eq!(job.run("cupy.cuda.get_allocator() == cupy.get_default_memory_pool().malloc"), true);
        job.run("splits_a_block = cupy.empty(20 * MIB); cupy.empty(64 * MIB)");
        let memory = shows(&job, 30, 74);
        assert_eq!(json!([memory["releasable"], memory["releasable_exact"]]), json!([74 * MIB, false]));
        assert!(empty(&job).ok().contains("returned 64 MiB (predicted up to 74 MiB)"));
        assert_eq!(world.events(job.pid), ["context gpu=1"]);
    });
}

#[test]
fn a_cupy_pool_of_the_jobs_own_is_counted() {
    within("two-gpus", |_| {
        let own = "import cupy; cupy.cuda.set_allocator(cupy.cuda.MemoryPool().malloc)";
        shows(&Job::attached(&format!("{own}; {CUPY}")), 10, 30);
    });
}

#[test]
fn cupy_on_pytorchs_allocator_is_counted_once() {
    within("two-gpus", |_| {
        for (allocator, live, cached) in [("Tensor", 10, 30), ("cupy.cuda.MemoryPool(Tensor).malloc", 40, 0)]
        {
            shows(
                &Job::attached(&format!("import cupy; cupy.cuda.set_allocator({allocator}); {CUPY}")),
                live,
                cached,
            );
        }
    });
}

#[test]
fn a_cache_that_a_cupy_graph_may_point_into_stays() {
    within("two-gpus", |_| {
        let job = Job::attached(&format!("{CUPY}; cupy.cuda.Stream().begin_capture()"));
        empty(&job).ok();
        assert_eq!(shows(&job, 10, 30)["releasable"], 0);
    });
}

#[test]
fn pytorchs_capture_holds_back_cupys_frees() {
    within("two-gpus", |world| {
        let mut job = Job::attached(&format!(
            "{CUPY}; torch.cuda.init(); graph = torch.cuda.CUDAGraph(); graph.capture_begin()"
        ));
        run(&format!("empty-cache {} --timeout 3", job.pid)).fails(1, &["capturing a CUDA graph"]);
        job.run("graph.capture_end()");
        assert!(empty(&job).ok().contains("returned 30 MiB"));
        assert_eq!(world.events(job.pid), ["context gpu=0"]);
    });
}

#[test]
fn frameworks_on_different_gpus_are_refused() {
    within("two-gpus", |_| {
        empty(&Job::attached(&format!("{CUPY}; kept = Tensor(8 * MIB, 1)"))).fails(1, &["several GPUs"]);
    });
}

#[test]
fn jax_shows_its_split_and_says_how_to_limit_it() {
    within("two-gpus", |_| {
        let job = Job::attached(JAX);
        let memory = shows(&job, 24, 1000);
        assert_eq!(json!([memory["releasable"], memory["releasable_exact"]]), json!([0, true]));
        empty(&job).fails(1, &["JAX cannot release", "PREALLOCATE=false", "XLA_CLIENT_MEM_FRACTION"]);
    });
}

#[test]
fn three_frameworks_add_up_and_those_that_can_release_do() {
    within("two-gpus", |_| {
        let job = Job::attached(&[JAX, CUPY, CACHING].join("; "));
        assert_eq!(shows(&job, 134, 1330)["other"], CONTEXT);
        let said = empty(&job).ok();
        assert!(said.contains("returned 330 MiB") && said.contains("JAX cannot release"), "{said}");
        shows(&job, 134, 1000);
    });
}

#[test]
fn a_process_that_already_holds_memory_attaches_at_once() {
    within("two-gpus", |_| {
        let mut job = Job::plain(&[JAX, CUPY, CACHING].join("; "));
        job.run(
            "graph = torch.cuda.CUDAGraph(); graph.capture_begin(); Tensor(7 * MIB); graph.capture_end()",
        );
        job.run(&format!("sys.path.append(subprocess.getoutput('{VRAMSCOPE} python-path'))"));
        assert_eq!(
            job.run(&format!("import vramscope; vramscope.attach(); vramscope.attach(); {THREADS}")),
            2
        );
        shows(&job, 134, 1337);
        assert!(empty(&job).ok().contains("returned 300 MiB (predicted 300 MiB)"));
    });
}

#[test]
fn a_cupy_cache_from_before_attaching_may_be_a_graphs_and_stays() {
    within("two-gpus", |_| {
        let late = Job::plain(&format!("{CUPY}; cupy.cuda.Stream().begin_capture(); {ATTACH}"));
        assert_eq!(shows(&late, 10, 30)["releasable"], 0);
        empty(&late).ok();
        shows(&late, 10, 30);
        let in_time = Job::plain(&format!("import cupy; {ATTACH}; {CUPY}"));
        assert!(empty(&in_time).ok().contains("returned 30 MiB"));
    });
}
