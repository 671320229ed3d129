//! A host whose processes, PIDs and pipes are not what they seem.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};

use serde_json::json;
use unicode_width::UnicodeWidthStr;

use crate::job::Job;
use crate::terminal::Terminal;
use crate::world::*;

#[test]
fn a_listed_thread_is_shown_under_its_process() {
    within("two-gpus", |world| {
        let mut job = Job::plain(
            "device = open('/dev/nvidia0'); thread = threading.Thread(target=threading.Event().wait)",
        );
        let thread = job.pids("thread.start(); [thread.native_id]")[0];
        world.add(&format!("driver version=550.54.15\nprocess gpu=0 pid={thread} used={MIB}"));
        let document = look();
        assert_eq!(document.entry(job.pid)["memory"]["used"], MIB);
        assert!(document.entries(thread).is_empty());
    });
}

#[test]
fn a_host_pid_in_a_container_is_neither_joined_nor_signalled() {
    within("two-gpus", |world| {
        let unrelated = Job::start(&mut Command::new("cat"));
        world.add("driver version=535.104.05");
        for pid in [unrelated.pid, 4_000_000] {
            world.add(&format!("process gpu=0 pid={pid} used={}", 4096 * MIB));
            let document = look();
            let entry = document.entry(pid);
            assert_eq!(
                json!([entry["alive"], entry["command"], document.0["findings"]]),
                json!([null, null, []])
            );
            run(&format!("kill {pid} --yes")).fails(1, &[]);
        }
        run("clean --yes").ok();
        assert!(is_running(unrelated.pid) && run("--once").ok().contains("unresolved"));
    });
}

#[test]
fn a_job_is_joined_by_uuid_and_minor_whatever_its_ordinal() {
    within("eight-gpus", |_| {
        let mut command = vramscope("run --");
        let job =
            Job::puppet(command.arg(python()).env("CUDA_VISIBLE_DEVICES", "6"), "kept = Tensor(100 * MIB)");
        assert_eq!(entry_when(job.pid, |entry| entry["memory"]["live"] == 100 * MIB)["gpu"], 6);
    });
}

#[test]
fn the_screen_waits_for_neither_a_user_name_nor_a_command_line() {
    within("two-gpus", |world| {
        let source = format!("{ROOT}/tests/standins/stall.c");
        Ran::of(Command::new("cc").args(["-shared", "-fPIC", "-o", "stall.so", &source, "-ldl"])).ok();
        let process = Job::holding(0, Command::new("cat").arg("-u"));
        world.add(&format!("process gpu=0 pid={} used={}", process.pid, 700 * MIB));
        let stall = world.write("stall", "");

        let mut terminal =
            Terminal::shell(&format!("LD_PRELOAD=./stall.so exec {VRAMSCOPE} --interval 0.02"), (160, 40));
        let text = terminal.shows("700M");
        assert!(!text.contains("cat -u") && !text.contains("root"), "{text}");
        let document = Document(Ran::of(vramscope("--json").env("LD_PRELOAD", "./stall.so")).json());
        let entry = document.entry(process.pid);
        assert_eq!(json!([entry["user"], entry["command"]]), json!(["0", "cat"]));

        std::fs::remove_file(stall).unwrap();
        terminal.wait(|text| text.contains("cat -u") && text.contains("root"));
    });
}

#[test]
fn hostile_names_and_a_huge_command_line_are_plain_and_aligned_in_every_output() {
    within("two-gpus", |world| {
        let name = OsStr::from_bytes(b"./\x1b[2J)\n\xff\xe6\x97\xa5");
        std::os::unix::fs::symlink("/bin/sh", name).unwrap();
        let mut command = Command::new(name);
        let hostile = Job::holding(0, command.args(["-c", "read line"]).args(vec!["語".repeat(41_700); 16]));
        let ordinary = Job::holding(0, Command::new("cat").arg("-u"));
        for process in [&hostile, &ordinary] {
            world.add(&format!("process gpu=0 pid={} used={}", process.pid, 700 * MIB));
        }
        world.add("gpu uuid=GPU-2 name=日本\x1b[2J");
        signal(hostile.pid, rustix::process::Signal::STOP);
        wait_until(|| state(hostile.pid) == Some('T'));

        run("record file --count 1").ok();
        let refused = format!("empty-cache {}", hostile.pid);
        for words in ["--once", "--json", "doctor", "replay file", "replay file --json", &refused] {
            let ran = run(words);
            let said = ran.out + &ran.err;
            assert!(
                said.len() < 40_000 && !said.contains(|each: char| each.is_control() && each != '\n'),
                "{said:?}"
            );
        }
        let escaped = "./\\u{1b}[2J)\\n\u{fffd}日";
        says(&look().entry(hostile.pid)["command"], escaped);

        let table = run("--once").ok();
        let screen = Terminal::shell(&format!("exec {VRAMSCOPE}"), (160, 40)).shows("cat -u");
        for (text, width) in [(&table, 200), (&screen, 160)] {
            let column = |words: &str| {
                let line = text
                    .lines()
                    .rfind(|line| line.contains(words) && line.contains("700M") && line.contains("root"));
                let line = line.unwrap_or_else(|| panic!("{text}"));
                assert!(line.width() <= width, "{text}");
                line[..line.find(words).unwrap()].width()
            };
            assert_eq!(column("./\\u{1b}[2J)"), column("cat -u"), "{text}");
        }
        let gpus =
            table.lines().filter_map(|line| Some(line.split_once("°C")?.0.width())).collect::<Vec<_>>();
        assert_eq!(gpus, [gpus[0]; 3], "{table}");
    });
}

#[test]
fn a_stream_ends_quietly_when_its_reader_leaves_even_between_samples() {
    within("two-gpus", |_| {
        for words in ["--json --interval 0.001", "--json --interval 3600", "--demo --json --interval 1"] {
            let mut child = vramscope(words).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
            BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
            wait_until(|| !is_running(child.id()));
            let output = child.wait_with_output().unwrap();
            assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
        }
    });
}

#[test]
fn a_pipe_that_is_closed_from_the_start_is_no_error() {
    within("two-gpus", |_| {
        for words in ["--once", "--json", "doctor", "pick", "man", "completions bash", "--help"] {
            let (_, pipe) = std::io::pipe().unwrap();
            let ran = Ran::of(vramscope(words).stdout(pipe));
            assert_eq!((ran.code, &*ran.err), (0, ""), "{words}");
        }
    });
}
