//! `record`, `replay` and `--demo`.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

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
            run(&format!("record {name} --count 3 --interval 0.25 --idle 0.4")).ok();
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

fn shell(line: &str) -> Ran {
    Ran::of(Command::new("sh").args(["-c", &line.replace("vramscope", VRAMSCOPE)]))
}

#[test]
fn a_file_that_is_replaced_becomes_private_and_a_pipe_keeps_its_mode() {
    within("two-gpus", |world| {
        let mode = |name| std::fs::metadata(name).unwrap().permissions().mode() & 0o777;
        world.write("shared", &"old\n".repeat(100_000));
        shell("chmod 644 shared; vramscope record shared --force --count 1").ok();
        assert_eq!(mode("shared"), 0o600);
        run("replay shared").ok();
        shell("mkfifo -m 644 pipe; vramscope record pipe --force --count 1 & vramscope replay pipe").ok();
        assert_eq!(mode("pipe"), 0o644);
    });
}

#[test]
fn a_dash_is_standard_output_or_input() {
    within("two-gpus", |_| {
        assert_eq!(run("record - --count 2 --interval 0.01").ok().lines().count(), 3);
        assert!(!std::path::Path::new("-").exists());
        let played =
            shell("vramscope record - --count 2 --interval 0.01 | vramscope replay - --json --interval 1");
        assert_eq!(played.ok().lines().count(), 2);
        assert_eq!(shell("(vramscope record - --interval 0.01; echo $? >&2) | head -1").err, "0\n");

        let mut terminal = Terminal::shell(
            &format!("{VRAMSCOPE} record - --count 3 --interval 0.01 2>&- | {VRAMSCOPE} replay -"),
            (130, 40),
        );
        terminal.shows("recording, ended");
        terminal.press("[q");
        assert_eq!(terminal.exits(), 0);
    });
}

#[test]
fn term_ends_a_recorder_whose_pipe_is_not_read() {
    within("two-gpus", |_| {
        let note = "n".repeat(100_000);
        let mut recorder = vramscope("record - --note").arg(note).stdout(Stdio::piped()).spawn().unwrap();
        wait_until(|| rustix::io::ioctl_fionread(recorder.stdout.as_ref().unwrap()).unwrap() > 0);
        signal(recorder.id(), Signal::TERM);
        assert!(!wait_for(|| recorder.try_wait().unwrap()).success());
    });
}

#[test]
fn joined_recordings_all_play_whichever_are_compressed() {
    within("two-gpus", |world| {
        run("record plain --count 2 --interval 0.01").ok();
        run("record small.gz --count 3 --interval 0.01").ok();
        for (parts, samples) in [("plain plain", 4), ("small.gz small.gz", 6), ("plain small.gz plain", 7)] {
            shell(&format!("cat {parts} >joined")).ok();
            assert_eq!(run("replay joined --json --interval 1").ok().lines().count(), samples, "{parts}");
        }
        Terminal::open("replay joined --interval 0.01").shows("recording, ended");
        world.write("newer", "{\"vramscope_recording\":2}\n");
        shell("cat plain newer | vramscope replay -").fails(1, &["version 2"]);
    });
}

#[test]
fn the_time_between_joined_recordings_does_not_count_as_watched() {
    within("two-gpus", |world| {
        let _job = Job::plain("kept = Tensor(4096 * MIB)");
        let recorded = run("record - --count 1").ok();
        let (header, sample) = recorded.split_once('\n').unwrap();
        let mut later: Value = serde_json::from_str(sample).unwrap();
        later["uptime_ms"] = json!(later["uptime_ms"].as_u64().unwrap() + 86_400_000);
        let idle = |between: &str| {
            world.write("file", &format!("{recorded}{between}\n{later}\n"));
            Document(run("replay file --json").json()).findings("idle_holder").len()
        };
        assert_eq!([idle(""), idle(header)], [1, 0]);
    });
}

#[test]
fn a_sample_of_1100_processes_with_16_kib_commands_plays() {
    within("two-gpus", |world| {
        let (input, _kept_open) = std::io::pipe().unwrap();
        let start = |_| {
            Command::new("cat").arg0("x".repeat(16 << 10)).stdin(input.try_clone().unwrap()).spawn().unwrap()
        };
        let processes: Vec<_> = (0..1100).map(start).collect();
        let listings =
            processes.iter().map(|process| format!("process gpu=0 pid={} used={MIB}\n", process.id()));
        world.add(&listings.collect::<String>());
        run("record large --count 4 --interval 0.01").ok();
        let recorded = std::fs::read_to_string("large").unwrap();
        assert!(recorded.lines().any(|line| line.len() > 16 << 20));
        assert_eq!(run("replay large --json").json()["processes"].as_array().unwrap().len(), 1100);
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
fn the_demo_needs_no_driver_and_shows_a_job_a_cache_leftovers_and_a_death() {
    let document = Document(run("--demo --json").json());
    let processes = document.0["processes"].as_array().unwrap();
    let largest =
        |name: &str| processes.iter().filter_map(|entry: &Value| entry["memory"][name].as_u64()).max();
    assert!(largest("live") > Some(4 << 30) && largest("releasable") > Some(4 << 30));
    assert_eq!(document.finding("orphan")["certain"], json!(true));
    says(&document.finding("oom")["advice"], "vramscope oom");
    assert!(run("--demo").ok().starts_with("This is a recording (demo, from a real GPU)."));
}

#[test]
fn the_demo_answers_for_one_job_and_acts_on_none() {
    let document = run("--demo --json").json();
    let is_leaking = |entry: &&Value| entry["command"] == "python speech.py";
    let pid = &document["processes"].as_array().unwrap().iter().find(is_leaking).unwrap()["pid"];
    let holders = run(&format!("--demo holders {pid}")).ok();
    assert!(
        ["losses", "NCCL's communicators", "kernels' stacks"].iter().all(|row| holders.contains(row)),
        "{holders}"
    );
    assert!(run(&format!("--demo holders {pid} --growth 10")).ok().contains("GiB  losses"));
    let peak = run(&format!("peak {pid} --demo --ascii")).ok();
    assert!(peak.is_ascii() && peak.contains("in a backward pass"), "{peak}");
    assert!(peak.contains("GiB of activations stay all through the step"), "{peak}");
    run("--demo holders 1").fails(1, &[&pid.to_string()]);
    run(&format!("--demo kill {pid} --yes")).fails(2, &["holders and peak"]);
}

/// Each process's GPU, source and state, and its used, live, cached and releasable MiB.
fn figures(document: &Document) -> Value {
    let figures = |process: &Value| {
        let memory = ["used", "live", "cached", "releasable"].map(|name| process["memory"][name].as_u64());
        json!([process["gpu"], process["source"], process["alive"], memory.map(|bytes| Some(bytes? / MIB))])
    };
    document.0["processes"].as_array().unwrap().iter().map(figures).collect()
}

#[test]
fn a_recording_by_release_0_1_0_plays_with_its_figures() {
    let file = format!("{ROOT}/tests/data/recording-v1.jsonl");
    let replay = |flags: &str| Ran::of(vramscope(flags).args(["replay", &file]));
    assert_eq!(replay("--json --interval 1").ok().lines().count(), 3);
    assert!(replay("--once").ok().contains("two jobs and a dead one"));
    let document = Document(replay("--json").json());
    assert_eq!(
        figures(&document),
        json!([
            [0, "agent", true, [918, 100, 300, 300]],
            [0, null, false, [4614, null, null, null]],
            [1, "allocator", true, [856, 12, 326, 322]],
        ])
    );
    assert_eq!(document.finding("orphan")["bytes"], 4614 * MIB);
    // It has no connections and no idle time, and is too short for the default one.
    assert_eq!(document.finding("orphan")["certain"], false);
    says(&document.finding("orphan")["advice"], "Idle so far");
}

#[test]
fn a_recording_with_connections_and_no_idle_time_plays_with_its_figures_and_verdicts() {
    let file = format!("{ROOT}/tests/data/recording-v1-traced.jsonl.gz");
    let document = Document(Ran::of(vramscope("--json").args(["replay", &file])).json());
    assert_eq!(
        figures(&document),
        json!([
            [0, "peek", true, [24730, 8187, 15760, 15464]],
            [0, "agent", true, [13746, 1568, 11502, 11502]],
            [0, "allocator", true, [858, 12, 326, 322]],
            [0, null, false, [7778, null, null, null]],
        ])
    );
    assert_eq!(document.finding("orphan")["certain"], true);
    assert_eq!(document.finding("oom")["bytes"], 107_850_235_904_u64);
}
