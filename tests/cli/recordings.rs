//! `record`, `replay` and `--demo`.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::job::{CACHING, Job, dead_family};
use crate::terminal::Terminal;
use crate::world::*;

#[test]
fn a_replay_shows_what_was_live_even_after_the_jobs_have_gone() {
    within("two-gpus", |_| {
        let mut job = Job::attached(CACHING);
        dead_family(Job::attached);
        entry_when(job.pid, |entry| {
            entry["memory"]["releasable_exact"] == true && entry["memory"]["cached"] != 0
        });
        let live = look().0;
        for name in ["plain.jsonl", "small.jsonl.gz"] {
            run(&format!("record {name} --count 3 --interval 0.25")).ok();
        }
        job.kill();
        for name in ["plain.jsonl", "small.jsonl.gz"] {
            let replayed = run(&format!("replay {name} --json")).json();
            for part in [
                "/gpus/0/memory",
                "/processes/0/memory",
                "/processes/1/memory",
                "/processes/1/held_by",
                "/findings",
            ] {
                assert_eq!(replayed.pointer(part).unwrap(), live.pointer(part).unwrap(), "{part}");
            }
            assert_eq!(run(&format!("replay {name} --json --interval 1")).ok().lines().count(), 3);
            assert!(run(&format!("replay {name} --once")).ok().contains("orphan ×2"));
        }
    });
}

#[test]
fn recording_never_overwrites_unasked_and_ends_cleanly_on_ctrl_c() {
    within("two-gpus", |world| {
        let path = world.write("kept.gz", "precious");
        run("record kept.gz").fails(1, &["exists", "--force"]);
        assert_eq!(std::fs::read(&path).unwrap(), b"precious");
        run("record no/such/file").fails(1, &["no/such/file", "No such file"]);

        let mut recorder = vramscope("record kept.gz --force --interval 0.01").spawn().unwrap();
        wait_until(|| run("replay kept.gz --json --interval 1").out.lines().count() > 2);
        signal(recorder.id(), Signal::INT);
        assert!(recorder.wait().unwrap().success());
        run("replay kept.gz").ok();
    });
}

#[test]
fn a_truncated_recording_plays_up_to_the_cut_and_says_so() {
    within("two-gpus", |_| {
        for (name, cut) in [("cut.jsonl", 40), ("cut.gz", 30)] {
            run(&format!("record {name} --count 3 --interval 0.01")).ok();
            let whole = std::fs::read(name).unwrap();
            std::fs::write(name, &whole[..whole.len() - cut]).unwrap();
            let ran = run(&format!("replay {name} --json --interval 1"));
            ran.fails(1, &[name, "truncated in line 4"]);
            assert_eq!(ran.out.lines().count(), 2);
        }
        let mut terminal = Terminal::open("replay cut.jsonl");
        terminal.shows("truncated in line 4");
        terminal.press("\x03");
        assert_eq!(terminal.exits(), 1);
    });
}

#[test]
fn a_replay_that_reached_its_end_while_paused_says_so_when_resumed() {
    within("two-gpus", |_| {
        run("record file --count 3 --interval 0.01").ok();
        // The notice of the cut shows when the seek has reached the end.
        let whole = std::fs::read("file").unwrap();
        std::fs::write("file", &whole[..whole.len() - 40]).unwrap();
        let mut terminal = Terminal::open("replay file --interval 9999");
        terminal.shows("No GPU processes");
        terminal.press("p]");
        terminal.shows("truncated in line 4");
        terminal.press("np");
        terminal.shows("recording, ended");
    });
}

#[test]
fn a_file_that_is_not_a_usable_recording_is_named() {
    within("two-gpus", |world| {
        let header = "{\"vramscope_recording\":1}\n";
        for (text, words) in [
            ("", "not a vramscope recording"),
            ("{\"schema\":1}\n", "not a vramscope recording"),
            ("{\"vramscope_recording\":2}\n", "version 2"),
            (header, "no samples"),
            (&format!("{header}{{}}\n"), "damaged in line 2"),
            (&format!("{header}{}\n", "x".repeat(17 << 20)), "longer than 16 MiB"),
        ] {
            world.write("file", text);
            run("replay file").fails(1, &[words]);
        }
        run("replay absent").fails(1, &["absent", "No such file"]);
        run("replay .").fails(1, &["directory"]);
    });
}

#[test]
fn the_demo_needs_no_driver_and_shows_a_job_a_cache_and_leftovers() {
    let document = Document(run("--demo --json").json());
    let processes = document.0["processes"].as_array().unwrap();
    let largest =
        |name: &str| processes.iter().filter_map(|entry: &Value| entry["memory"][name].as_u64()).max();
    assert!(largest("live") > Some(4 << 30) && largest("releasable") > Some(4 << 30));
    assert_eq!(document.finding("orphan")["certain"], json!(true));
    assert!(run("--demo").ok().starts_with("This is a recording"));
}
