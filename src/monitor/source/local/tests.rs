//! The readers of processes, on a small made-up `/proc`.

use std::fs;
use std::os::unix::fs::symlink;

use super::processes::{Interest, Processes};
use super::search::{Depth, search};
use super::signal::Handle;
use crate::monitor::proc::{PROC, Proc};
use crate::monitor::sample::{HostId, Identity, Pid, Process};

/// These are past the kernel's highest PID, so no reader can find them in the real `/proc`.
const JOB: Pid = 5_000_001;
const WORKER: Pid = 5_000_002;

fn add(proc: Proc, pid: Pid, parent: Pid, flags: u32) {
    fs::create_dir_all(proc.path(pid, "fd")).unwrap();
    let stat = format!("{pid} (python) S {parent} 4 5 0 -1 {flags} 0 0 0 0 10 20 0 0 20 0 2 0 999 1 2");
    let status = format!("Tgid:\t{pid}\nUid:\t1000\t0\t0\t0\n");
    let lesser = [("cmdline", "python\0train.py\0"), ("environ", "RANK=3\0HF_TOKEN=secret\0")];
    for (file, text) in [("stat", &*stat), ("status", &*status)].into_iter().chain(lesser) {
        fs::write(proc.path(pid, file), text).unwrap();
    }
}

#[test]
fn a_worker_that_holds_a_gpu_is_found_and_read_with_its_parent() {
    let root = tempfile::tempdir().unwrap();
    let proc = Proc(root.path().to_str().unwrap().to_owned().leak());
    add(proc, JOB, 0, 0);
    add(proc, WORKER, JOB, 0x40);
    symlink("/dev/nvidia3", proc.link(WORKER, 7)).unwrap();
    assert_eq!(search(proc, Depth::Forks, false).holders, [WORKER]);

    let mut processes = Processes::new(proc);
    let mut read = || {
        processes.read(WORKER, Interest::Holder);
        processes.read_ancestors();
        Some(processes.finish()).filter(|found| found[&WORKER].command.is_some())
    };
    // A command line comes from another thread, which a busy machine may delay.
    let found = (0..100).find_map(|_| read()).unwrap();
    assert_eq!(Vec::from_iter(found.keys().copied()), [JOB, WORKER]);
    let worker = &found[&WORKER];
    assert_eq!((&**worker.title(), worker.uid, worker.rank()), ("python train.py", 1000, Some(3)));
    assert_eq!((worker.forked, worker.holds(Some(3)), worker.environment.len()), (true, Some(true), 1));
}

#[test]
fn a_process_that_was_read_from_elsewhere_is_never_one_of_this_host() {
    let pid = std::process::id();
    let own =
        Process { host: HostId::Local, pid, start: PROC.stat(pid).unwrap().start, ..Process::default() };
    let copy: Process = serde_json::from_value(serde_json::json!(own)).unwrap();
    let is_reached = |key: Identity| (Handle::open(key).is_some(), super::environment(key).is_some());
    assert_eq!([own.identity(), copy.identity()].map(is_reached), [(true, true), (false, false)]);
}
