//! The allocator's C interface, and `vramscope run --allocator`.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;

use crate::job::Job;
use crate::world::*;

/// `cargo test` builds the library here, and only `cargo build` copies it beside the executable.
pub fn library() -> PathBuf {
    Path::new(VRAMSCOPE).with_file_name("deps/libvramscope.so")
}

fn plugged() -> Command {
    let mut command = vramscope("run --allocator --");
    command.arg(python()).env("VRAMSCOPE_LIBRARY", library());
    command
}

pub fn build_and_run(compiler: &str, source: &str, library: &Path) {
    let mut build = Command::new(compiler);
    build.args(["-Wall", "-Werror", "-o", "caller", &format!("-I{ROOT}/include")]);
    let driver = Path::new(&std::env::var_os("LD_LIBRARY_PATH").unwrap()).join("libcuda.so.1");
    Ran::of(build.arg(format!("{ROOT}/tests/callers/{source}")).args([library, &driver])).ok();
    Ran::of(&mut Command::new("./caller")).ok();
}

#[test]
fn a_c_program_gets_buffers_figures_and_error_codes() {
    within("two-gpus", |_| build_and_run("cc", "buffers.c", &library()));
}

#[test]
fn the_driver_is_used_when_the_toolkits_stub_comes_first_on_the_library_path() {
    within("two-gpus", |world| {
        // Like the toolkit's, it bears the driver's name inside and returns CUDA_ERROR_STUB_LIBRARY.
        world.write("stubs/stub.c", "int cuInit(unsigned flags) { return 34; }");
        let build = "-shared -fPIC -Wl,-soname,libcuda.so.1 -o stubs/libcuda.so stubs/stub.c";
        Ran::of(Command::new("cc").args(build.split(' '))).ok();
        let stubs = world.directory.join("stubs");
        let path = format!("{}:{}", stubs.display(), std::env::var("LD_LIBRARY_PATH").unwrap());

        let mut job = Job::puppet(plugged().env("LD_LIBRARY_PATH", &path), "kept = Tensor(8 * MIB)");
        entry_when(job.pid, |entry| entry["source"] == "allocator" && entry["memory"]["live"] == 8 * MIB);
        let maps = job.run("open('/proc/self/maps').read()");
        let is_harm =
            |line: &&str| line.contains("stubs/") || line.contains("[stack]") && line.contains("rwx");
        assert_eq!(maps.as_str().unwrap().lines().find(is_harm), None);

        let example = || Command::new(Path::new(VRAMSCOPE).with_file_name("examples/job"));
        assert!(Ran::of(example().env("LD_LIBRARY_PATH", &path)).ok().starts_with("ok"));
        // A file that cannot be loaded hides a real driver too.
        world.write("stubs/libcuda.so.1", "");
        let ran = Ran::of(example().env("LD_LIBRARY_PATH", &path));
        assert!(ran.code == 1 && ran.err.contains("libcuda.so.1 was not found"), "{ran:?}");
    });
}

#[test]
#[ignore = "needs a C++ compiler"]
fn cxx_catches_out_of_memory_and_graph_pools_hold_their_memory() {
    within("two-gpus", |_| build_and_run("c++", "hooks.cpp", &library()));
}

#[test]
fn the_monitor_counts_it_once_names_its_holders_and_empties_it() {
    within("two-gpus", |_| {
        let job = Job::puppet(&mut plugged(), "kept = Tensor(128 * MIB); Tensor(256 * MIB)");
        let entry = entry_when(job.pid, |entry| entry["memory"]["cached"].as_u64() >= Some(256 * MIB));
        let memory = &entry["memory"];
        assert_eq!(
            json!([entry["source"], memory["live"], memory["other"], memory["releasable_exact"]]),
            json!(["allocator", 128 * MIB, CONTEXT, true])
        );
        let report = run(&format!("holders {} --json", job.pid)).json();
        assert_eq!(json!([report["live"], report["holders"][0]["paths"]]), json!([128 * MIB, ["kept"]]));
        let result = &run(&format!("empty-cache {} --json", job.pid)).json()["results"][0];
        assert!(result["returned"].as_u64() >= Some(256 * MIB), "{result}");
        assert_eq!([&result["returned"], &result["driver_returned"]], [&memory["releasable"]; 2]);
    });
}

#[test]
fn the_job_still_reads_resets_and_empties() {
    within("two-gpus", |_| {
        let mut job = Job::puppet(&mut plugged(), "kept = Tensor(128 * MIB); Tensor(256 * MIB)");
        job.run("def mib(name): return [torch._C._cuda_memoryStats(0)[name]['all'][key] // MIB for key in ('current', 'peak')]");
        assert_eq!(job.run("mib('allocated_bytes')"), json!([128, 384]));
        job.run("del kept; torch.cuda.empty_cache(); torch._C._cuda_resetPeakMemoryStats(0)");
        assert_eq!(job.run("mib('allocated_bytes'), mib('reserved_bytes')"), json!([[0, 0], [0, 0]]));
    });
}

#[test]
fn the_cache_of_an_external_stream_is_returned_after_the_stream_is_destroyed() {
    within("two-gpus", |_| {
        let mut job = Job::puppet(&mut plugged(), "kept = Tensor(8 * MIB)");
        let code = "driver, ours = ctypes.CDLL('libcuda.so.1'), ctypes.CDLL(os.environ['VRAMSCOPE_LIBRARY'])
context, stream, buffer = (ctypes.c_void_p() for _ in range(3))
driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0); driver.cuCtxSetCurrent(context)
driver.cuStreamCreate(ctypes.byref(stream), 1); torch.cuda.ExternalStream(stream.value)
ours.vramscope_alloc(ctypes.byref(buffer), ctypes.c_size_t(64 * MIB), 0, stream); ours.vramscope_free(buffer, 0)
driver.cuStreamDestroy_v2(stream)";
        job.run(code);
        assert_eq!(
            run(&format!("empty-cache {} --json", job.pid)).json()["results"][0]["returned"],
            64 * MIB
        );
    });
}

#[test]
fn subprocesses_and_early_forks_get_allocators_of_their_own() {
    within("two-gpus", |_| {
        let mut parent = Job::puppet(&mut plugged(), "");
        assert_eq!(parent.run("len(os.listdir('/proc/self/task'))"), 1);
        let children = "[spawn(8 * MIB), *forks(1, prepare=lambda: globals().update(own=Tensor(8 * MIB)))]";
        for pid in parent.pids(children) {
            entry_when(pid, |entry| entry["source"] == "allocator" && entry["memory"]["live"] == 8 * MIB);
        }
    });
}

#[test]
fn what_cannot_work_gives_a_remedy() {
    within("two-gpus", |_| {
        let mut job = Job::puppet(&mut plugged(), "torch.backends.cudnn.benchmark = False");
        for code in ["torch.backends.cudnn.benchmark = True", "torch._C._cuda_memorySnapshot()"] {
            job.tell(code);
            says(&job.read()["error"], "or run without --allocator");
        }
    });
}

#[test]
fn a_swap_that_fails_ends_the_job() {
    within("two-gpus", |world| {
        let script = "try: import torch\nexcept Exception: pass";
        let junk = world.write("junk.so", "not a library");
        Ran::of(plugged().args(["-c", script]).env("VRAMSCOPE_LIBRARY", junk))
            .fails(1, &["cannot replace PyTorch's allocator", "junk.so"]);
        Ran::of(plugged().env("VRAMSCOPE_ATTACH", "0")).fails(2, &["VRAMSCOPE_ATTACH"]);
    });
}

#[test]
fn the_library_is_looked_for_near_the_executable() {
    within("two-gpus", |world| {
        let executable = world.write("bin/vramscope", "");
        std::fs::copy(VRAMSCOPE, &executable).unwrap();
        let ask = || {
            Ran::of(Command::new(&executable).args("run --allocator printenv VRAMSCOPE_ALLOCATOR".split(' ')))
        };
        ask().fails(1, &["libvramscope.so", "cargo build --release", "VRAMSCOPE_LIBRARY"]);
        let older = world.write("lib/python3.9/site-packages/vramscope/libvramscope.so", "");
        std::fs::File::open(older).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        for place in ["lib/python3.12/site-packages/vramscope", "vramscope", "lib", "bin"] {
            let path = world.write(&format!("{place}/libvramscope.so"), "");
            assert_eq!(Path::new(ask().ok().trim()), path);
        }
        Ran::of(plugged().env("VRAMSCOPE_LIBRARY", "absent.so")).fails(1, &["absent.so"]);
    });
}

#[test]
fn a_cache_that_a_cupy_graph_may_point_into_is_not_emptied() {
    within("two-gpus", |_| {
        let mut job =
            Job::puppet(&mut plugged(), "kept = Tensor(8 * MIB); import cupy; stream = cupy.cuda.Stream()");
        let empty = format!("empty-cache {}", job.pid);
        job.run("stream.begin_capture(); cupy.empty(MIB); stream.end_capture(); Tensor(64 * MIB)");
        assert!(run(&empty).ok().contains("returned 64 MiB"));
        job.run("cupy.cuda.set_allocator(Tensor); stream.begin_capture(); cupy.empty(64 * MIB); stream.end_capture()");
        run(&empty).fails(1, &["CuPy graph"]);
        entry_when(job.pid, |entry| entry["memory"]["releasable"] == 0 && entry["memory"]["cached"] != 0);
    });
}
