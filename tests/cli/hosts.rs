//! `--hosts` over a stand-in `ssh`, whose hosts misbehave as their names say. `ssh` has the real one.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::job::{CACHING, Job, dead_family};
use crate::terminal::Terminal;
use crate::world::*;

/// A host with any other name is this world itself.
const SSH: &str = r#"#!/bin/sh
while [ "$1" != -- ]; do shift; done
echo "$2" >>logins
case $2 in
    down) [ -e mended ] || { echo "ssh: connect to host down port 22: No route to host" >&2; exit 255; };;
    hung) sleep 600 & echo $$ $! >hung.new; mv hung.new hung; wait;;
    chatty) exec yes;;
    endless) echo vramscope stream 3; exec cat /dev/zero;;
    newer) echo vramscope stream 4; exec cat;;
    older) echo vramscope stream 1; exec cat;;
    unasked) echo vramscope stream 3; exec yes '{"id":99,"body":{"done":1}}';;
    forged) echo vramscope stream 3; read request; cat forged; exec sleep 600;;
    rude) printf 'a\033[2Jb\n' >&2; exit 1;;
esac
exec sh -c "$3"
"#;

/// The command line with the stand-in on its PATH, for a shell.
pub fn line(world: &World, arguments: &str) -> String {
    let ssh = world.directory.join("bin/ssh");
    if !ssh.exists() {
        fs::set_permissions(world.write("bin/ssh", SSH), fs::Permissions::from_mode(0o755)).unwrap();
    }
    format!("set -f; PATH=$PWD/bin:$PATH exec {VRAMSCOPE} --remote-path {VRAMSCOPE} {arguments}")
}

fn command(world: &World, arguments: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &line(world, arguments)]);
    command
}

fn run_over(world: &World, arguments: &str) -> Ran {
    Ran::of(&mut command(world, arguments))
}

#[test]
fn a_command_that_names_pids_is_refused_and_so_is_a_name_that_is_an_option() {
    within("two-gpus", |world| {
        let job = Job::attached(CACHING);
        for arguments in ["kill --yes", "empty-cache", "holders", "attach --yes", "tidy --yes", "oom"] {
            run_over(world, &format!("--hosts a {arguments} {}", job.pid)).fails(2, &["--hosts works with"]);
            run_over(world, &format!("{arguments} {} --hosts a", job.pid)).fails(2, &["--hosts works with"]);
        }
        run_over(world, "--hosts a --demo").fails(2, &["--demo"]);
        run_over(world, "--hosts a --gpu 0 clean").fails(2, &["--gpu"]);
        run_over(world, "--hosts a --readonly clean --yes").fails(1, &["--readonly"]);
        let ran = run_over(world, "--hosts=a,-oProxyCommand=x --once");
        assert!(ran.code == 2 && ran.err.contains("is not a host's name"), "{ran:?}");
        assert!(is_running(job.pid) && !world.directory.join("logins").exists());
    });
}

#[test]
fn what_a_host_sends_is_bounded_and_stays_text() {
    within("two-gpus", |world| {
        let gpu =
            json!({"name": "a\u{1b}[2Jb", "uuid": "$(reboot)", "memory": {"total": 9, "used": 0, "free": 9}});
        let sample = json!({"time_ms": 0, "uptime_ms": 0, "host": {}, "gpus": [gpu], "processes": {}});
        world.write("forged", &format!("{}\n", json!({"id": 1, "body": {"sample": sample}})));
        let ran =
            run_over(world, "--once --timeout 25 --hosts a,chatty,endless,newer,older,unasked,rude,forged");
        assert!(ran.code == 1 && !(ran.out.clone() + &ran.err).contains('\x1b'), "{ran:?}");
        assert!(ran.out.contains("2 of 8 hosts") && ran.out.contains("a\\u{1b}[2Jb"), "{ran:?}");
        for words in [
            "chatty: its login prints more than 256 KiB",
            "endless: it sent a line of more than 16 MiB",
            "newer: its vramscope is too new for this one; upgrade this one",
            "older: its vramscope is too old for this one; upgrade it there",
            "unasked: it sent what is not a reply",
            "rude: vramscope did not start there (a\\u{1b}[2Jb)",
        ] {
            assert!(ran.err.contains(words), "{words}: {ran:?}");
        }
        run_over(world, "pick --uuid --timeout 25 --hosts forged").fails(1, &["not a UUID"]);
    });
}

#[test]
fn no_ssh_outlives_a_monitor_that_is_killed_or_gives_up() {
    within("two-gpus", |world| {
        for is_killed in [true, false] {
            let timeout = if is_killed { 60 } else { 3 };
            let mut monitor =
                command(world, &format!("--hosts hung --once --timeout {timeout}")).spawn().unwrap();
            let pids = wait_for(|| fs::read_to_string("hung").ok());
            if is_killed {
                monitor.kill().unwrap();
            }
            assert_eq!(monitor.wait().unwrap().code(), (!is_killed).then_some(1));
            wait_until(|| !pids.split_whitespace().any(|pid| is_running(pid.parse().unwrap())));
            fs::remove_file("hung").unwrap();
        }
    });
}

#[test]
fn a_host_that_is_down_is_tried_ever_less_often_and_joins_the_stream_when_it_is_back() {
    within("two-gpus", |world| {
        let mut monitor = command(world, "--hosts down,a --json --interval 0.02 --timeout 25");
        let mut monitor = monitor.stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(monitor.stdout.take().unwrap()).lines();
        let mut documents = lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
        for document in documents.by_ref().take(50) {
            says(&document["hosts"][0]["error"], "unreachable: No route to host");
            assert_eq!(document["hosts"][1]["gpus"][1]["index"], 1);
        }
        let tries = fs::read_to_string("logins").unwrap().matches("down").count();
        assert!((1..=6).contains(&tries), "{tries}");
        world.write("mended", "");
        assert!(documents.take(3_000).any(|document| document["hosts"][0]["error"].is_null()));
        assert!(monitor.wait().unwrap().success());
    });
}

#[test]
fn pick_names_a_host_or_each_hosts_shortage() {
    within("two-gpus", |world| {
        let _job = Job::plain(CACHING);
        let ran = run_over(world, "pick --hosts down,a --timeout 25");
        ran.fails(1, &["down: it is unreachable"]);
        assert_eq!(ran.out, "a 1\n");
        let picked = run_over(world, "pick --hosts a,b --json --timeout 25").json();
        assert_eq!(json!([picked["picked"], picked["hosts"][1]["cuda_visible_devices"]]), json!(["a", "1"]));
        // The stand-in passes the variable on, as if the host's login had set it.
        let mut confined = command(world, "pick --hosts a --timeout 25");
        assert_eq!(Ran::of(confined.env("CUDA_VISIBLE_DEVICES", "0")).ok(), "a 0\n");
        run_over(world, "pick 3 --wait --hosts a --timeout 25").fails(1, &["a: cannot pick 3 GPUs"]);
    });
}

#[test]
fn two_names_for_one_machine_count_once() {
    within("two-gpus", |world| {
        let _job = Job::plain(CACHING);
        let last_line = |hosts: &str| {
            let table = run_over(world, &format!("--once --timeout 25 --hosts {hosts}")).ok();
            assert_eq!(table.contains("the same GPUs as gpu01"), hosts.contains(','), "{table}");
            table.lines().last().unwrap().to_owned()
        };
        let alone = last_line("gpu01");
        assert_eq!(last_line("gpu01,GPU01,root@node"), alone);
        let mut terminal = Terminal::shell(&line(world, "--hosts gpu01,GPU01"), (100, 24));
        terminal.wait(|text| text.contains("the same GPUs as gpu01") && text.contains(&alone));

        let hosts = &run_over(world, "--json --timeout 25 --hosts gpu01,GPU01").json()["hosts"];
        assert_eq!(json!([hosts[0]["same_as"], hosts[1]["same_as"]]), json!([null, "gpu01"]));
        let (_, workers) = dead_family(Job::plain);
        let doctor = run_over(world, "doctor --idle 0.4 --timeout 25 --hosts gpu01,GPU01");
        assert!(doctor.out.ends_with("1 of 1 host examined; 1 with problems.\n"), "{doctor:?}");
        let cleaned = run_over(world, "clean --yes --json --idle 0.4 --timeout 25 --hosts gpu01,GPU01");
        let hosts = &cleaned.json()["hosts"];
        assert_eq!(json!([cleaned.code, hosts[0]["ended"], hosts[1]["ended"]]), json!([0, workers, []]));
        let picked = run_over(world, "pick --json --timeout 25 --hosts gpu01,GPU01").json();
        assert_eq!([&hosts[1]["same_as"], &picked["hosts"][1]["same_as"]], ["gpu01"; 2]);
    });
}

#[test]
fn a_hosts_orphans_are_watched_with_progress_for_longer_than_the_timeout() {
    within("two-gpus", |world| {
        let (_, workers) = dead_family(Job::plain);
        let mut terminal =
            Terminal::shell(&line(world, "clean --yes --hosts a --idle 4 --timeout 3"), (100, 24));
        terminal.shows("Watching 2 orphans for work");
        assert!(workers.iter().copied().all(is_running));
        terminal.shows("a: Ended");
    });
}

#[test]
fn a_host_refuses_a_pid_that_has_another_start_time() {
    within("two-gpus", |_| {
        let (_, workers) = dead_family(Job::plain);
        let mut host = Job::start(&mut vramscope("stream"));
        let mut input = host.child.stdin.take().unwrap();
        assert_eq!([host.line(), host.line()], ["\n", "vramscope stream 3\n"]);
        let mut send = |body: Value| {
            writeln!(input, "{}", json!({"id": 1, "body": body})).unwrap();
            host.read()["body"].take()
        };
        let plan = json!({
            "action": {"Kill": {"End": {"secs": 0, "nanos": 0}}},
            "targets": {"Seen": [{"pid": workers[0], "start": 1}]},
            "consent": "Given",
            "may_offer_attach": false,
        });
        assert_eq!(
            send(json!({"action": {"Plan": plan}}))["done"]["Err"],
            json!({"pid": workers[0], "why": "Exited"})
        );
        assert_eq!(send(json!({"action": {"Commit": 1}}))["done"]["Err"]["why"], "Expired");
        says(&send(json!({"from_a_later_release": 1}))["refused"], "unknown variant");
        drop(input);
        assert!(host.child.wait().unwrap().success() && workers.into_iter().all(is_running));
    });
}

#[test]
fn a_host_that_stalls_loses_its_figures_and_the_keys_still_work() {
    within("two-gpus", |world| {
        let _job = Job::plain(CACHING);
        let mut terminal = Terminal::shell(&line(world, "--hosts a,down --readonly"), (80, 24));
        terminal.wait(|text| text.contains("1/2") && text.contains("! it is unreachable"));
        let is_stream = |pid: &u32| {
            fs::read(format!("/proc/{pid}/cmdline"))
                .is_ok_and(|line| line.ends_with(b"\0stream\0--readonly\0"))
        };
        let stream = (2..2_000).find(is_stream).unwrap();
        signal(stream, rustix::process::Signal::STOP);
        assert!(!terminal.shows("slow: no answer for").contains("1/2"));
        terminal.press("\rK");
        terminal.shows("started with --readonly");
        signal(stream, rustix::process::Signal::CONT);
        terminal.wait(|text| !text.contains("slow:"));
        terminal.press("xq");
        assert_eq!(terminal.exits(), 0);
    });
}

#[test]
fn a_pod_is_named_in_the_table_the_json_and_the_metrics() {
    within("two-gpus", |world| {
        let (job, uid) = (Job::plain(CACHING), "8c1f0a2b-1111-4222-8333-444455556666");
        world.write("cgroup", &format!("0::/kubepods/burstable/pod{uid}/{}\n", "3f2a1b9c".repeat(8)));
        let script = format!(
            "mount --bind cgroup /proc/{}/cgroup && mount -t tmpfs log /var/log && mkdir -p /var/log/pods/research_train-0_{uid}",
            job.pid
        );
        Ran::of(Command::new("sh").args(["-c", &script])).ok();
        assert_eq!(
            look().entry(job.pid)["pod"],
            json!({"uid": uid, "namespace": "research", "name": "train-0"})
        );
        assert!(run("--once").ok().contains("  pod research/train-0  "));
        let page = crate::exporter::Exporter::start().when(|page| page.0.contains("pod=")).0;
        assert!(page.contains(&format!(r#"pod="train-0",namespace="research",pod_uid="{uid}""#)), "{page}");
    });
}
