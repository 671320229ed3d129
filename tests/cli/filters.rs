//! `--gpu`, `--user` and `--pid`.

use serde_json::{Value, json};

use crate::job::{CACHING, Job, dead_family};
use crate::terminal::Terminal;
use crate::world::*;

const UUID: &str = "11111111-2222-3333-4444-0000000000";

fn with(flag: &str, value: &str) -> Ran {
    Ran::of(vramscope("--json --idle 0.4").args([flag, value]))
}

fn each(ran: Ran, list: &str, field: &str) -> Value {
    ran.json()[list].as_array().unwrap().iter().map(|entry| entry[field].clone()).collect()
}

#[test]
fn gpus_are_named_by_index_range_or_uuid() {
    within("eight-gpus", |_| {
        for (value, expected) in [
            ("0, 1", json!([0, 1])),
            ("2 5,", json!([2, 5])),
            ("0-1", json!([0, 1])),
            ("7,2-4", json!([2, 3, 4, 7])),
            (&format!("GPU-{UUID}06"), json!([6])),
            (&format!("gpu-{UUID}06, 1"), json!([1, 6])),
        ] {
            assert_eq!(each(with("--gpu", value), "gpus", "index"), expected, "{value}");
        }
        with("--gpu", "6-4294967295").fails(2, &["no GPU 8"]);
        with("--gpu", "GPU-feed").fails(2, &["no GPU GPU-feed"]);
        for value in ["", ",", "3-1", "1-", "gpu", "GPU-", "cuda:0"] {
            let ran = with("--gpu", value);
            assert!(ran.code == 2 && ran.err.contains("indices, ranges or UUIDs"), "{value}: {ran:?}");
        }
    });
}

#[test]
fn a_mig_instances_uuid_selects_its_own_processes() {
    within("mig", |world| {
        let jobs = [Job::plain(""), Job::plain("")];
        for (instance, job) in jobs.iter().enumerate() {
            world.add(&format!("process gpu=0 pid={} used={CONTEXT} mig={instance}", job.pid));
        }
        assert_eq!(each(with("--gpu", &format!("MIG-{UUID}a1")), "processes", "pid"), json!([jobs[1].pid]));
    });
}

#[test]
fn lists_of_processes_and_users_may_have_blanks() {
    within("two-gpus", |_| {
        let [first, second, third] = [(); 3].map(|()| Job::plain(CACHING));
        for separator in [", ", " ", "\n"] {
            let pids = format!("{}{separator}{}", first.pid, third.pid);
            assert_eq!(each(with("--pid", &pids), "processes", "pid"), json!([first.pid, third.pid]));
        }
        let all = json!([first.pid, second.pid, third.pid]);
        assert_eq!(each(with("--user", "nobody, root"), "processes", "pid"), all);
    });
}

#[test]
fn a_filter_that_matches_nothing_says_so() {
    within("two-gpus", |_| {
        let _job = Job::plain(CACHING);
        for filter in ["--user rooot", "--pid 99999", "--gpu 1 --user root"] {
            let sentence = format!("No GPU process matches {filter}.");
            for command in ["--once", "doctor"] {
                let text = run(&format!("{command} {filter}")).ok();
                assert!(text.contains(&sentence) && !text.contains("No GPU processes"), "{text}");
                assert!(!text.contains("No problems"), "{text}");
            }
            Terminal::open(filter).shows(&sentence);
        }
    });
}

#[test]
fn doctor_judges_only_what_is_selected_and_actions_refuse_filters() {
    within("two-gpus", |_| {
        let (_, workers) = dead_family(Job::attached);
        let healthy = Job::plain("kept = Tensor(8 * MIB, 1)");
        finding_of("orphan");
        for arguments in [&format!("doctor --pid {}", healthy.pid), "doctor --gpu 1", "--gpu 1 doctor"] {
            assert!(run(arguments).ok().contains("No problems found"));
        }
        let ran = run(&format!("doctor --idle 0.4 --json --user root --pid {}", workers[0]));
        assert_eq!((ran.code, each(ran, "findings", "kind")), (1, json!(["orphan"])));
        run("doctor --gpu 2").fails(2, &["no GPU 2"]);
        for arguments in ["--gpu 1 clean --yes", "clean --yes --gpu 1", "--pid 1 empty-cache --all"] {
            assert_eq!(run(arguments).code, 2);
        }
        assert!(workers.into_iter().all(is_running));
    });
}
