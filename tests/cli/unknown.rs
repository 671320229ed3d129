//! What the driver will not tell is unknown, with the reason, and never "none" or 0.

use std::process::Command;

use serde_json::{Value, json};

use crate::exporter::Exporter;
use crate::job::Job;
use crate::terminal::Terminal;
use crate::world::*;

const COMPUTE_LIST: &str = "fault call=nvmlDeviceGetComputeRunningProcesses_v3";

#[track_caller]
fn tells(text: &str, words: &str) {
    assert!(text.contains(words), "{words:?} is not in\n{text}");
    for claim in ["No GPU processes", "No problems", "no certain orphans", "No job is", "No running", "reset"]
    {
        assert!(!text.contains(claim), "{claim:?} is in\n{text}");
    }
}

#[test]
fn a_failed_process_list_is_unknown_in_every_output() {
    within("two-gpus", |world| {
        let job = Job::plain("kept = Tensor(100 * MIB)");
        for (result, reason, doctors_code, theirs, smis_code) in [
            (999, "failed (an internal driver error", 1, "Unknown Error", 255),
            (4, "is not permitted", 0, "Insufficient Permissions", 4),
            (3, "is not supported", 0, "Not Supported", 3),
        ] {
            let fault = format!("{COMPUTE_LIST} gpu=0 result={result}");
            world.add(&fault);
            let sentence = format!("processes of GPU 0 are unknown: the driver's compute list {reason}");
            for command in ["--once", "clean --yes", "empty-cache --all"] {
                tells(&run(command).ok(), &sentence);
            }
            let doctor = run("doctor");
            tells(&doctor.out, &sentence);
            assert_eq!(doctor.code, doctors_code);
            tells(&run("clean --dry-run --json").err, &sentence);
            run(&format!("kill {} --yes", job.pid)).fails(1, &[&sentence]);
            tells(&Terminal::open("").shows("processes of GPU 0"), "No processes on GPU 1");

            let gpus = look().0["gpus"].take();
            says(&gpus[0]["processes_unknown_reason"], reason);
            assert!(gpus[1]["processes_unknown_reason"].is_null() && gpus[0]["memory"]["used"].is_u64());
            let page = Exporter::start().when(|page| page.get("up", "") == Some(1));
            assert_eq!(
                ["gpu=0", "gpu=1"].map(|gpu| page.get("gpu_processes_known", gpu)),
                [Some(0), Some(1)]
            );

            tells(&run("smi").ok(), &format!("GPU 0 are unknown: {theirs}"));
            tells(&run("-q -d PIDS").ok(), theirs);
            run("--query-compute-apps=pid").fails(smis_code, &["GPU 0", theirs]);
            run("pmon -c 1").fails(smis_code, &["GPU 0", theirs]);
            world.remove(&fault);
        }
    });
}

#[test]
fn a_failed_graphics_list_keeps_the_compute_rows_and_says_what_is_missing() {
    within("two-gpus", |world| {
        let job = Job::plain("kept = Tensor(100 * MIB)");
        world.add("fault call=nvmlDeviceGetGraphicsRunningProcesses_v3 gpu=0 result=999");
        let document = look();
        assert_eq!(document.entry(job.pid)["memory"]["used"], CONTEXT + 100 * MIB);
        says(&document.0["gpus"][0]["processes_unknown_reason"], "graphics list failed");
    });
}

#[test]
fn an_exclusive_gpu_in_use_is_not_picked_for_want_of_a_list() {
    within("h100", |world| {
        world.add(&format!("gpu uuid=GPU-abc compute_mode=3 extra={}\n{COMPUTE_LIST} result=999", 600 * MIB));
        run("pick 2").fails(1, &["1 is usable"]);
    });
}

#[test]
fn a_gpu_that_is_not_permitted_is_no_finding() {
    within("two-gpus", |world| {
        // NO_PERMISSION, and OPERATING_SYSTEM, which a device cgroup can give.
        for result in [4, 17] {
            let fault = format!("fault call=nvmlDeviceGetHandleByIndex_v2 gpu=1 result={result}");
            world.add(&fault);
            let document = look().0;
            assert_eq!(json!([document["findings"], document["gpus"][1]["permitted"]]), json!([[], false]));
            tells(&run("--once").ok(), "not permitted");
            tells(&Terminal::open("").shows("No processes on GPU 0"), "not permitted");
            assert!(
                run("doctor").ok().ends_with("not permitted to this user.\nNo problems found on 1 GPU.\n")
            );
            run("pick 2 --wait").fails(1, &["GPU 1 is not permitted"]);
            run("-L").fails(4, &["GPU 1"]);
            let page = Exporter::start().when(|page| page.get("up", "") == Some(1));
            assert_eq!(page.get("gpu_permitted", "gpu=1"), Some(0));
            world.remove(&fault);
        }
        world.add("fault call=nvmlDeviceGetHandleByIndex_v2 result=4");
        tells(&run("doctor").ok(), "No verdict");
    });
}

#[test]
fn no_sample_on_a_busy_gpu_proves_idleness_only_if_others_explain_the_work() {
    within("h100", |world| {
        world.add("gpu uuid=GPU-abc minor=1 utilization=90");
        let [quiet, server] = [(); 2].map(|()| Job::holding(1, &mut Command::new("cat")));
        let list =
            |job: &Job, rest: &str| world.add(&format!("process gpu=1 pid={} used={MIB} {rest}", job.pid));
        let sm = || look().entry(quiet.pid)["sm"].clone();
        list(&quiet, "");
        assert_eq!(sm(), Value::Null);
        list(&server, "sm=90");
        assert_eq!(sm(), 0);

        let under_another_pid = "sample gpu=1 pid=99999 sm=40";
        world.add(under_another_pid);
        assert_eq!(sm(), Value::Null);
        world.remove(under_another_pid);
        list(&quiet, "list=mps");
        assert_eq!(sm(), Value::Null);
    });
}

#[test]
fn an_mps_client_that_starts_while_we_watch_is_never_shown_as_idle() {
    within("h100", |world| {
        let [client, server] = [(); 2].map(|()| Job::holding(1, &mut Command::new("cat")));
        world.add(&format!("gpu uuid=GPU-abc utilization=90\nprocess gpu=1 pid={} sm=90", server.pid));
        let mut stream = Job::start(&mut vramscope("--json --interval 0.02"));
        stream.read();
        world.add(&format!("process gpu=1 pid={0}\nprocess gpu=1 pid={0} list=mps", client.pid));
        let first = wait_for(|| Document(stream.read()).entries(client.pid).pop().cloned());
        assert_eq!(first["sm"], Value::Null);
    });
}

#[test]
fn the_debug_log_explains_each_dash_once() {
    within("h100", |world| {
        let job = Job::plain("kept = Tensor(100 * MIB)");
        world.add("fault call=nvmlDeviceGetTemperature result=999");
        Ran::of(vramscope("record file --count 4 --interval 0.02").env("VRAMSCOPE_LOG", "log")).ok();
        let log = std::fs::read_to_string("log").unwrap();
        for line in ["GPU 0: temperature: an internal driver error", &format!("{}: its counters", job.pid)] {
            assert_eq!(log.matches(line).count(), 1, "{log}");
        }
    });
}
