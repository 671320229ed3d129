//! Findings about living jobs and about GPUs.

use rustix::process::Signal;
use serde_json::json;

use crate::job::Job;
use crate::world::*;

/// Each reading of the agent's clock takes it on by a second, and adds to `losses`.
pub const LEAK: &str = "from vramscope._runtime.stdlib import time as clock\n\
    ticks = iter(range(int(time.monotonic()) + 2, 1 << 60))\n\
    clock.monotonic = lambda: losses.append(Tensor(20 * MIB)) or next(ticks)";

#[test]
fn one_look_sees_a_leak_in_the_jobs_own_history() {
    within("two-gpus", |_| {
        let mut job = Job::attached("losses = [Tensor(2 * MIB)]");
        job.run(LEAK);
        let finding = finding_of("growing");
        let facts = ["pids", "severity", "part"].map(|name| &finding[name]);
        assert_eq!(json!(facts), json!([[job.pid], "problem", "live"]));
        // The window may begin before the leak did.
        assert!(
            (1000 * MIB..=1200 * MIB).contains(&finding["bytes_per_minute"].as_u64().unwrap()),
            "{finding}"
        );
        says(&finding["evidence"], "full in about");
    });
}

#[test]
fn a_leak_is_timed_to_the_limit_that_its_job_has_set() {
    within("two-gpus", |_| {
        let mut job = Job::attached("torch.cuda.set_per_process_memory_fraction(0.5); losses = []");
        job.run(LEAK);
        says(&finding_of("growing")["evidence"], "it reaches its own limit of 40.0 GiB");
    });
}

#[test]
fn a_graphs_pool_is_noted_as_stuck() {
    within("two-gpus", |_| {
        let _job = Job::attached(
            "graph = torch.cuda.CUDAGraph(); graph.capture_begin(); Tensor(2048 * MIB); graph.capture_end()",
        );
        let finding = finding_of("fragmented");
        assert_eq!(finding["severity"], "note");
        says(&finding["evidence"], "2.0 GiB");
    });
}

#[test]
fn a_findings_flag_does_not_hide_where_the_figures_come_from() {
    within("two-gpus", |_| {
        let mut job = Job::attached("losses = [Tensor(2 * MIB)]");
        job.run(LEAK);
        wait_until(|| run("--once").ok().contains("growing, attached"));
        job.kill();
        let job = crate::peek::job("use((100, 300))");
        signal(job.pid, Signal::STOP);
        wait_until(|| run("--once").ok().contains("stopped, peeked"));
    });
}

#[test]
fn a_suspended_job_is_stopped_until_it_is_continued() {
    within("two-gpus", |_| {
        let job = Job::attached("kept = Tensor(8 * MIB)");
        signal(job.pid, Signal::STOP);
        let finding = finding_of("stopped");
        assert_eq!(json!([finding["pids"], finding["bytes"]]), json!([[job.pid], CONTEXT + 8 * MIB]));
        run(&format!("empty-cache {}", job.pid)).fails(1, &["stopped"]);
        signal(job.pid, Signal::CONT);
        wait_until(|| look().findings("stopped").is_empty());
    });
}

#[test]
fn a_lost_gpu_is_a_problem_and_the_other_is_still_read() {
    within("two-gpus", |world| {
        let job = Job::plain("kept = Tensor(8 * MIB)");
        world.add("fault call=nvmlDeviceGetMemoryInfo_v2 gpu=1 result=15");
        let document = look();
        let finding = document.finding("gpu_error");
        assert_eq!(json!([finding["gpus"], finding["severity"]]), json!([[1], "problem"]));
        assert_eq!(document.entry(job.pid)["memory"]["used"], CONTEXT + 8 * MIB);
    });
}
