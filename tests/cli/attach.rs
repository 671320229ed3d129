//! `vramscope attach`: the jobs that it works on, what it refuses, and the offers of it.

use std::process::{Command, Stdio};

use rustix::process::Signal;
use serde_json::json;

use crate::job::{CACHING, Job};
use crate::terminal::Terminal;
use crate::world::*;

pub const THREADS: &str = "len(os.listdir('/proc/self/task'))";
/// The parts of the standard library that the agent uses, for a job that is about to lose sight of it.
const IMPORTS: &str = "import fcntl, zlib, inspect, array, weakref, typing, dis, gc, atexit, heapq, bisect, datetime, __future__";

/// Code for a job that was not prepared, and has the driver's threads.
pub fn running_code(code: &str) -> String {
    format!("{CACHING}; damage = driver_threads()\n{code}")
}

pub fn running(code: &str) -> Job {
    Job::plain(&running_code(code))
}

pub fn attach(job: &Job) -> Ran {
    run(&format!("attach {} --yes --timeout 30", job.pid))
}

#[track_caller]
pub fn attaches_and_answers(job: &Job) {
    let pid = job.pid;
    assert_eq!(attach(job).ok(), format!("{pid} is attached: 100 MiB live, 300 MiB cached.\n"));
    assert!(run(&format!("empty-cache {pid} --timeout 30")).ok().contains("returned 300 MiB"));
}

#[test]
fn a_job_is_attached_like_any_other_and_nothing_else_changes() {
    within("two-gpus", |world| {
        let code = "import gc; torch.cuda.set_device(1); gc.set_threshold(701, 11, 12)\n".to_owned()
            + &running_code("");
        let mut job = Job::puppet(Command::new(python()).stderr(Stdio::piped()), &code);
        let own = "sorted(globals()), gc.isenabled(), gc.get_threshold(), sys.path, threading.active_count()";
        let loose_code = "[line for line in open('/proc/self/maps') if line.split()[1::3] == ['r-xp', '0']]";
        let code_before = job.run(loose_code);
        let (before, threads) = (job.run(own), job.run(THREADS).as_u64().unwrap());
        attaches_and_answers(&job);
        assert!(run(&format!("holders {}", job.pid)).ok().contains("kept"));
        assert_eq!(look().entry(job.pid)["source"], "agent");
        assert_eq!(json!([job.run(own), job.run("damage()")]), json!([before, 0]));
        assert_eq!(world.events(job.pid), ["context gpu=1"]);

        let again = json!({"pid": job.pid, "attached": true, "already": true, "live": 100 * MIB, "cached": 0, "native": true, "sharing": false, "error": null});
        assert_eq!(run(&format!("attach {} --json", job.pid)).json(), json!({"results": [again]}));
        // The thread that loaded the agent ends, and takes its code with it.
        wait_until(|| job.run(THREADS) == threads + 1);
        assert_eq!(job.run(loose_code), code_before);
        let ended = job.child.wait_with_output().unwrap();
        assert_eq!((ended.status.code(), &ended.stderr[..]), (Some(0), &b""[..]));
    });
}

#[test]
fn an_error_after_attaching_leaves_a_report_with_holders() {
    within("two-gpus", |_| {
        let mut job = running("");
        attaches_and_answers(&job);
        job.run("try: Tensor(200 << 30)\nexcept RuntimeError: pass");
        let report = wait_for(|| run("oom --json").json()["reports"].get(0).cloned());
        assert_eq!(json!([report["pid"], report["cause"]]), json!([job.pid, "request"]));
        assert_eq!(report["holders"]["holders"][0]["paths"], json!(["kept"]));
    });
}

#[test]
fn it_works_whatever_the_job_is_doing() {
    within("two-gpus", |_| {
        let sleeper = "thread = threading.Thread(target=time.sleep, args=[999]); thread.start()";
        for (prepare, work) in [
            ("", "while True: pass"),
            ("", "time.sleep(999)"),
            (sleeper, "thread.join()"),
            // The script has ended, and Python waits for its thread.
            (sleeper, "sys.exit()"),
            ("import asyncio", "asyncio.run(asyncio.sleep(999))"),
        ] {
            let mut job = running(prepare);
            let allows_no_thread = job.run("(3, 12) <= sys.version_info < (3, 12, 3)") == true;
            job.tell(&format!("print(0, flush=True)\n{work}"));
            job.read();
            if work == "sys.exit()" && allows_no_thread {
                wait_until(|| state(job.pid) == Some('S'));
                attach(&job).fails(1, &["its script has ended"]);
            } else {
                attaches_and_answers(&job);
            }
            job.kill();
        }
    });
}

#[test]
fn a_job_that_was_once_stopped_is_attached() {
    within("two-gpus", |_| {
        let mut job = running("");
        signal(job.pid, Signal::STOP);
        wait_until(|| state(job.pid) == Some('T'));
        attach(&job).fails(1, &["stopped", "kill -CONT"]);
        signal(job.pid, Signal::CONT);
        attaches_and_answers(&job);
        assert_eq!(job.run("damage()"), 0);
    });
}

#[test]
fn cupy_and_jax_are_attached_and_an_earlier_cupy_cache_is_kept() {
    within("two-gpus", |_| {
        let cupy =
            Job::plain("import cupy; kept = cupy.empty(8 * MIB); cupy.empty(16 * MIB); driver_threads()");
        assert!(attach(&cupy).ok().contains("8 MiB live, 16 MiB cached"));
        assert!(run(&format!("empty-cache {}", cupy.pid)).ok().contains("returned 0 B"));
        let jax = Job::plain("import jax; jax.allocate(24 * MIB); driver_threads()");
        attach(&jax).ok();
        assert_eq!(look().entry(jax.pid)["source"], "agent");
    });
}

#[test]
fn a_capture_that_began_earlier_is_waited_for_on_any_thread() {
    within("two-gpus", |world| {
        let mut job = running(
            "done, graph = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()\n\
             done.capture_begin(); Tensor(64 * MIB); done.capture_end()\n\
             thread = threading.Thread(target=graph.capture_begin); thread.start(); thread.join()",
        );
        attach(&job).ok();
        run(&format!("empty-cache {} --timeout 1", job.pid)).fails(1, &["capturing a CUDA graph"]);
        job.run("graph.capture_end()");
        assert!(
            run(&format!("empty-cache {}", job.pid)).ok().contains("returned 300 MiB (predicted 300 MiB)")
        );
        job.run("del done");
        assert!(run(&format!("empty-cache {}", job.pid)).ok().contains("returned 64 MiB (predicted 64 MiB)"));
        assert_eq!(world.events(job.pid), ["context gpu=0"]);
    });
}

#[test]
fn a_job_in_a_container_with_a_read_only_file_system_is_attached_from_the_host() {
    within("two-gpus", |world| {
        let mut container = Command::new("unshare");
        container.args(["--pid", "--fork", "--mount-proc", &python()]);
        let mut job = Job::puppet(&mut container, &running_code(""));
        // Its root becomes an empty, read-only directory with only /proc in it. The standard library stays loaded.
        job.run(&format!(
            "{IMPORTS}\n\
             os.mkdir('root'); os.system('mount -t tmpfs none root && mkdir root/proc && mount -t proc proc root/proc && mount -o remount,ro root')\n\
             os.chroot('root'); os.chdir('/'); assert os.getpid() == 1 and not os.access('/', os.W_OK)")
        );
        let children = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", job.pid)).unwrap();
        let pid: u32 = children.trim().parse().unwrap();
        std::fs::remove_dir_all("ledger").unwrap();
        world.add(&format!("process gpu=0 pid={pid} used={}", CONTEXT + 400 * MIB));
        assert!(run(&format!("attach {pid} --yes")).ok().contains("100 MiB live, 300 MiB cached"));
        assert!(run(&format!("holders {pid}")).ok().contains("kept"));
    });
}

#[test]
#[ignore = "needs root, for a second user"]
fn root_attaches_another_users_job_and_its_owner_can_then_ask() {
    within("two-gpus", |world| {
        let job = running(&format!(
            "{IMPORTS}\n\
             os.setgid(65534); os.setuid(65534); ctypes.CDLL(None).prctl(4, 1)"
        ));
        attach(&job).ok();
        assert!(crate::users::as_nobody(world, &format!("holders {}", job.pid)).ok().contains("kept"));
        let roots = running("");
        let ran = crate::users::as_nobody(world, &format!("attach {} --yes", roots.pid));
        ran.fails(1, &["another user", &format!("sudo $(command -v vramscope) attach {}", roots.pid)]);
    });
}

#[test]
#[ignore = "needs scripts/make-pythons"]
fn real_pythons_from_the_oldest_to_the_newest_are_attached() {
    within("two-gpus", |_| {
        for name in ["oldest", "libraries", "newest", "free-threaded"] {
            let mut python = Command::new(format!("{ROOT}/target/pythons/{name}/bin/python"));
            let mut job = Job::puppet(&mut python, &running_code(""));
            attaches_and_answers(&job);
            assert_eq!(job.run("damage()"), 0);
            assert!(job.child.wait().unwrap().success(), "{name}");
        }
    });
}

#[test]
fn it_is_never_implicit() {
    within("two-gpus", |_| {
        let job = running("");
        let pid = job.pid;
        run(&format!("attach {pid}")).fails(1, &["no terminal", "--yes"]);
        run(&format!("--readonly attach {pid} --yes")).fails(1, &["--readonly"]);
        run(&format!("holders {pid}")).fails(1, &[&format!("`vramscope attach {pid}`")]);
        let mut readonly = Terminal::open(&format!("--readonly holders {pid}"));
        assert_eq!(readonly.exits(), 1);
        for command in ["attach", "holders", "empty-cache"] {
            let mut terminal = Terminal::open(&format!("{command} {pid}"));
            assert!(terminal.shows("Attach it now? [y/N]").contains("ptrace"));
            terminal.press("\n");
            assert_eq!(terminal.exits(), 1);
        }
        let mut screen = Terminal::open("--readonly");
        screen.shows("918M");
        screen.press("w");
        screen.shows("cannot be asked");
        assert_eq!(look().entry(pid)["attached"], false);
    });
}

#[test]
fn commands_and_keys_offer_it_and_carry_on() {
    within("two-gpus", |_| {
        for (command, answer) in
            [("attach", "is attached"), ("holders", "kept"), ("empty-cache", "returned 300 MiB")]
        {
            let mut job = running("");
            let mut terminal = Terminal::open(&format!("{command} {}", job.pid));
            terminal.shows("[y/N]");
            terminal.press("y\n");
            terminal.shows(answer);
            assert_eq!(terminal.exits(), 0);
            job.kill();
        }
        for (key, answer) in [("w", "kept"), ("E", "would return 300 MiB")] {
            let (mut job, mut screen) = (running(""), Terminal::open(""));
            screen.shows("918M");
            screen.press(key);
            screen.shows("Attach it now?");
            screen.press("y");
            screen.shows(answer);
            job.kill();
        }
    });
}

#[test]
fn each_refusal_has_its_reason_and_leaves_the_job_as_it_was() {
    within("two-gpus", |world| {
        let refuses = |mut job: Job, words: &[&str]| {
            attach(&job).fails(1, words);
            assert_eq!(job.run("'vramscope' in sys.modules"), false);
            job.kill();
        };
        for (name, value) in [("VRAMSCOPE_ATTACH", "0"), ("PYTHON_DISABLE_REMOTE_DEBUG", "1")] {
            refuses(
                Job::puppet(Command::new(python()).env(name, value), &running_code("")),
                &["forbids", name],
            );
            refuses(running(&format!("os.environ['{name}'] = '{value}'")), &["forbids", name]);
        }
        refuses(Job::plain(CACHING), &["no thread of the CUDA driver", "vramscope run"]);
        let busy = format!(
            "{CACHING}; named = threading.Event(); threading.Thread(target=lambda: (rename(b'cuda-EvtHandlr'), named.set(), time.sleep(999))).start(); named.wait()"
        );
        refuses(Job::plain(&busy), &["safe to borrow"]);
        let forbidding = "def forbid(event, _):\n if event == 'compile' and threading.get_native_id() != os.getpid(): raise OSError\nsys.addaudithook(forbid)";
        refuses(running(forbidding), &["audit hook"]);

        let sleep = Job::holding(0, Command::new("sleep").arg("999"));
        world.add(&format!("process gpu=0 pid={} used={CONTEXT}", sleep.pid));
        attach(&sleep).fails(1, &["no thread of the CUDA driver"]);
        run("attach 99999 --yes").fails(1, &["no such process"]);

        let mut job =
            running("import atexit; atexit.register(lambda: (print(0, flush=True), time.sleep(999)))");
        job.tell("sys.exit()");
        job.read();
        attach(&job).fails(1, &["exiting"]);

        let mut tracer = Job::plain("");
        let job = running("");
        tracer.run(&format!("assert ctypes.CDLL(None).ptrace(0x4206, {}, None, None) == 0", job.pid));
        attach(&job).fails(1, &[&format!("process {} is tracing it", tracer.pid)]);
        tracer.kill();
        attaches_and_answers(&job);
    });
}

#[test]
fn a_failure_inside_the_job_is_reported_and_can_be_put_right() {
    within("two-gpus", |_| {
        let mut job = running(
            "import resource; AS = resource.RLIMIT_AS; size = int(open('/proc/self/statm').read().split()[0]) * mmap.PAGESIZE",
        );
        job.run("resource.setrlimit(AS, (size + MIB, -1))");
        attach(&job).fails(1, &["a thread could not be started", "limits"]);
        job.run("resource.setrlimit(AS, (-1, -1)); sys.modules['zlib'] = None");
        attach(&job).fails(1, &["the agent failed to start", "zlib"]);
        assert_eq!(job.run("import gc; del sys.modules['zlib']; damage(), gc.isenabled()"), json!([0, true]));
        attaches_and_answers(&job);
    });
}

#[test]
fn a_job_in_a_long_c_call_is_attached_when_that_ends() {
    within("two-gpus", |_| {
        let mut job = running("");
        job.tell("byte = ctypes.create_string_buffer(3); libc = ctypes.PyDLL(None); libc.write(1, b'0\\n', 2); libc.read(0, byte, 3)");
        job.read();
        run(&format!("attach {} --yes --timeout 0.2", job.pid)).fails(1, &["long C call", "will start"]);
        job.tell("");
        job.read();
        entry_when(job.pid, |entry| entry["source"] == "agent");
    });
}

#[test]
fn a_launcher_stands_for_its_ranks_and_equal_answers_are_shown_once() {
    within("eight-gpus", |world| {
        world.write(
            "rank.py",
            "from antics import *\nrank = int(os.environ['RANK']); torch.cuda.set_device(rank)\n\
             kept = Tensor((100 if rank < 2 else 200) * MIB); Tensor(300 * MIB); driver_threads()\n\
             print(os.getpid(), flush=True); time.sleep(999)",
        );
        let mut launcher = Job::plain(
            "def start(rank): return subprocess.Popen([sys.executable, 'rank.py'], stdout=subprocess.PIPE, env={**os.environ, 'RANK': rank})",
        );
        let [a, b, c] = launcher.pids("[int(start(rank).stdout.readline()) for rank in '012']")[..] else {
            panic!()
        };
        let pid = launcher.pid;
        run(&format!("holders {pid}")).fails(1, &[&format!("`vramscope attach {a} {b} {c}`")]);
        assert_eq!(
            attach(&launcher).ok(),
            format!(
                "Each of {a}, {b} is attached: 100 MiB live, 300 MiB cached.\n{c} is attached: 200 MiB live, 300 MiB cached.\n"
            )
        );
        let named = run(&format!("holders {pid}")).ok();
        assert!(
            named.contains(&format!("Each of {a}, {b} has 100 MiB"))
                && named.contains(&format!("\n{c} has 200 MiB")),
            "{named}"
        );
        let results = run(&format!("holders {pid} --json")).json()["results"].take();
        assert_eq!(
            json!([results[2]["pid"], results[2]["live"], results[2]["error"]]),
            json!([c, 200 * MIB, null])
        );
        assert!(
            run(&format!("empty-cache {pid}"))
                .ok()
                .starts_with(&format!("Each of {a}, {b}, {c} returned 300 MiB"))
        );
        // The first process of the machine is above every job, and stands for none.
        run("empty-cache 1").fails(1, &["not a GPU process"]);
    });
}
