//! The agent under the oldest and newest Pythons, and beside the real libraries that patch them.

use std::process::Stdio;

use serde_json::{Value, json};

use crate::agent::{survives_mocks, thresholds_stay_its_own};
use crate::job::Job;
use crate::world::*;

const KEPT: &str = "kept = Tensor(8 * MIB)";

fn interpreter(name: &str) -> String {
    let path = format!("{ROOT}/target/pythons/{name}/bin/python");
    assert!(std::path::Path::new(&path).exists(), "{path} is missing; run scripts/make-pythons");
    path
}

fn attached(name: &str, code: &str) -> Job {
    Job::puppet(vramscope("run --").arg(interpreter(name)), &format!("from meddling import *\n{code}"))
}

fn holders(job: &Job) -> Value {
    entry_when(job.pid, |entry| entry["memory"]["live"] == 8 * MIB);
    run(&format!("holders {} --json", job.pid)).json()["holders"][0]["paths"].take()
}

#[test]
#[ignore = "needs scripts/make-pythons"]
fn every_python_keeps_its_thresholds_and_its_mocks() {
    within("two-gpus", |_| {
        for name in ["oldest", "libraries", "newest"] {
            thresholds_stay_its_own(&interpreter(name), "holders");
            survives_mocks(&interpreter(name));
        }
        thresholds_stay_its_own(&interpreter("free-threaded"), "empty-cache");
    });
}

#[test]
#[ignore = "needs scripts/make-pythons"]
fn holders_is_refused_without_the_gil_and_the_remedy_works() {
    within("two-gpus", |_| {
        let job = attached("free-threaded", KEPT);
        entry_when(job.pid, |entry| entry["memory"]["live"] == 8 * MIB);
        run(&format!("holders {}", job.pid)).fails(1, &["without the GIL", "PYTHON_GIL=1"]);
        let job =
            Job::puppet(vramscope("run --").arg(interpreter("free-threaded")).env("PYTHON_GIL", "1"), KEPT);
        assert_eq!(holders(&job), json!(["kept"]));
    });
}

#[test]
#[ignore = "needs scripts/make-pythons"]
fn a_profile_lists_only_the_jobs_own_work() {
    within("two-gpus", |_| {
        for name in ["libraries", "newest"] {
            let listed = attached(name, KEPT).run("profiled(lambda: beats(3))").to_string();
            assert!(listed.contains("beats") && !listed.contains("/vramscope/"), "{listed}");
            // The thread also starts unseen while a tool is listening already.
            assert_eq!(attached(name, "").run("monitored_threads(lambda: (Tensor(8), beats(3)))"), 1);
        }
    });
}

#[test]
#[ignore = "needs scripts/make-pythons"]
fn a_frozen_clock_is_the_jobs_alone() {
    within("two-gpus", |_| {
        let freeze = "import freezegun; freezegun.freeze_time('2001-01-01', auto_tick_seconds=1).start()";
        for code in [format!("{KEPT}; {freeze}"), format!("{freeze}; {KEPT}")] {
            let mut job = attached("libraries", &code);
            job.run("before = time.time()");
            assert_eq!(holders(&job), json!(["kept"]));
            entry_when(job.pid, |entry| entry["stale_ms"].is_null());
            assert_eq!(job.run("time.time() - before"), 1.0);
        }
    });
}

const GREEN: [&str; 2] =
    ["import gevent.monkey; gevent.monkey.patch_all()", "import eventlet; eventlet.monkey_patch()"];

/// The job is read, walked and emptied while it blocks its hub, and then exits as usual.
fn serves_and_exits(code: &str) {
    let mut command = vramscope("run --");
    command.arg(interpreter("libraries")).env("PYTHONWARNINGS", "ignore").stderr(Stdio::piped());
    let mut job = Job::puppet(&mut command, code);
    job.run("Tensor(64 * MIB); None");
    assert_eq!(holders(&job), json!(["kept"]), "{code}");
    assert!(run(&format!("empty-cache {}", job.pid)).ok().contains("returned 64 MiB"));
    job.child.stdin.take();
    let ended = job.child.wait_with_output().unwrap();
    let said = String::from_utf8_lossy(&ended.stderr);
    assert!(ended.status.success() && !said.contains("vramscope"), "{code}: {said}");
}

#[test]
#[ignore = "needs scripts/make-pythons"]
fn green_threads_from_before_cuda_started_do_not_stop_the_agent() {
    within("two-gpus", |_| GREEN.iter().for_each(|patch| serves_and_exits(&format!("{patch}; {KEPT}"))));
}

#[test]
#[ignore = "needs scripts/make-pythons"]
fn green_threads_from_after_cuda_started_do_not_stop_the_agent() {
    within("two-gpus", |_| GREEN.iter().for_each(|patch| serves_and_exits(&format!("{KEPT}; {patch}"))));
}
