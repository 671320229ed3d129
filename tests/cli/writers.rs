//! What a channel's writer may and may not do inside a job. Every test runs against both writers.

use std::process::{Command, Stdio};

use serde_json::json;

use crate::job::Job;
use crate::plugged::library;
use crate::world::*;

#[derive(Clone, Copy)]
enum Writer {
    Allocator,
    Agent,
}

macro_rules! for_both_writers {
    ($($test:ident),* $(,)?) => {
        mod allocator {
            $(#[test] fn $test() { super::within("two-gpus", |_| super::$test(super::Writer::Allocator)) })*
        }
        mod agent {
            $(#[test] fn $test() { super::within("two-gpus", |_| super::$test(super::Writer::Agent)) })*
        }
    };
}

for_both_writers![
    publishes_and_returns_what_it_predicted,
    leaves_files_that_took_its_numbers_untouched,
    takes_nothing_from_a_pipe_put_over_its_descriptors,
    closes_none_of_the_jobs_files_at_exit,
    closes_none_of_the_jobs_files_in_a_fork,
    does_not_spin_when_any_one_descriptor_is_closed,
    raises_no_sigpipe_when_the_doorbell_has_no_reader,
    takes_none_of_the_jobs_signals,
    is_not_served_or_stopped_by_a_fork,
    leaves_no_descriptor_to_a_program_that_the_job_starts,
];

/// `ours` are the writer's descriptors, and `beats(n)` returns once it has published `n` more times.
const INSTRUMENTS: &str = r#"
import struct
memory = channel()
bell, inode = struct.unpack_from("<i8xQ", memory, 20)
def link(number):
    path = f"/proc/self/fd/{number}"
    return os.readlink(path) if os.path.lexists(path) else ""
ours = [number for number in range(64) if link(number) in (f"pipe:[{inode}]", "/memfd:vramscope (deleted)")]
assert len(ours) >= 3 and bell in ours
heartbeat = lambda: struct.unpack_from("<QQ", memory, 4112)
def beats(count):
    first, deadline = heartbeat()[0], time.monotonic() + 30
    while heartbeat()[0] < first + count:
        assert time.monotonic() < deadline, "the writer has stopped"
        time.sleep(0.01)
# The test's own mapping holds a descriptor, which Python would close at exit.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))
beats(1)
"#;

/// A Python with 8 MiB live and 64 MiB to release, reported by this writer alone.
fn start(writer: Writer) -> Job {
    let mut command = match writer {
        Writer::Allocator => Command::new(python()),
        Writer::Agent => vramscope(&format!("run -- {}", python())),
    };
    let code = match writer {
        Writer::Allocator => format!(
            "library, buffer = ctypes.CDLL({:?}), ctypes.c_void_p()\n\
             for size in 8, 64: assert library.vramscope_alloc(ctypes.byref(buffer), ctypes.c_size_t(size * MIB), 0, None) == 0\n\
             library.vramscope_free(buffer, 0)",
            library()
        ),
        Writer::Agent => "kept = Tensor(8 * MIB); Tensor(64 * MIB)".into(),
    };
    Job::puppet(command.stderr(Stdio::piped()), &(code + INSTRUMENTS))
}

#[track_caller]
fn exits_silently(mut job: Job) {
    job.child.stdin.take();
    let ended = job.child.wait_with_output().unwrap();
    assert_eq!((ended.status.code(), &*String::from_utf8_lossy(&ended.stderr)), (Some(0), ""));
}

fn publishes_and_returns_what_it_predicted(writer: Writer) {
    let job = start(writer);
    let entry = entry_when(job.pid, |entry| entry["memory"]["releasable"] == 64 * MIB);
    assert_eq!(entry["memory"]["live"], 8 * MIB);
    let result = &run(&format!("empty-cache {} --json --timeout 30", job.pid)).json()["results"][0];
    assert_eq!([&result["predicted"], &result["returned"]], [64 * MIB; 2]);
    exits_silently(job);
}

fn leaves_files_that_took_its_numbers_untouched(writer: Writer) {
    std::fs::write("data", "precious").unwrap();
    let mut job = start(writer);
    job.run("os.closerange(3, 64); files = [open('data', 'r+') for _ in range(24)]");
    // A writer that has gone astray no longer publishes, and so the file is watched too.
    job.run("first = heartbeat()[0]\nwhile heartbeat()[0] < first + 3 and os.path.getsize('data') == 8: time.sleep(0.01)");
    assert_eq!(job.run("list({file.read(9) for file in files})"), json!(["precious"]));
    exits_silently(job);
    assert_eq!(std::fs::read("data").unwrap(), b"precious");
}

fn takes_nothing_from_a_pipe_put_over_its_descriptors(writer: Writer) {
    let mut job = start(writer);
    job.run(
        "source, sink = os.pipe2(os.O_NONBLOCK); os.write(sink, b'batch'); os.dup2(source, bell); beats(3)",
    );
    job.run("for number in set(ours) - {bell}: os.dup2(sink, number)\nbeats(3)");
    assert_eq!(job.run("os.read(source, 99).decode()"), "batch");
    exits_silently(job);
}

fn closes_none_of_the_jobs_files_at_exit(writer: Writer) {
    let mut job = start(writer);
    // The C library flushes its buffers last, after Python has finished.
    job.run(
        "libc = ctypes.CDLL(None); libc.fdopen.restype = ctypes.c_void_p\n\
         log = os.open('log', os.O_WRONLY | os.O_CREAT | os.O_APPEND)\n\
         for number in ours: libc.fputs(b'x', ctypes.c_void_p(libc.fdopen(os.dup2(log, number), b'a')))",
    );
    let expected = job.run("beats(2); 'x' * len(ours)");
    exits_silently(job);
    assert_eq!(std::fs::read_to_string("log").unwrap(), expected.as_str().unwrap());
}

fn closes_none_of_the_jobs_files_in_a_fork(writer: Writer) {
    let mut job = start(writer);
    job.run("null = os.open('/dev/null', os.O_RDWR)\nfor number in ours: os.dup2(null, number)");
    let child = job.pids("forks(1)")[0];
    let links = format!("list({{os.readlink(f'/proc/{child}/fd/{{number}}') for number in ours}})");
    assert_eq!(job.run(&links), json!(["/dev/null"]));
}

fn does_not_spin_when_any_one_descriptor_is_closed(writer: Writer) {
    for place in 0..3 {
        let mut job = start(writer);
        job.run(&format!("os.close(ours[{place}]); beats(2)"));
        // A writer that sleeps publishes four times a second, and one that spins thousands of times.
        // A slow machine can only lower the rate.
        job.run("began, first = time.monotonic(), heartbeat()[0]; beats(3)");
        let per_second = job.run("(heartbeat()[0] - first) / (time.monotonic() - began)");
        assert!(per_second.as_f64().unwrap() < 50.0, "{per_second}");
        exits_silently(job);
    }
}

fn raises_no_sigpipe_when_the_doorbell_has_no_reader(writer: Writer) {
    let mut job = start(writer);
    job.run("signal.signal(signal.SIGPIPE, signal.SIG_DFL); os.close(bell); beats(2)");
    exits_silently(job);
}

fn takes_none_of_the_jobs_signals(writer: Writer) {
    let mut job = start(writer);
    job.run("wanted = [signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGRTMIN]");
    assert_eq!(job.run("list(signal.pthread_sigmask(signal.SIG_BLOCK, wanted))"), json!([]));
    job.run("for number in wanted: os.kill(os.getpid(), number)\nbeats(2)");
    assert_eq!(job.run("all(signal.sigwait([number]) == number for number in wanted)"), true);
    exits_silently(job);
}

fn is_not_served_or_stopped_by_a_fork(writer: Writer) {
    let mut job = start(writer);
    assert_eq!(job.run("os.wait()[1] if os.fork() else sys.exit(0)"), 0);
    let child = job.pids("beats(2); forks(1)")[0];
    assert_eq!(std::fs::read_dir(format!("/proc/{child}/task")).unwrap().count(), 1);
    assert!(run(&format!("empty-cache {} --dry-run --timeout 30", job.pid)).ok().contains("64 MiB"));
}

fn leaves_no_descriptor_to_a_program_that_the_job_starts(writer: Writer) {
    let mut job = start(writer);
    let listing =
        job.run("subprocess.check_output(['ls', '-l', '/proc/self/fd/'], close_fds=False, text=True)");
    let (listing, doorbell) = (listing.as_str().unwrap(), format!("pipe:[{}]", job.run("inode")));
    assert!(listing.contains("0 -> pipe:"), "{listing}");
    assert!(!listing.contains("memfd:vramscope") && !listing.contains(&doorbell), "{listing}");
}
