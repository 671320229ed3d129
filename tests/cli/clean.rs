//! `vramscope doctor` and `vramscope clean`. Like every test here, each has a PID namespace of its own.

use std::process::Command;

use serde_json::json;

use crate::job::{Job, dead_family};
use crate::terminal::Terminal;
use crate::world::*;

#[test]
fn doctor_exits_1_only_for_a_problem() {
    within("two-gpus", |_| {
        let _healthy = Job::attached("kept = Tensor(8 * MIB)");
        assert!(run("doctor --idle 0.4 --watch 0.1").ok().ends_with("No problems found on 2 GPUs.\n"));
        let (_, workers) = dead_family(Job::plain);
        let ran = run("doctor --idle 0.4");
        assert!(
            ran.code == 1
                && ran.out.contains("2 forked workers")
                && ran.out.contains("1 problem and 0 notes"),
            "{ran:?}"
        );
        let ran = run("doctor --idle 0.4 --json");
        assert_eq!(
            json!([ran.code, ran.json()["schema"], ran.json()["findings"][0]["pids"]]),
            json!([1, 1, workers])
        );
    });
}

#[test]
fn clean_ends_certain_orphans_and_nothing_else() {
    within("two-gpus", |world| {
        let (_, certain) = dead_family(Job::plain);
        let mut working = Job::plain("weights = Tensor(8 * MIB)");
        let mut spared = working.pids("forks(1, work=lambda: any(iter(int, 1)))");
        working.kill();
        let mut living = Job::plain("weights = Tensor(8 * MIB)");
        spared.extend(living.pids("[os.getpid(), *forks(2), daemon()]"));
        world.write("ipykernel_launcher.py", "from antics import *; hold(8 * MIB)");
        let kernel = Job::start(Command::new(python()).args(["-m", "ipykernel_launcher"])).read();
        spared.push(kernel.as_u64().unwrap() as u32);

        assert_eq!(
            run("clean --idle 0.4 --dry-run --json").json(),
            json!({"would_end": certain, "expected": CONTEXT + 4096 * MIB})
        );
        run("--gpu 1 clean --yes").fails(2, &["--gpu"]);
        run("clean --idle 0.4").fails(1, &["--yes"]);
        run("clean --idle 0.4 --yes --readonly").fails(1, &["--readonly"]);
        assert!(certain.iter().copied().all(is_running));

        let said = run("clean --idle 0.4 --yes").ok();
        assert_eq!(said.matches("Left alone").count(), 2, "{said}");
        assert!(
            said.ends_with(&format!("Ended {}, {}; returned 4.5 GiB.\n", certain[0], certain[1])),
            "{said}"
        );
        assert!(!certain.into_iter().any(is_running) && spared.into_iter().all(is_running));
        assert!(run("clean --idle 0.4").ok().ends_with("no certain orphans to end.\n"));
    });
}

#[test]
fn an_orphan_that_wakes_while_the_question_stands_is_spared() {
    within("two-gpus", |_| {
        let mut job = Job::plain(
            "weights = Tensor(8 * MIB); signal.signal(signal.SIGUSR1, lambda *_: any(iter(int, 1)))",
        );
        let worker = job.pids("forks(1)")[0];
        job.kill();
        let mut terminal = Terminal::open("clean --idle 0.4");
        terminal.shows("[y/N]");
        signal(worker, rustix::process::Signal::USR1);
        wait_until(|| look().finding("orphan")["certain"] == false);
        terminal.press("y\n");
        assert_eq!((terminal.exits(), is_running(worker)), (1, true));
    });
}
