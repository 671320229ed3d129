//! Processes that have lost their parent and are still wanted, and the watch that tells them from orphans.

use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::json;

use crate::job::{Job, dead_family};
use crate::orphans::{HELD, assert_cleaned, assert_no_orphans, assert_spared};
use crate::terminal::Terminal;
use crate::world::*;

/// What the processes of these tests do. Each begins on SIGUSR1.
const WORK: &str = r#"
from launchers import *
import signal, time

def on_signal(work, *arguments):
    signal.signal(signal.SIGUSR1, lambda *_: work(*arguments))

def wait_for(script):
    subprocess.run(["sh", "-c", "echo $$ >child.new; mv child.new child; " + script], stdin=subprocess.DEVNULL)

def wait_for_program(script):
    subprocess.run(script, shell=True, stdin=subprocess.DEVNULL)

def read_from(script):
    child = subprocess.Popen(script, shell=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    if script.endswith("&"):
        child.stdin.close()
        child.wait()
    open("reading", "w").close()
    child.stdout.read()

def evaluate(work_s, rest_s):
    while True:
        until = time.monotonic() + work_s
        while time.monotonic() < until:
            Tensor(MIB)
        open("rests", "a").write(".")
        time.sleep(rest_s)

def poll():
    while True:
        time.sleep(0.05)
"#;
const BUSY: &str = "while :; do :; done";

fn job(world: &World) -> Job {
    world.write("work.py", WORK);
    Job::plain("sys.path.append(os.getcwd()); from work import *")
}

/// Has the process begin its work, and returns the child that it then waits for.
fn start_child(pid: u32) -> u32 {
    signal(pid, Signal::USR1);
    let child = wait_for(|| std::fs::read_to_string("child").ok());
    std::fs::remove_file("child").unwrap();
    child.trim().parse().unwrap()
}

fn wait_for_rest(number: usize) {
    wait_until(|| std::fs::read("rests").is_ok_and(|rests| rests.len() >= number));
}

#[test]
fn a_rank_under_nohup_that_waits_for_a_busy_scorer_is_spared_until_that_ends() {
    within("two-gpus", |world| {
        world.write("work.py", WORK);
        let mut first = Job::puppet(Command::new("nohup").arg(python()), "from launchers import *; take()");
        let code = format!("from work import *; on_signal(wait_for, {BUSY:?})");
        let rank = first.pids(&format!("launch('1', code={code:?})"))[0];
        let scorer = start_child(rank);
        first.tell("os._exit(0)");
        first.child.wait().unwrap();
        assert_spared(&[rank, scorer]);
        says(&look().finding("orphan")["advice"], &format!("{scorer}, is at work"));
        signal(scorer, Signal::KILL);
        assert_cleaned(&[rank], HELD);
    });
}

#[test]
fn an_uploader_is_spared_for_any_work_of_its_descendants() {
    within("two-gpus", |world| {
        let slow_writer = "import os, time\nwhile True: os.write(1, bytes(4096)); time.sleep(0.1)";
        for script in [
            BUSY.into(),
            format!("sh -c '({BUSY}) & wait' & wait"),
            "while :; do sleep 0.1; done".into(),
            format!("exec {} -ISc '{slow_writer}' >upload", python()),
        ] {
            let mut job = job(world);
            job.run(&format!("take(); script = {script:?}"));
            let uploader =
                job.pids("forks(1, b'python', lambda: (os.setpgrp(), on_signal(wait_for, script)))")[0];
            let child = start_child(uploader);
            wait_until(|| {
                !script.contains("upload") || std::fs::metadata("upload").is_ok_and(|file| file.len() > 0)
            });
            job.tell("os._exit(0)");
            job.child.wait().unwrap();
            assert_spared(&[uploader, child]);
            assert_eq!(look().finding("orphan")["certain"], false, "{script}");
            Job::plain(&format!("os.killpg({uploader}, 9)"));
            wait_until(|| look().findings("orphan").is_empty());
        }
    });
}

#[test]
fn an_idle_child_spares_nobody() {
    within("two-gpus", |world| {
        let mut job = job(world);
        let worker = job.pids("[start('spawn', on_signal, wait_for, 'exec sleep 600')]")[0];
        start_child(worker);
        job.kill();
        assert_cleaned(&[worker], HELD);
    });
}

/// A command for a Python that runs `code`, names itself as the child, and then waits.
fn waiting_program(world: &World, code: &str) -> String {
    let wait =
        "open('child.new', 'w').write(str(os.getpid())); os.rename('child.new', 'child'); signal.pause()";
    world.write("program.py", &format!("import os, signal, socket\n{code}\n{wait}"));
    format!("{} -IS program.py", python())
}

/// An orphaned worker that has begun `work` on this script is only probable until the program ends.
fn assert_spared_while_it_runs(world: &World, work: &str, script: &str) {
    let mut job = job(world);
    let worker = job.pids(&format!("[start('spawn', on_signal, {work}, {script:?})]"))[0];
    let program = start_child(worker);
    wait_until(|| work != "read_from" || std::fs::metadata("reading").is_ok());
    job.kill();
    assert_spared(&[worker, program]);
    says(&look().finding("orphan")["advice"], &program.to_string());
    signal(program, Signal::KILL);
    assert_cleaned(&[worker], HELD);
}

#[test]
fn a_worker_that_reads_the_output_of_a_program_in_the_background_is_spared() {
    within("two-gpus", |world| {
        let script = format!("{} &", waiting_program(world, ""));
        assert_spared_while_it_runs(world, "read_from", &script);
    });
}

#[test]
fn a_worker_whose_child_is_the_client_of_a_living_server_is_spared() {
    within("two-gpus", |world| {
        let mut server = Job::plain("import socket; listener = socket.create_server(('127.0.0.1', 0))");
        server.run("import threading; clients = []");
        server.run("threading.Thread(target=lambda: clients.append(listener.accept()), daemon=True).start()");
        let port = server.pids("[listener.getsockname()[1]]")[0];
        let program = waiting_program(world, &format!("s = socket.create_connection(('127.0.0.1', {port}))"));
        assert_spared_while_it_runs(world, "wait_for_program", &program);
    });
}

#[test]
fn a_worker_whose_child_listens_is_spared() {
    within("two-gpus", |world| {
        let program = waiting_program(world, "s = socket.create_server(('127.0.0.1', 0))");
        assert_spared_while_it_runs(world, "read_from", &program);
    });
}

#[test]
fn the_output_of_an_idle_child_spares_nobody() {
    within("two-gpus", |world| {
        let (mut job, program) = (job(world), waiting_program(world, ""));
        let worker = job.pids(&format!("[start('spawn', on_signal, read_from, {program:?})]"))[0];
        start_child(worker);
        job.kill();
        assert_cleaned(&[worker], HELD);
    });
}

/// The one test that gives no `--idle`.
#[test]
fn by_default_an_evaluator_that_works_1_s_in_4_is_spared_and_a_polling_orphan_ends_after_10_s() {
    within("two-gpus", |world| {
        let (mut parent, mut other) = (job(world), job(world));
        other.run("os.setpgrp()");
        let evaluator = parent.pids("[start('spawn', on_signal, evaluate, 1, 3)]")[0];
        let polling = other.pids("[start('spawn', on_signal, poll)]")[0];
        [evaluator, polling].into_iter().for_each(|pid| signal(pid, Signal::USR1));
        parent.kill();
        other.kill();
        wait_for_rest(1);

        let table = run("--once").ok();
        assert!(table.contains("`vramscope clean` watches") && !table.contains("End it"), "{table}");
        let doctor = std::thread::spawn(move || run(&format!("doctor --json --pid {evaluator}")).json());
        let (started, mut terminal) = (Instant::now(), Terminal::open("clean --yes"));
        terminal.shows(" for work [");
        let text = terminal.shows(&format!("Ended {polling};"));
        assert!(started.elapsed() >= Duration::from_secs(10) && !text.contains("Watching"), "{text}");
        assert_eq!((terminal.exits(), is_running(evaluator)), (0, true));
        assert_eq!(Document(doctor.join().unwrap()).finding("orphan")["certain"], false);
    });
}

#[test]
fn an_attached_job_that_has_come_back_from_a_pause_is_given_longer_than_the_watch() {
    within("two-gpus", |world| {
        world.write("work.py", WORK);
        let mut parent = Job::attached("sys.path.append(os.getcwd()); from work import *");
        let evaluator = parent.pids("[start('spawn', on_signal, evaluate, 0.3, 4)]")[0];
        entry_when(evaluator, |entry| entry["attached"] == true);
        signal(evaluator, Signal::USR1);
        parent.kill();
        wait_for_rest(2);
        wait_until(|| look().finding("orphan")["advice"].to_string().contains("come back from a pause of"));
        assert_spared(&[evaluator]);
    });
}

#[test]
fn nothing_is_watched_when_there_is_nothing_to_end() {
    within("two-gpus", |_| {
        // A watch of this length would outlast the test.
        let has_nothing = || Terminal::open("clean --yes --idle 3600").shows("no certain orphans");
        has_nothing();
        Job::plain("weights = Tensor(8 * MIB); forks(1, work=lambda: any(iter(int, 1)))").kill();
        has_nothing();
        let (_, workers) = dead_family(Job::plain);
        Terminal::open("clean --yes --idle 3600").shows("Watching 2 orphans for work");
        assert!(workers.into_iter().all(is_running));
    });
}

#[test]
fn an_engine_that_a_python_subreaper_has_adopted_is_reported() {
    within("two-gpus", |_| {
        for (arguments, severity) in [
            ("b'my-engine', 'os', 'multiprocessing'", "problem"),
            ("b'VLLM::EngineCore', 'multiprocessing', 'multiprocessing'", "problem"),
            ("b'my-engine', 'os', 'os', new_group=True", "problem"),
            ("b'VLLM::EngineCore', 'os', 'os'", "note"),
        ] {
            let mut reaper = Job::plain("from launchers import *; become_subreaper()");
            let pids = reaper.pids(&format!("fork_instance({arguments})"));
            if severity == "problem" {
                assert_no_orphans();
            }
            reaper.run(&format!("os.kill({0}, 9); os.waitpid({0}, 0)", pids[0]));
            let document = look();
            let found = ["pids", "severity", "certain"].map(|name| &document.finding("orphan")[name]);
            assert_eq!(json!(found), json!([[pids[1]], severity, false]), "{arguments}");
            reaper.run(&format!("os.kill({0}, 9); os.waitpid({0}, 0)", pids[1]));
        }
    });
}

#[test]
fn a_retitled_fork_is_not_reported_for_the_pipes_of_a_finished_sibling() {
    within("two-gpus", |_| {
        let mut server = Job::plain("from launchers import *; become_subreaper()");
        let workers = server.pids("[start('fork', retitle, b'VLLM::Worker') for _ in range(2)]");
        server.run(&format!(
            "os.kill({}, 9)\nwhile len(multiprocessing.active_children()) > 1: pass",
            workers[0]
        ));
        assert_no_orphans();
    });
}
