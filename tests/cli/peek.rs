//! The split of jobs that nobody prepared.

use std::process::Command;

use serde_json::{Value, json};

use crate::job::Job;
use crate::terminal::Terminal;
use crate::world::*;

/// Loads a copy of the stand-in allocator library, and defines `use` to fill it in.
const NATIVE: &str = r#"
import shutil
path = shutil.copy(os.environ["LD_LIBRARY_PATH"] + "/libc10_cuda.so", f"./libc10_cuda-{os.getpid()}.so")
c10, kept = ctypes.CDLL(path), []
def use(*sizes):
    c10.c10_init(len(sizes))
    for ordinal, (live, cached) in enumerate(sizes):
        if live + cached:
            kept.append(Tensor((live + cached) * MIB, ordinal))
            c10.c10_set(ordinal, ctypes.c_int64(live * MIB), ctypes.c_int64(cached * MIB))
"#;

pub fn job(code: &str) -> Job {
    Job::plain(&format!("{NATIVE}{code}"))
}

/// Each of the job's GPUs, with its live MiB.
fn live(pid: u32) -> Value {
    let row =
        |entry: &&Value| json!([entry["gpu"], entry["memory"]["live"].as_u64().map(|bytes| bytes / MIB)]);
    look().entries(pid).iter().map(row).collect()
}

#[test]
fn a_plain_job_shows_its_split_with_releasable_as_a_bound() {
    within("two-gpus", |_| {
        let job = job("use((0, 0), (100, 300))");
        let document = look();
        let entry = document.entry(job.pid);
        assert_eq!(json!([entry["gpu"], entry["source"], entry["attached"]]), json!([1, "peek", false]));
        let figures =
            ["live", "cached", "releasable", "releasable_exact", "other"].map(|name| &entry["memory"][name]);
        assert_eq!(json!(figures), json!([100 * MIB, 300 * MIB, 300 * MIB, false, CONTEXT]));
        assert!(run("--once").ok().contains("≤300M"));
        assert!(Document(run("--json --no-peek").json()).entry(job.pid)["memory"]["live"].is_null());

        run(&format!("empty-cache {}", job.pid)).fails(1, &["not attached", "vramscope attach"]);
        let mut terminal = Terminal::open("");
        terminal.shows("peeked");
        terminal.press("E");
        terminal.shows("no thread of the CUDA driver");
    });
}

#[test]
fn no_peek_is_obeyed_wherever_it_stands_in_a_query() {
    within("two-gpus", |_| {
        let _job = job("use((100, 300))");
        let query = "--query-compute-apps=live_memory --format=csv,noheader";
        assert_eq!(run(&format!("--readonly {query}")).ok(), "100 MiB\n");
        for arguments in ["--no-peek {}", "{} --no-peek", "smi --no-peek {}", "--readonly --no-peek smi {}"] {
            assert_eq!(run(&arguments.replace("{}", query)).ok(), "[N/A]\n", "{arguments}");
        }
        run("--no-peek pmon -c 1").ok();
    });
}

#[test]
fn a_library_that_was_replaced_or_deleted_is_still_read() {
    within("two-gpus", |_| {
        let mut job = job("use((100, 300)); os.remove(path)");
        assert_eq!(live(job.pid), json!([[0, 100]]));
        job.run("open(path, 'w').write('another release')");
        assert_eq!(live(job.pid), json!([[0, 100]]));
    });
}

#[test]
fn visible_devices_set_in_code_are_followed() {
    within("eight-gpus", |_| {
        let uuids = "GPU-11111111-2222-3333-4444-000000000006,GPU-11111111-2222-3333-4444-000000000002";
        for devices in ["6,2", uuids] {
            // NVML opens every GPU, as it does when PyTorch counts them.
            let job = job(&format!(
                "os.environ['CUDA_VISIBLE_DEVICES'] = '{devices}'; use((100, 300), (200, 200))\n\
                 files = [open(f'/dev/nvidia{{minor}}') for minor in range(8)]"
            ));
            assert_eq!(live(job.pid), json!([[2, 200], [6, 100]]));
        }
    });
}

#[test]
fn jobs_in_a_container_are_read_from_the_host() {
    within("two-gpus", |world| {
        let mut container = Command::new("unshare");
        container.args([
            "--pid",
            "--fork",
            "--mount-proc",
            "--ipc",
            "--net",
            VRAMSCOPE,
            "run",
            "--",
            &python(),
        ]);
        let mut inside = Job::puppet(&mut container, NATIVE);
        inside.run("device = open('/dev/nvidia1'); c10.c10_init(1); c10.c10_set(0, ctypes.c_int64(100 * MIB), ctypes.c_int64(0))");
        let is_inside = |pid: &u32| {
            std::fs::read_link(format!("/proc/{pid}/ns/pid"))
                .ok()
                .zip(std::fs::read_link("/proc/1/ns/pid").ok())
                .is_some_and(|(its, ours)| its != ours)
        };
        let pid = (inside.pid..inside.pid + 50).find(is_inside).unwrap();
        world.add(&format!("process gpu=1 pid={pid} used={}", 700 * MIB));
        assert_eq!(live(pid), json!([[1, 100]]));

        // A channel, where there is one, wins.
        inside.run("torch.cuda.init()");
        assert_eq!(entry_when(pid, |entry| entry["source"] == "agent")["memory"]["live"], 0);
    });
}

#[test]
fn findings_use_peeked_figures() {
    within("two-gpus", |_| {
        let _job = job("torch.cuda.set_device(0); use((0, 0), (100, 0))");
        let finding = finding_of("stray_context");
        says(&finding["evidence"], "no tensor was ever allocated");
    });
}

#[test]
fn every_doubt_is_unknown_with_its_reason() {
    within("two-gpus", |_| {
        for (code, reason) in [
            ("use((100, 0)); name = b'CudaMallocAsyncAllocator'; c10.c10_rename(name)", "cudaMallocAsync"),
            ("use((100, 0)); name = b'CUDAPluggableAllocator'; c10.c10_rename(name)", "another allocator"),
            ("use((0, 0)); torch.cuda.set_device(0)", "allocated nothing"),
            (
                "use((100, 0)); c10.c10_set(0, ctypes.c_int64(60 << 30), ctypes.c_int64(0))",
                "counters say 60.0 GiB",
            ),
        ] {
            let job = job(code);
            let document = look();
            assert!(document.entry(job.pid)["memory"]["live"].is_null());
            says(&document.entry(job.pid)["unknown_reason"], reason);
        }
    });
}
