//! A GPU that shares the system's memory, as a GB10 or a Jetson does. Its driver counts page cache as used.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::job::Job;
use crate::plugged::library;
use crate::world::*;

const GIB: u64 = 1 << 30;
const TOTAL: u64 = 80 * GIB;
const GPU: &str = "gpu uuid=GPU-11111111-2222-3333-4444-000000000000 name=NVIDIA_GB10 minor=0 integrated=1";

/// Gives the system that many GiB in use and in page cache. `keys` are more for the stand-in driver.
fn machine(world: &World, system: u64, page_cache: u64, keys: &str) {
    world.remove(GPU);
    world.add(&format!("{GPU} system={} page_cache={} {keys}", system * GIB, page_cache * GIB));
    meminfo(world, system * GIB + CONTEXT, page_cache * GIB);
    Ran::of(Command::new("mount").args(["--bind", "meminfo", "/proc/meminfo"])).ok();
}

/// The kernel's figures do not follow the stand-in driver's, so a test says what they are when it matters.
fn meminfo(world: &World, used: u64, page_cache: u64) {
    let [total, free, available] = [TOTAL, TOTAL - used - page_cache, TOTAL - used].map(|size| size >> 10);
    world.write(
        "meminfo",
        &format!("MemTotal: {total} kB\nMemFree: {free} kB\nMemAvailable: {available} kB\n"),
    );
}

fn rust_job(gib: u64) -> Ran {
    let example = Path::new(VRAMSCOPE).with_file_name("examples/job");
    Ran::of(Command::new(example).args(["--need-mib", &(gib << 10).to_string()]))
}

fn python_job(world: &World, code: &str) -> Ran {
    let script = world.write("train.py", &format!("from antics import *; GIB = 1 << 30\n{code}"));
    Ran::of(vramscope("run --").arg(python()).arg(script))
}

/// The latest report, whose summary must blame no process that is not there.
fn report() -> Value {
    let report = run("oom --json").json()["reports"][0].clone();
    let text = report["text"].to_string();
    assert!(text.contains("System memory, which the GPU shares") && !text.contains("cannot be"), "{text}");
    report
}

fn verdict(report: &Value) -> Value {
    json!([report["cause"], report["culprit"]["id"], report["remedies"][0]["id"]])
}

#[test]
fn page_cache_is_no_reason_to_refuse_and_is_blamed_on_nobody() {
    within("unified", |world| {
        machine(world, 1, 75, "");
        rust_job(8).ok();
        assert_eq!(run("oom --json").json()["reports"], json!([]));

        for fail in [&(|| rust_job(79)) as &dyn Fn() -> Ran, &|| python_job(world, "Tensor(79 * GIB)")] {
            assert_eq!(fail().code, 1);
            let report = report();
            assert_eq!(verdict(&report), json!(["live", "request", "pieces"]));
            says(
                &report["text"].to_string().into(),
                "78.5 GiB available of 80.0 GiB, counting 75.0 GiB of page cache",
            );
        }
    });
}

#[test]
fn what_the_system_uses_is_named_as_system_memory() {
    within("unified", |world| {
        machine(world, 60, 10, "");
        // The last reaches no observer, and NVML has no figure to confirm it by.
        let unobserved =
            "Tensor(MIB); raise RuntimeError('CUDA out of memory. Tried to allocate 30.00 GiB.')";
        for code in [None, Some("Tensor(30 * GIB)"), Some(unobserved)] {
            let ran = code.map_or_else(|| rust_job(30), |code| python_job(world, code));
            let report = report();
            assert_eq!(verdict(&report), json!(["system", "system", "free_system"]), "{ran:?}");
            says(&report["culprit"]["text"], "60.0 GiB of the system memory that the GPU shares");
            assert_eq!(ran.err.contains("Advice: Free system memory"), code.is_some(), "{ran:?}");
        }
        says(&Document(run("doctor --json").json()).findings("oom")[0]["evidence"], "system memory");
    });
}

#[test]
fn a_driver_that_does_not_reclaim_page_cache_is_told_from_a_full_system() {
    within("unified", |world| {
        machine(world, 1, 70, "reclaim=0");
        for fail in [&(|| rust_job(12)) as &dyn Fn() -> Ran, &|| python_job(world, "Tensor(12 * GIB)")] {
            assert_eq!(fail().code, 1);
            assert_eq!(verdict(&report()), json!(["system", "page_cache", "drop_page_cache"]));
        }
        // Here the driver was never asked.
        python_job(world, "torch.cuda.fraction = 0.1; Tensor(12 * GIB)");
        assert_eq!(report()["cause"], "limit");
    });
}

#[test]
fn nothing_is_to_be_moved_to_the_cpu_which_has_the_same_memory() {
    within("unified", |world| {
        machine(world, 1, 5, "");
        meminfo(world, 71 * GIB + CONTEXT, 5 * GIB);
        python_job(world, "replay = [Tensor(10 * GIB) for _ in range(7)]; Tensor(20 * GIB)");
        let report = report();
        assert_eq!(report["advice"], "Delete `replay` once it has been used.");
        says(&report["holders"]["holders"][0]["advice"][0], "it would take the same system memory");
    });
}

#[test]
fn under_our_allocator_pytorch_gets_the_page_cache_and_the_same_report() {
    within("unified", |world| {
        machine(world, 60, 19, "");
        let mut command = vramscope("run --allocator --");
        let mut job = Job::puppet(command.arg(python()).env("VRAMSCOPE_LIBRARY", library()), "import ctypes");
        job.run("kept = Tensor(1 << 30); allocate = ctypes.CDLL(os.environ['VRAMSCOPE_ALLOCATOR']).vramscope_alloc");
        meminfo(world, 61 * GIB + CONTEXT, 18 * GIB);
        job.run("allocate(ctypes.create_string_buffer(8), ctypes.c_size_t(30 << 30), 0, None)");
        let report = report();
        assert_eq!(
            json!([report["cause"], report["errors"], report["memory"]["live"]]),
            json!(["system", 1, GIB])
        );
    });
}

#[test]
fn pick_and_a_profile_go_by_the_system_memory_that_is_available() {
    within("unified", |world| {
        machine(world, 20, 55, "");
        assert_eq!(run("pick").ok(), "0\n");
        assert_eq!(run("pick --min-free 50G").ok(), "0\n");
        run("pick --min-free 70G").fails(1, &["has 59.5 GiB of system memory"]);

        let mut job = Job::attached("kept = Tensor(2 << 30); from vramscope.profile import recording");
        meminfo(world, 30 * GIB, 45 * GIB);
        // What it holds and what is available, less the twentieth that is left to the system.
        assert_eq!(job.run("recording._room(0)"), json!([(2 + 50 - 4) * GIB, false, CONTEXT]));
    });
}

#[test]
fn a_gpu_with_memory_of_its_own_never_counts_the_systems() {
    within("two-gpus", |world| {
        meminfo(world, GIB, 70 * GIB);
        Ran::of(Command::new("mount").args(["--bind", "meminfo", "/proc/meminfo"])).ok();
        python_job(world, "torch.cuda.elsewhere = 61 * GIB; Tensor(30 * GIB)");
        let report = &run("oom --json").json()["reports"][0];
        assert_eq!(json!([report["cause"], report["memory"]["page_cache"]]), json!(["neighbours", null]));
        assert!(!report["text"].to_string().contains("ystem memory"));
    });
}
