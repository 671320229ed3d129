//! Long runs, in which nothing may pile up.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::job::{CACHING, Job};
use crate::world::*;

/// What the memory allocator may add by itself, in KiB.
const SLACK: u64 = 512;

fn heap_kib(pid: u32) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.split_once("RssAnon:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

fn links(pid: u32) -> impl Iterator<Item = String> {
    let entries = std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    entries.filter_map(|entry| Some(entry.path().read_link().ok()?.display().to_string()))
}

#[test]
fn a_watcher_follows_a_job_without_holding_its_descriptors_and_sees_it_close_them() {
    within("h100", |_| {
        let mut job = Job::attached(CACHING);
        let mut stream = Job::start(&mut vramscope("--json --interval 0.02"));
        let (pid, watcher) = (job.pid, stream.pid);
        let mut until =
            |holds: &dyn Fn(&Value) -> bool| wait_until(|| holds(Document(stream.read()).entry(pid)));
        for count in 1..4 {
            job.run(&format!("kept{count} = Tensor(400 * MIB)"));
            until(&|entry| entry["memory"]["live"] == (100 + 400 * count) * MIB);
        }
        assert!(
            std::fs::read_to_string(format!("/proc/{watcher}/maps"))
                .unwrap()
                .contains("memfd:vramscope-ledger")
        );
        wait_until(|| links(watcher).all(|link| !link.contains("memfd:")));
        job.run(
            "for fd in map(int, os.listdir('/proc/self/fd')):
                link = os.path.realpath(f'/proc/self/fd/{fd}')
                if fd > 2 and ('memfd:vramscope ' in link or 'pipe:' in link): os.close(fd)",
        );
        until(&|entry| entry["source"] != "agent");
    });
}

/// Watches for at least so many samples, while processes come and go and absent PIDs never repeat.
fn churn(world: &World, samples: u32) {
    let mut stream = Job::start(&mut vramscope("--json --interval 0.001"));
    let (monitor, mut seen, mut absent) = (stream.pid, 0, 10_000_000..);
    let mut watch_until = |end: u32| {
        let mut fewest_descriptors = usize::MAX;
        while seen < end {
            let mut processes = [(); 8].map(|()| Job::holding(0, &mut Command::new("cat")));
            let pids = processes.iter().map(|process| process.pid).chain(absent.by_ref().take(8));
            let lines: String = pids.map(|pid| format!("process gpu=0 pid={pid} used={MIB}\n")).collect();
            world.add(&lines);
            while {
                seen += 1;
                Document(stream.read()).entries(processes[0].pid).is_empty()
            } {}
            world.remove(&format!("{lines}\n"));
            processes.iter_mut().for_each(Job::kill);
            // A sample in progress holds a few more, so the fewest of the last stretch is what counts.
            if seen + 200 >= end {
                let (stats, others): (Vec<_>, Vec<_>) =
                    links(monitor).partition(|link| link.contains("/stat"));
                // Each process of a sample has one kept open.
                assert!(stats.len() < 24, "{stats:?}");
                fewest_descriptors = fewest_descriptors.min(others.len());
            }
        }
        (heap_kib(monitor), fewest_descriptors)
    };
    let (early, late) = (watch_until(300), watch_until(samples));
    assert!(late.0 <= early.0 + SLACK && late.1 <= early.1 + 4, "{early:?} became {late:?}");
}

#[test]
fn memory_and_descriptors_stay_flat_as_pids_change() {
    within("two-gpus", |world| churn(world, 1_500));
}

#[test]
#[ignore = "takes about an hour"]
fn memory_and_descriptors_stay_flat_for_a_million_samples() {
    within("two-gpus", |world| churn(world, 1_000_000));
}

#[test]
fn a_day_long_recording_replays_in_constant_memory() {
    let mut player =
        vramscope("replay /dev/stdin --json").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut input = player.stdin.take().unwrap();
    writeln!(input, "{}", json!({"vramscope_recording": 1})).unwrap();
    // A write returns only once all but a pipe's worth has been read.
    let mut play = |steps: std::ops::Range<u64>| {
        for step in steps {
            let pids = [1, 2 + 3 * step, 3 + 3 * step, 4 + 3 * step];
            let listings =
                pids.map(|pid| json!({"pid": pid, "used": 4096 * MIB + step, "compute": true, "sm": 0}));
            let processes = pids[..3].iter().map(|pid| (pid.to_string(), json!({"pid": pid, "image": pid})));
            let sample = json!({"time_ms": step, "uptime_ms": step * 5_000, "host": {}, "gpus": [{"listings": listings}],
                                "processes": serde_json::Map::from_iter(processes)});
            input.write_all(format!("{sample}\n").as_bytes()).unwrap();
        }
        heap_kib(player.id())
    };
    let (early, late) = (play(0..1_000), play(1_000..17_280));
    assert!(late <= early + SLACK, "{early} KiB became {late}");
    drop(input);
    let output = player.wait_with_output().unwrap();
    assert!(output.status.success() && String::from_utf8_lossy(&output.stdout).contains("\"time_ms\":17279"));
}
