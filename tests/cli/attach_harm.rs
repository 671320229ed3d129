//! `attach` and `run` leave a job's modules, collector and limits alone, or refuse before they touch it.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::Signal;
use serde_json::json;

use crate::attach::{THREADS, attach, attaches_and_answers, running, running_code};
use crate::job::{CACHING, Job};
use crate::world::*;

const DESCRIPTORS: &str = "len(os.listdir('/proc/self/fd'))";

/// Each of these takes a Python, and runs once with the usual one and once with all the others.
macro_rules! on_each_python {
    ($($check:ident, $real:ident;)*) => {$(
        mod $check {
            #[test]
            fn usual() {
                crate::world::within("two-gpus", |_| super::$check(&crate::world::python()));
            }

            #[test]
            #[ignore = "needs scripts/make-pythons"]
            fn $real() {
                crate::world::within("two-gpus", |_| {
                    for name in ["oldest", "libraries", "newest", "free-threaded"] {
                        eprintln!("on {name}");
                        super::$check(&format!("{}/target/pythons/{name}/bin/python", crate::world::ROOT));
                    }
                });
            }
        }
    )*};
}

on_each_python! {
    modules_and_import_hooks_are_left_alone, real_pythons;
    the_jobs_own_import_shares_the_agent, real_pythons;
    the_collectors_settings_stay_the_jobs, real_pythons;
    no_finaliser_runs_on_the_loading_thread, real_pythons;
    a_small_stack_size_is_not_used_or_changed, real_pythons;
}

fn running_on(python: &str, code: &str) -> Job {
    Job::puppet(&mut Command::new(python), &running_code(code))
}

fn modules_and_import_hooks_are_left_alone(python: &str) {
    let mut script = Command::new(python);
    // Without `site`, whose `.pth` files may import anything. Holders needs the interpreter's lock.
    let mut job =
        Job::start(script.args(["-S", &format!("{ROOT}/tests/jobs/watchful.py")]).env("PYTHON_GIL", "1"));
    job.read();
    attaches_and_answers(&job);
    for request in ["holders --garbage", "tidy --yes"] {
        let ran = run(&format!("{request} {} --timeout 60", job.pid));
        assert!(ran.code == 0 && (ran.out.contains("kept") || request.starts_with("tidy")), "{ran:?}");
    }
    std::fs::write("overflow", "").unwrap();
    wait_until(|| run(&format!("oom {} --json", job.pid)).out.contains("\"kept\""));
    std::fs::write("finish", "").unwrap();
    assert_eq!(job.line(), "[]\n");
    assert!(job.child.wait().unwrap().success());
    std::fs::remove_file("finish").unwrap();
}

fn the_jobs_own_import_shares_the_agent(python: &str) {
    let import = format!("sys.path.append({:?}); import vramscope", run("python-path").ok().trim());
    for (before, after) in [("", &*import), (&import, "")] {
        let mut job = Job::puppet(Command::new(python).env("PYTHON_GIL", "1"), &running_code(before));
        let (modules, threads) = (job.run("list(sys.modules)"), job.run(THREADS).as_u64().unwrap());
        attaches_and_answers(&job);
        assert_eq!(job.run("list(sys.modules)"), modules);
        job.run(&format!("{after}\nimport gc, atexit; gc.set_threshold(701, 11); vramscope.attach()"));
        assert_eq!(job.run("vramscope.holders().named"), 100 * MIB);
        wait_until(|| job.run(THREADS) == threads + 1);
        // The agent's thread is the one that the job's copy knows, and it keeps the threshold that the job set.
        let shared = "from vramscope._runtime import collector; from vramscope.agent import service\n\
                      from vramscope.holders import report\n\
                      asks = service._agent._requests.answer.__globals__\n\
                      service.is_started(), asks['report'] is report, collector._thresholds.get()[:2]";
        assert_eq!(job.run(shared), json!([true, true, [701, 11]]));
        assert!(job.child.wait().unwrap().success());
    }
}

fn the_collectors_settings_stay_the_jobs(python: &str) {
    let mut job = running_on(python, "import gc; sys.setswitchinterval(1e-5); wrong = set(); turn = 0");
    job.tell(
        "print(0, flush=True)\n\
         while not os.path.exists('finish'):\n \
          turn += 1; (gc.enable if turn % 2 else gc.disable)(); gc.set_threshold(700 + turn % 99); time.sleep(0.0002)\n \
          if (gc.isenabled(), gc.get_threshold()[0]) != (turn % 2, 700 + turn % 99): wrong.add(turn)\n\
         os.remove('finish'); len(wrong), gc.get_count()[0] >= 0",
    );
    job.read();
    attaches_and_answers(&job);
    std::fs::write("finish", "").unwrap();
    assert_eq!(job.read()["value"], json!([0, true]));
    job.kill();
}

fn no_finaliser_runs_on_the_loading_thread(python: &str) {
    let mut job = running_on(
        python,
        "import gc; ran_on = set(); gc.callbacks.append(lambda *_: ran_on.add(threading.get_native_id()))",
    );
    // A collection is due at the next new object.
    job.tell("gc.disable(); many = [[] for _ in range(200_000)]; gc.set_threshold(1); print(0, flush=True); gc.enable(); os.read(0, 3)");
    job.read();
    attaches_and_answers(&job);
    job.tell("");
    job.read();
    assert_eq!(job.run("gc.collect(); list(ran_on)"), json!([job.pid]));
    job.kill();
}

fn a_small_stack_size_is_not_used_or_changed(python: &str) {
    // Newer Pythons insist on more.
    let small = "for size in (32 << 10, 64 << 10, 128 << 10):\n try: threading.stack_size(size); break\n except ValueError: pass";
    let mut under_run = vramscope("run --");
    for (command, is_attached) in [(&mut Command::new(python), false), (under_run.arg(python), true)] {
        let mut job = Job::puppet(command.env("PYTHON_GIL", "1"), &format!("{small}\n{}", running_code("")));
        if !is_attached {
            attaches_and_answers(&job);
        }
        assert!(run(&format!("holders {} --timeout 30", job.pid)).ok().contains("kept"));
        assert_eq!(job.run("threading.stack_size() == size"), true);
        job.kill();
    }
}

#[test]
fn a_job_near_a_limit_is_refused_untouched() {
    within("two-gpus", |_| {
        let mut job = running("import resource; from resource import *");
        let pages = |field| {
            format!("int(open('/proc/self/statm').read().split()[{field}]) * mmap.PAGESIZE + 100 * MIB")
        };
        for (limit, value, words) in [
            ("NOFILE", format!("{DESCRIPTORS} - 1 + 2"), "more file descriptors"),
            ("NOFILE", format!("{DESCRIPTORS} + 8"), "ulimit -n"),
            ("AS", pages(0), "ulimit -v"),
            ("DATA", pages(5), "ulimit -d"),
            ("FSIZE", "4096".into(), "ulimit -f"),
        ] {
            let own = format!("{THREADS}, {DESCRIPTORS}, len(sys.meta_path)");
            let before = job.run(&own);
            job.run(&format!(
                "was = getrlimit(RLIMIT_{limit}); setrlimit(RLIMIT_{limit}, ({value}, was[1]))"
            ));
            attach(&job).fails(1, &["limits", words]);
            assert_eq!(job.run(&format!("setrlimit(RLIMIT_{limit}, was); {own}")), before);
        }
        attaches_and_answers(&job);
    });
}

#[test]
#[ignore = "needs root, for a second user"]
fn root_refuses_a_job_whose_user_has_few_threads_left() {
    within("two-gpus", |_| {
        let job = running(
            "import resource; resource.setrlimit(resource.RLIMIT_NPROC, (5, 5)); os.setuid(64321); ctypes.CDLL(None).prctl(4, 1)",
        );
        attach(&job).fails(1, &["2 more threads", "ulimit -u"]);
    });
}

#[test]
fn under_run_the_agent_does_not_take_a_jobs_last_descriptors() {
    within("two-gpus", |_| {
        let code =
            format!("import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (30, 30)); {CACHING}");
        assert_eq!(Job::attached(&code).run(DESCRIPTORS), Job::plain(&code).run(DESCRIPTORS));
    });
}

/// The command that follows runs under a seccomp filter.
fn filtered(rules: &str) -> Command {
    let mut command = Command::new(python());
    command.args([&format!("{ROOT}/tests/jobs/filtered.py"), rules]);
    command
}

fn installing(rules: &str) -> String {
    format!("from filtered import *; install({rules})")
}

const FATAL: [(&str, &str); 4] = [
    ("{MEMFD_CREATE: KILL}", "memfd_create"),
    ("{PRCTL: KILL, RESTART_SYSCALL: KILL}", "prctl"),
    ("{FLOCK: TRAP}", "flock"),
    ("{MEMFD_CREATE: KILL_THREAD}", "memfd_create"),
];

#[test]
#[ignore = "needs root, to read a filter"]
fn root_reads_a_jobs_filters_and_refuses_only_those_that_would_harm_it() {
    within("two-gpus", |_| {
        for (rules, call) in FATAL.into_iter().chain([("{RT_SIGRETURN: FAIL}", "rt_sigreturn")]) {
            let mut job = running(&[installing("CONTAINER"), installing(rules)].join("\n"));
            attach(&job).fails(1, &["seccomp", call]);
            assert_eq!(job.run("damage()"), 0);
            job.kill();
        }
        for rules in ["CONTAINER", "{REBOOT: KILL}"] {
            attaches_and_answers(&running(&installing(rules)));
        }
    });
}

/// A filter of its own keeps even root from reading another's.
fn attach_without_reading_filters(job: &Job) -> Ran {
    Ran::of(filtered("{}").args([VRAMSCOPE, "attach", &job.pid.to_string(), "--yes", "--timeout", "30"]))
}

#[test]
fn a_filter_that_cannot_be_read_is_refused() {
    within("two-gpus", |_| {
        for (rules, _) in FATAL {
            let mut job = running(&installing(rules));
            attach_without_reading_filters(&job).fails(1, &["seccomp", "sudo"]);
            assert_eq!(job.run("damage()"), 0);
            job.kill();
        }
    });
}

#[test]
fn a_filter_that_vramscope_shares_with_the_job_is_tried_out() {
    within("two-gpus", |world| {
        world.write(
            "job.py",
            &format!("from antics import *\n{}\nprint(0, flush=True); input()", running_code("")),
        );
        for (rules, words) in [("CONTAINER", "is attached"), ("{MEMFD_CREATE: KILL}", "memfd_create")] {
            let mut shell = Job::puppet(filtered(rules).arg(python()), "from subprocess import *");
            let said = shell.run(&format!(
                "job = Popen([sys.executable, 'job.py'], stdin=PIPE, stdout=PIPE); job.stdout.readline()\n\
                 said = getoutput(f'{VRAMSCOPE} attach {{job.pid}} --yes --timeout 30'); job.communicate(b'\\n')\n\
                 said, job.returncode"
            ));
            says(&said[0], words);
            assert_eq!(said[1], 0);
        }
    });
}

#[test]
fn the_filter_that_a_container_started_with_is_trusted_and_no_other() {
    within("two-gpus", |_| {
        for (own, is_attached) in [(String::new(), true), (installing("{MEMFD_CREATE: KILL}"), false)] {
            let mut runtime = Command::new(python());
            runtime.args([
                "-c",
                "import sys, antics; antics.rename(b'conmon'); antics.subprocess.run(sys.argv[1:])",
            ]);
            runtime.arg(python()).args(filtered("CONTAINER").get_args()).arg(python());
            let mut job = Job::puppet(&mut runtime, &running_code(&own));
            job.pid = job.run("os.getpid()").as_u64().unwrap() as u32;
            let ran = attach_without_reading_filters(&job);
            assert_eq!((ran.code == 0, ran.err.contains("seccomp")), (is_attached, !is_attached), "{ran:?}");
            assert_eq!(job.run("damage()"), 0);
        }
    });
}

#[test]
fn under_run_a_fatal_filter_keeps_the_agent_out() {
    within("two-gpus", |_| {
        let script = "import torch, os; torch.Tensor(8); print(len(os.listdir('/proc/self/task')))";
        let under = |rules| Ran::of(filtered(rules).args([VRAMSCOPE, "run", "--", &python(), "-c", script]));
        assert_eq!(under("CONTAINER").ok(), "2\n");
        let ran = under("{MEMFD_CREATE: KILL}");
        ran.fails(0, &["without the agent", "memfd_create"]);
        assert_eq!(ran.out, "1\n");
        let mut job = Job::attached(&format!("{}; {CACHING}", installing("{MEMFD_CREATE: KILL}")));
        assert_eq!(job.run(THREADS), 1);
    });
}

#[test]
fn a_kernel_like_gvisor_is_refused_before_any_thread_is_interrupted() {
    within("two-gpus", |world| {
        let job = running("");
        let refuses = |command: &mut Command| {
            // `steps.c` would leave its file, and kill the monitor, at the first ptrace request.
            command.args([
                "env",
                "LD_PRELOAD=libsteps.so",
                "STEP=0",
                VRAMSCOPE,
                "attach",
                &job.pid.to_string(),
                "--yes",
            ]);
            Ran::of(command).fails(1, &["gVisor"]);
            assert!(!Path::new("reached").exists());
        };
        refuses(&mut filtered("{SIGALTSTACK: SUCCEED}"));
        world.write("version", "Linux version 4.4.0 #1 SMP Sun Jan 10 15:06:54 PST 2016\n");
        refuses(Command::new("unshare").args([
            "--mount",
            "sh",
            "-ec",
            "mount --bind version /proc/version; exec \"$@\"",
            "sh",
        ]));
    });
}

#[test]
fn ctrl_z_at_any_step_waits_until_the_thread_is_given_back() {
    within("two-gpus", |_| {
        let mut job = running("os.environ['VRAMSCOPE_ATTACH'] = '0'");
        for (step, stop) in (0..60).step_by(4).zip([libc::SIGTSTP, libc::SIGTTOU].into_iter().cycle()) {
            let mut monitor = vramscope(&format!("attach {} --yes --timeout 30", job.pid));
            monitor.env("LD_PRELOAD", "libsteps.so").env("STEP", step.to_string());
            // The kernel ignores these signals in a group that has no parent outside it.
            monitor.env("STEP_OWN_SIGNAL", stop.to_string()).process_group(0).stderr(Stdio::null());
            let mut monitor = monitor.spawn().unwrap();
            wait_until(|| state(monitor.id()) == Some('T'));
            let threads = std::fs::read_dir(format!("/proc/{}/task", job.pid)).unwrap().flatten();
            let statuses: Vec<_> = threads.map(|thread| thread.path().join("status")).collect();
            let is_free =
                |path| std::fs::read_to_string(path).map_or(true, |text| text.contains("TracerPid:\t0\n"));
            wait_until(|| statuses.iter().all(is_free));
            assert_eq!(job.run("damage()"), 0, "at step {step}");
            signal(monitor.id(), Signal::CONT);
            assert_eq!(monitor.wait().unwrap().code(), Some(1));
        }
    });
}

#[test]
fn ctrl_c_at_any_step_leaves_no_mapping_in_the_job() {
    within("two-gpus", |_| {
        let mut job = running("os.environ['VRAMSCOPE_ATTACH'] = '0'");
        let threads = job.run(THREADS);
        for step in (0..60).step_by(4) {
            let mut monitor = vramscope(&format!("attach {} --yes --timeout 30", job.pid));
            monitor.envs([
                ("LD_PRELOAD", "libsteps.so"),
                ("STEP_OWN_SIGNAL", "2"),
                ("STEP", &step.to_string()),
            ]);
            assert_eq!(monitor.status().unwrap().signal(), Some(libc::SIGINT));
        }
        wait_until(|| job.run(THREADS) == threads);
        // The source starts at a multiple of 4096, and its mapping may have merged with a neighbour.
        let left = "def starts(line): return range(*(int(end, 16) for end in line.split()[0].split('-')), 4096)\n\
                    lines = [line for line in open('/proc/self/maps') if line.split()[1::3] == ['rw-p', '0']]\n\
                    memory = os.open('/proc/self/mem', os.O_RDONLY)\n\
                    sum(os.pread(memory, 10, at) == b'FILES = {\"' for line in lines for at in starts(line))";
        assert_eq!(job.run(left), 0);
    });
}

#[test]
fn a_command_that_depends_on_an_unset_pythonpath_runs_as_it_does_alone() {
    within("two-gpus", |world| {
        world.write("src/own.py", "import sys; print('vramscope' in sys.modules)");
        let python = format!("{} -c 'import own'", python());
        let ran = |words: &[&str]| Ran::of(vramscope("run --").args(words).env_remove("PYTHONPATH"));
        let plain = format!("export PYTHONPATH=${{PYTHONPATH:-src}}; {python}");
        world.write("train.sh", &plain);
        for words in [&["bash", "-c", &plain][..], &["sh", "train.sh"]] {
            let ran = ran(words);
            assert_eq!((ran.code, &*ran.out, &*ran.err), (0, "True\n", ""));
        }
        for line in
            ["export PYTHONPATH=${PYTHONPATH:-$PWD/src}", "[ -z \"$PYTHONPATH\" ] && export PYTHONPATH=src"]
        {
            let ran = ran(&["sh", "-c", &format!("{line}; {python}")]);
            ran.fails(0, &["without the agent", "PYTHONPATH"]);
            assert_eq!(ran.out, "False\n");
        }
    });
}

#[test]
fn a_job_of_another_library_under_run_is_not_sent_in_a_circle() {
    within("two-gpus", |world| {
        let numba = "import ctypes, os; device = open('/dev/nvidia0')";
        let threads = "assert ctypes.CDLL('libdriver_threads.so').standinStartThreads() == 0";
        for code in [numba.to_owned(), format!("{numba}; {threads}")] {
            let mut job = Job::start(vramscope("run --").args([python(), crate::job::puppet_script()]));
            job.run(&code);
            world.add(&format!("process gpu=0 pid={} used={CONTEXT}", job.pid));
            let reason = look().entry(job.pid)["unknown_reason"].to_string();
            for said in [reason, run(&format!("holders {}", job.pid)).err, attach(&job).err] {
                assert!(said.contains("PyTorch, CuPy and JAX"), "{said}");
                assert!(!said.contains("vramscope attach") && !said.contains("vramscope run"), "{said}");
            }
        }
        // This Python ignores `run`, so attaching it may help.
        let isolated = Job::holding(0, vramscope("run --").args([&python(), "-Ic", "input()"]));
        world.add(&format!("process gpu=0 pid={} used={CONTEXT}", isolated.pid));
        entry_when(isolated.pid, |entry| entry["unknown_reason"].to_string().contains("vramscope attach"));
    });
}
