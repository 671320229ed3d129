//! Orphans of the real libraries, over the stand-in drivers: each healthy, and then with its parent killed.

use std::process::{Child, Command, Stdio};

use rustix::process::Signal;
use serde_json::json;

use crate::orphans::{HELD, assert_cleaned, assert_no_orphans, assert_only_reported, assert_spared};
use crate::world::*;

const TORCHRUN: &str = "-m torch.distributed.run --standalone --nproc-per-node 2 rank.py gloo";

struct Job {
    parent: Child,
    workers: Vec<u32>,
}

/// The PIDs that have reported under this name.
fn reported(kind: &str) -> Vec<u32> {
    let names =
        std::fs::read_dir(".").unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut pids: Vec<u32> = names.filter_map(|name| name.strip_prefix(kind)?.parse().ok()).collect();
    pids.sort_unstable();
    pids
}

impl Job {
    /// Starts a script of `tests/jobs/libraries`, waits for its two workers, and checks that all is well.
    fn healthy(words: &str, last: Option<&str>) -> Self {
        let scripts = format!("{ROOT}/tests/jobs/libraries");
        let locate =
            |word: &str| if word.ends_with(".py") { format!("{scripts}/{word}") } else { word.into() };
        let mut command = Command::new(format!("{ROOT}/target/pythons/libraries/bin/python"));
        command.args(words.split(' ').map(locate).chain(last.map(Into::into))).env("PYTHONPATH", &scripts);
        // Without this the libraries would be compiled again for each test.
        command.env_remove("PYTHONPYCACHEPREFIX").stdin(Stdio::null());
        let mut parent = command.spawn().expect("run scripts/make-pythons first");
        while reported("worker-").len() < 2 {
            assert_eq!(parent.try_wait().unwrap(), None);
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
        let workers = reported("worker-");
        assert_no_orphans();
        assert_spared(&workers);
        Self { parent, workers }
    }

    fn orphaned(words: &str) -> Vec<u32> {
        Self::healthy(words, None).kill()
    }

    fn kill(mut self) -> Vec<u32> {
        self.parent.kill().unwrap();
        self.parent.wait().unwrap();
        self.workers
    }
}

macro_rules! with_libraries {
    ($($name:ident: $test:expr;)*) => {$(
        #[test]
        #[ignore = "needs scripts/make-pythons"]
        fn $name() {
            within("two-gpus", |_| $test);
        }
    )*};
}

with_libraries! {
    a_spawned_pool_is_cleaned: assert_cleaned(&Job::orphaned("pool.py spawn"), 2 * HELD);
    a_fork_servers_pool_is_cleaned: assert_cleaned(&Job::orphaned("pool.py forkserver"), 2 * HELD);
    a_forked_pool_is_a_problem: drop(assert_only_reported(&Job::orphaned("pool.py fork")));
    joblibs_pool_is_cleaned: assert_cleaned(&Job::orphaned("pool.py joblib"), 2 * HELD);
    a_retitled_pool_is_cleaned: assert_cleaned(&Job::orphaned("pool.py spawn my-engine"), 2 * HELD);
    loader_workers_are_cleaned: assert_cleaned(&Job::orphaned("loader.py"), HELD);
    torchruns_ranks_are_cleaned: assert_cleaned(&Job::orphaned(TORCHRUN), 2 * HELD);
    lightnings_ranks_are_cleaned: assert_cleaned(&Job::orphaned("lightning_job.py"), 2 * HELD);
    gunicorns_workers_are_a_problem: {
        drop(assert_only_reported(&Job::orphaned("-m gunicorn -w 2 -t 3600 -b 127.0.0.1:0 application")));
    };
    servers_that_a_rank_started_outlive_torchrun: servers_outlive_torchrun();
    rays_actors_are_a_problem_once_their_raylet_is_killed: ray();
}

fn servers_outlive_torchrun() {
    let server = format!("{} -c 'from worker import *; take_gpu(); report(\"server\"); idle()'", python());
    let mut job = Job::healthy(TORCHRUN, Some(&format!("nohup {server} & setsid {server} &")));
    let servers = wait_for(|| Some(reported("server-")).filter(|servers| servers.len() == 2));
    assert_no_orphans();
    std::fs::write("finish", "").unwrap();
    assert!(job.parent.wait().unwrap().success());
    assert_spared(&servers);
    run("doctor --idle 0.4").ok();
}

/// An actor ends by itself when its raylet does, unless it is stuck.
fn ray() {
    let job = Job::healthy("ray_job.py", None);
    let stuck = job.workers[0];
    let status = std::fs::read_to_string(format!("/proc/{stuck}/status")).unwrap();
    let raylet = status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok()).unwrap();
    signal(stuck, Signal::STOP);
    signal(raylet, Signal::KILL);
    job.kill();
    let finding = finding_of("orphan");
    assert_eq!(json!([finding["pids"][0], finding["severity"]]), json!([stuck, "problem"]));
    assert_spared(&[stuck]);
}
