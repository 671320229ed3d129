//! Orphans and their look-alikes, as real processes.

use std::process::Command;

use serde_json::json;

use crate::job::{Job, dead_family};
use crate::world::*;

#[track_caller]
fn assert_no_orphans() {
    assert_eq!(look().findings("orphan"), Vec::<&serde_json::Value>::new());
}

#[test]
fn a_dead_jobs_forks_are_one_family_with_its_bytes() {
    within("two-gpus", |_| {
        let (dead, workers) = dead_family(Job::plain);
        let document = look();
        let finding = document.finding("orphan");
        let expected = json!([workers, [0], CONTEXT + 4096 * MIB, "problem", true]);
        assert_eq!(
            json!(["pids", "gpus", "bytes", "severity", "certain"].map(|name| &finding[name])),
            expected
        );
        assert_eq!(
            json!([document.entry(dead)["alive"], document.entry(dead)["held_by"]]),
            json!([false, workers])
        );
        assert_eq!(document.0["processes"].as_array().unwrap().len(), 1);
        assert_eq!(document.0["gpus"][0]["memory"]["unattributed"], 0);
    });
}

#[test]
fn a_parent_that_nobody_has_reaped_is_dead_too() {
    within("two-gpus", |_| {
        let mut job = Job::attached("weights = Tensor(8 * MIB)");
        let workers = job.pids("forks(2)");
        job.child.kill().unwrap();
        wait_until(|| !look().findings("orphan").is_empty());
        assert_eq!((state(job.pid), &look().finding("orphan")["pids"]), (Some('Z'), &json!(workers)));
    });
}

#[test]
fn the_same_workers_under_a_living_parent_are_nothing() {
    within("two-gpus", |_| {
        let mut job = Job::plain("");
        job.run("spawn(8 * MIB), spawn(8 * MIB, b'VLLM::EngineCore'); weights = Tensor(8 * MIB); forks(2); daemon()");
        assert_no_orphans();
    });
}

#[test]
fn a_fork_that_is_still_working_is_only_probable() {
    within("two-gpus", |_| {
        let mut job = Job::plain("weights = Tensor(8 * MIB); forks(1, work=lambda: any(iter(int, 1)))");
        job.kill();
        let document = look();
        assert_eq!(document.finding("orphan")["certain"], false);
        says(&document.finding("orphan")["advice"], "saving work");
    });
}

#[test]
fn a_spawned_child_is_an_orphan_once_its_parent_dies() {
    within("two-gpus", |_| {
        let mut parent = Job::plain("");
        let children = parent.pids("spawn(8 * MIB), spawn(8 * MIB, b'VLLM::EngineCore')");
        parent.kill();
        let document = look();
        let finding = document.finding("orphan");
        assert_eq!(json!([finding["pids"], finding["bytes"]]), json!([children, 2 * (CONTEXT + 8 * MIB)]));
        says(&finding["evidence"], "whose parent has exited");
    });
}

#[test]
fn a_python_subreaper_is_not_taken_for_the_parent() {
    within("two-gpus", |_| {
        let mut reaper = Job::plain("ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)");
        let script = "from antics import *; print(spawn(8 * MIB), flush=True); os._exit(0)";
        let child = reaper.run(&format!(
            "parent = subprocess.Popen([sys.executable, '-c', {script:?}], stdout=-1); parent.wait(); int(parent.stdout.readline())"
        ));
        assert_eq!(look().finding("orphan")["pids"], json!([child]));
    });
}

#[test]
fn a_script_under_nohup_or_setsid_or_run_as_a_daemon_is_nothing() {
    within("two-gpus", |_| {
        for wrapper in ["nohup", "setsid"] {
            let command =
                format!("{wrapper} {} -c 'from antics import *; hold(8 * MIB)' 2>/dev/null &", python());
            Job::start(Command::new("sh").args(["-c", &command])).read();
        }
        Job::plain("daemon(lambda: globals().update(own=Tensor(8 * MIB)))").kill();
        assert_eq!(look().0["processes"].as_array().unwrap().len(), 3);
        assert_no_orphans();
    });
}

/// A launcher under torchrun's name, and a rank on each of two GPUs.
pub fn torchrun() -> (Job, Vec<u32>) {
    let mut launcher = Job::plain("rename(b'torchrun')");
    let ranks = launcher.pids(
        "variables = dict(os.environ, TORCHELASTIC_RUN_ID='run', TORCHELASTIC_MAX_RESTARTS='3')\n\
         command = [sys.executable, '-c', 'from antics import *; hold(8 * MIB, device=int(os.environ[\"RANK\"]))']\n\
         ranks = [subprocess.Popen(command, env=dict(variables, RANK=rank), stdout=-1, start_new_session=True) for rank in '01']\n\
         [int(rank.stdout.readline()) for rank in ranks]",
    );
    (launcher, ranks)
}

#[test]
fn ranks_are_orphans_only_once_their_launcher_is_gone() {
    within("two-gpus", |_| {
        let (mut launcher, ranks) = torchrun();
        assert_no_orphans();
        launcher.kill();
        let document = look();
        assert_eq!(
            json!([document.finding("orphan")["pids"], document.finding("orphan")["gpus"]]),
            json!([ranks, [0, 1]])
        );
    });
}
