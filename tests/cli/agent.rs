//! `vramscope run`, and the agent's promise to do no harm.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use rustix::process::Signal;
use serde_json::json;

use crate::job::{ATTACH, CACHING, Job};
use crate::world::*;

#[test]
fn an_unmodified_job_shows_its_split() {
    within("two-gpus", |_| {
        let job = Job::attached(CACHING);
        let entry = entry_when(job.pid, |entry| {
            entry["memory"]["releasable_exact"] == true && entry["memory"]["cached"] != 0
        });
        assert_eq!(
            json!([entry["source"], entry["attached"], entry["alive"], entry["gpu"]]),
            json!(["agent", true, true, 0])
        );
        let figures =
            ["used", "live", "cached", "releasable", "other"].map(|name| entry["memory"][name].clone());
        assert_eq!(json!(figures), json!([CONTEXT + 400 * MIB, 100 * MIB, 300 * MIB, 300 * MIB, CONTEXT]));
        assert!(run("--once").ok().contains("918M   100M    300M        300M   518M"));
    });
}

#[test]
fn a_job_that_is_not_attached_is_unknown_with_a_remedy() {
    within("two-gpus", |_| {
        let job = Job::plain("kept = Tensor(100 * MIB)");
        let document = look();
        let entry = document.entry(job.pid);
        assert_eq!(
            json!([entry["source"], entry["attached"], entry["memory"]["live"]]),
            json!([null, false, null])
        );
        says(&entry["unknown_reason"], "vramscope run");
    });
}

#[test]
fn nothing_is_loaded_or_started_before_the_job_uses_cuda() {
    within("two-gpus", |world| {
        let probe = "import os, sys; print(len(os.listdir('/proc/self/task')), 'torch' in sys.modules, 'vramscope.agent.service' in sys.modules)";
        assert_eq!(Ran::of(vramscope("run --").args([&python(), "-c", probe])).ok(), "1 False False\n");
        let mut job = Job::attached("");
        assert_eq!(
            job.run("len(os.listdir('/proc/self/task')), 'libcuda' in open('/proc/self/maps').read()"),
            json!([1, false])
        );
        assert_eq!(
            job.run("torch.cuda.init(); len(os.listdir('/proc/self/task')), threading.active_count()"),
            json!([2, 1])
        );
        assert_eq!(world.events(job.pid), [""; 0]);
    });
}

#[test]
fn subprocesses_and_early_forks_attach_in_their_own_right() {
    within("two-gpus", |_| {
        let mut parent = Job::attached("");
        let children = parent
            .pids("[spawn(8 * MIB), *forks(1, prepare=lambda: globals().update(own=Tensor(16 * MIB)))]");
        entry_when(children[0], |entry| entry["memory"]["live"] == 8 * MIB);
        entry_when(children[1], |entry| entry["memory"]["live"] == 16 * MIB);
    });
}

#[test]
fn a_late_fork_is_never_given_its_parents_figures() {
    within("two-gpus", |world| {
        let mut parent = Job::attached("kept = Tensor(8 * MIB)");
        let child = parent.pids("forks(1)")[0];
        world.add(&format!("process gpu=0 pid={child} used={CONTEXT}"));
        let document = look();
        assert_eq!(
            json!([document.entry(child)["attached"], document.entry(child)["memory"]["live"]]),
            json!([false, null])
        );
    });
}

#[test]
fn the_environments_sitecustomize_and_late_visible_devices_take_effect() {
    within("eight-gpus", |world| {
        let own = world.write("site/sitecustomize.py", "import builtins; builtins.customised = True");
        let path = format!("{}:{}", own.parent().unwrap().display(), std::env::var("PYTHONPATH").unwrap());
        let code = "os.environ['CUDA_VISIBLE_DEVICES'] = '6'; kept = Tensor(8 * MIB)";
        let mut job = Job::puppet(
            vramscope("run --").args([VRAMSCOPE, "run", &python()]).env("PYTHONPATH", path),
            code,
        );
        assert_eq!(job.run("customised, sys.modules['sitecustomize'].__file__"), json!([true, own]));
        // Its cuda:0 is NVML's 6 and /dev/nvidia3.
        assert_eq!(entry_when(job.pid, |entry| entry["memory"]["live"] == 8 * MIB)["gpu"], 6);
    });
}

#[test]
fn run_passes_on_output_and_status_and_names_a_missing_command() {
    within("two-gpus", |_| {
        let script =
            "import sys, torch; torch.Tensor(8); print('out'); print('err', file=sys.stderr); sys.exit(7)";
        let ran = Ran::of(vramscope("run --").args([&python(), "-c", script]));
        assert_eq!((ran.code, &*ran.out, &*ran.err), (7, "out\n", "err\n"));
        run("run -- no-such-program").fails(127, &["no-such-program", "PATH"]);
        assert_eq!(run("run").code, 2);
    });
}

#[test]
fn run_passes_on_the_signals_that_it_inherited_as_ignored() {
    within("two-gpus", |_| {
        let ignored = |traps: &str, launcher: &str| {
            let line = format!("{traps} exec {launcher} grep SigIgn /proc/self/status");
            Ran::of(Command::new("sh").args(["-c", &line])).ok()
        };
        assert_ne!(ignored("trap '' PIPE;", ""), ignored("", ""));
        for traps in ["", "trap '' PIPE;", "trap '' HUP INT;"] {
            assert_eq!(ignored(traps, &format!("{VRAMSCOPE} run --")), ignored(traps, ""));
        }
    });
}

#[test]
fn a_read_only_home_and_an_unusable_tmpdir_leave_the_working_directory_alone() {
    within("two-gpus", |world| {
        let work = world.directory.join("work");
        std::fs::create_dir(&work).unwrap();
        // The executable is opened first, in case the new /tmp hides it.
        let script = format!(
            "exec 9<{VRAMSCOPE}; mount -t tmpfs tmp /tmp; mkdir /tmp/home; mount -t tmpfs -o ro home /tmp/home\n\
             HOME=/tmp/home /proc/self/fd/9 run -- printenv PYTHONPATH"
        );
        for value in ["", ".", "scratch"] {
            let mut shell = Command::new("unshare");
            shell.args(["--mount", "sh", "-ec", &script]).current_dir(&work).env("TMPDIR", value);
            assert!(Ran::of(&mut shell).ok().starts_with("/tmp/vramscope-0/"));
            assert_eq!(work.read_dir().unwrap().count(), 0);
        }
    });
}

#[test]
fn a_bootstrap_directory_that_others_can_write_is_not_used() {
    within("two-gpus", |world| {
        for base in [".cache/vramscope", "vramscope-0"] {
            std::fs::create_dir_all(base).unwrap();
            std::fs::set_permissions(base, PermissionsExt::from_mode(0o777)).unwrap();
        }
        Ran::of(vramscope("run -- true").env("TMPDIR", &world.directory))
            .fails(1, &["only you", "XDG_CACHE_HOME"]);
    });
}

#[test]
fn a_failing_agent_is_silent_in_the_job_and_visible_in_the_monitor() {
    within("two-gpus", |_| {
        let mut command = vramscope("run --");
        let code = "del torch.cuda.memory_stats_as_nested_dict; kept = Tensor(8 * MIB)";
        let mut job = Job::puppet(command.arg(python()).stderr(std::process::Stdio::piped()), code);
        let entry =
            entry_when(job.pid, |entry| entry["unknown_reason"].to_string().contains("AttributeError"));
        assert!(entry["memory"]["live"].is_null());
        job.child.stdin.take();
        let ended = job.child.wait_with_output().unwrap();
        assert_eq!((ended.status.code(), ended.stderr), (Some(0), vec![]));
    });
}

#[test]
fn a_python_without_memfd_create_still_attaches() {
    within("two-gpus", |_| {
        let job = Job::attached(
            "from vramscope.agent.stdlib import posix; vars(posix).pop('memfd_create', None); kept = Tensor(8 * MIB)",
        );
        entry_when(job.pid, |entry| entry["memory"]["live"] == 8 * MIB);
    });
}

/// A job on GPU 1, under the agent's source with `edit` made to one file.
fn under_edited_agent(world: &World, (file, from, to): (&str, &str, &str)) -> Job {
    let copy = world.directory.join("vramscope-agent-edited");
    assert!(
        Command::new("cp")
            .arg("-r")
            .arg(format!("{ROOT}/assets/python"))
            .arg(&copy)
            .status()
            .unwrap()
            .success()
    );
    let source = std::fs::read_to_string(copy.join("vramscope").join(file)).unwrap();
    assert!(source.contains(from), "{file} no longer has {from:?}");
    std::fs::write(copy.join("vramscope").join(file), source.replace(from, to)).unwrap();
    let path = format!("{}:{}", copy.display(), std::env::var("PYTHONPATH").unwrap());
    Job::puppet(Command::new(python()).env("PYTHONPATH", path), ON_GPU_1)
}

const ON_GPU_1: &str = "torch.cuda.set_device(1); kept = Tensor(8 * MIB); Tensor(64 * MIB)";

fn contexts_after_emptying(world: &World, job: &Job) -> Vec<String> {
    assert!(run(&format!("empty-cache {} --timeout 60", job.pid)).ok().contains("returned 64 MiB"));
    world.events(job.pid)
}

#[test]
fn emptying_a_job_on_gpu_1_creates_no_context_on_gpu_0() {
    within("two-gpus", |world| {
        assert_eq!(contexts_after_emptying(world, &Job::attached(ON_GPU_1)), ["context gpu=1"])
    });
}

#[test]
fn without_its_device_guard_the_agent_would_create_that_context() {
    within("two-gpus", |world| {
        let job =
            under_edited_agent(world, ("frameworks/torch.py", "self._cuda.set_device(ordinal)", "pass"));
        assert_eq!(contexts_after_emptying(world, &job), ["context gpu=1", "context gpu=0"]);
    });
}

/// Asks during a capture, and returns whether anything was freed in it.
fn frees_during_a_capture(world: &World, job: &mut Job) -> (Ran, bool) {
    job.run("graph = torch.cuda.CUDAGraph(); graph.capture_begin()");
    let ran = run(&format!("empty-cache {} --timeout 3", job.pid));
    job.run("graph.capture_end()");
    (ran, world.events(job.pid).contains(&"free-during-capture".into()))
}

#[test]
fn nothing_is_freed_during_a_capture() {
    within("two-gpus", |world| {
        let mut job = Job::attached(ON_GPU_1);
        let (ran, freed) = frees_during_a_capture(world, &mut job);
        ran.fails(1, &["capturing a CUDA graph"]);
        assert!(!freed);
        assert_eq!(contexts_after_emptying(world, &job), ["context gpu=1"]);
    });
}

#[test]
fn without_its_capture_guard_the_agent_would_free_during_one() {
    within("two-gpus", |world| {
        let mut job = under_edited_agent(world, ("frameworks/captures.py", "not in_progress and ", ""));
        assert!(frees_during_a_capture(world, &mut job).1);
    });
}

#[test]
fn another_librarys_capture_survives_a_release() {
    within("two-gpus", |world| {
        let mut job = Job::attached(ON_GPU_1);
        job.run("from torch.cuda import _call\nstream = ctypes.c_void_p()\n_call('cuStreamCreate', ctypes.byref(stream), 1)");
        job.run("_call('cuStreamBeginCapture_v2', stream, 0)");
        assert!(!contexts_after_emptying(world, &job).contains(&"capture-broken".into()));
        job.run("_call('cuStreamEndCapture', stream, ctypes.byref(ctypes.c_void_p()))");
    });
}

#[test]
fn a_script_that_exits_while_the_agent_samples_never_changes_its_status_or_output() {
    within("two-gpus", |_| {
        // Forks spare 500 starts of Python. Each attaches by itself, samples without a pause, and
        // leaves through the interpreter's whole shutdown at a moment of its own.
        let script = "\
import os, sys, time, torch, vramscope.agent.service as agent, vramscope.frameworks.torch
agent._TICK_SECONDS = 0
for turn in range(500):
    if os.fork() == 0:
        kept = torch.Tensor(8)
        assert agent._agent.pid == os.getpid()
        time.sleep(turn % 25 / 5000)
        print('out')
        sys.exit(7)
    assert os.wait()[1] == 7 << 8
";
        let ran = Ran::of(vramscope("run --").args([&python(), "-c", script]));
        assert_eq!((ran.code, &*ran.err, ran.out), (0, "", "out\n".repeat(500)));
    });
}

#[test]
fn the_jobs_finalisers_never_run_on_the_agents_thread() {
    within("two-gpus", |_| {
        let mut job = Job::attached("import gc; kept = Tensor(8 * MIB); Tensor(8 * MIB + 1); ran_on = set()");
        job.run("class Cycle:\n  def __init__(self): self.me = self\n  def __del__(self): ran_on.add(threading.current_thread().name)");
        for _ in 0..10 {
            job.run("gc.collect()\nwhile gc.get_count()[0] < gc.get_threshold()[0] - 30 < 5000: Cycle()");
            run(&format!("empty-cache {} --dry-run", job.pid)).ok();
        }
        assert_eq!(job.run("gc.collect(); list(ran_on)"), json!(["MainThread"]));
    });
}

#[test]
fn a_finder_that_asks_every_other_finder_does_not_break_an_import() {
    within("two-gpus", |_| {
        let script = "
import sys
class Finder:
    def find_spec(self, *request):
        specs = (other.find_spec(*request) for other in sys.meta_path if other is not self)
        return next(filter(None, specs), None)
sys.meta_path.insert(1, Finder())
import torch
torch.Tensor(8)
print('vramscope.agent.service' in sys.modules)";
        assert_eq!(Ran::of(vramscope("run --").args([&python(), "-c", script])).ok(), "True\n");
    });
}

#[test]
fn the_bootstrap_directory_works_under_any_name() {
    within("two-gpus", |world| {
        let own = world.write("site/sitecustomize.py", "print('customised')");
        let path = format!("{ROOT}/assets/python:{}", own.parent().unwrap().display());
        let ran = Ran::of(Command::new(python()).args(["-B", "-c", ""]).env("PYTHONPATH", path));
        assert_eq!((ran.code, &*ran.out, &*ran.err), (0, "customised\n", ""));
    });
}

/// A job that imported the collector's functions before it attached tunes them during `request`s.
pub fn thresholds_stay_its_own(python: &str, request: &str) {
    let mut job = Job::puppet(&mut Command::new(python), "from meddling import *; kept = Tensor(8 * MIB)");
    job.run(ATTACH);
    job.run("tuner = Tuner(); beats(2)");
    for _ in 0..3 {
        run(&format!("{request} {}", job.pid)).ok();
    }
    assert_eq!(job.run("tuner.stop()"), json!([[], true]), "{python}");
}

#[test]
fn the_job_never_reads_a_threshold_of_the_agents() {
    within("two-gpus", |_| thresholds_stay_its_own(&python(), "holders"));
}

#[test]
fn a_threshold_that_the_job_sets_takes_effect() {
    within("two-gpus", |_| {
        let mut job = Job::attached("from meddling import *; kept = Tensor(8 * MIB)");
        let collections = "gc.get_stats()[0]['collections']";
        job.run(&format!("gc.set_threshold(0); beats(2); before = {collections}"));
        assert_eq!(job.run(&format!("many = [[] for _ in range(50_000)]; {collections} - before")), 0);
        job.run("gc.set_threshold(100); beats(2)");
        wait_until(|| job.run(&format!("many += [[] for _ in range(500)]; {collections} > before")) == true);
        assert_eq!(job.run("gc.get_threshold()[0]"), 100);
    });
}

/// Much of the standard library is mocked while a job is asked things, from after or before its agent starts.
pub fn survives_mocks(python: &str) {
    // The modules are loaded beforehand, since their own imports are not under test.
    for first in ["early = Tensor(8 * MIB)", "import ctypes, dis, inspect, mmap, re, typing"] {
        let mut job =
            Job::puppet(vramscope("run --").arg(python), &format!("from meddling import *; {first}"));
        job.run(
            "with mocked_library() as called:\n  early = None; kept = Tensor(16 * MIB); announce_and_wait()",
        );
        entry_when(job.pid, |entry| entry["memory"]["live"] == 16 * MIB && entry["stale_ms"].is_null());
        assert_eq!(run(&format!("holders {} --json --garbage", job.pid)).json()["named"], 16 * MIB);
        run(&format!("empty-cache {}", job.pid)).ok();
        job.run("");
        assert_eq!(job.run("called"), json!([]), "{python}: {first}");
    }
}

#[test]
fn the_jobs_mocks_are_never_called() {
    within("two-gpus", |_| survives_mocks(&python()));
}

#[test]
fn the_agents_thread_blocks_every_signal_but_faults() {
    within("two-gpus", |_| {
        let mut job = Job::attached("from meddling import *; kept = Tensor(8 * MIB); beats(2)");
        let thread = job.run("max(map(int, os.listdir('/proc/self/task')))");
        let status = std::fs::read_to_string(format!("/proc/{}/task/{thread}/status", job.pid)).unwrap();
        let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:")).unwrap().trim();
        let is_blocked =
            |signal: Signal| u64::from_str_radix(mask, 16).unwrap() >> (signal.as_raw() - 1) & 1 == 1;
        assert_eq!([Signal::INT, Signal::TERM, Signal::USR1].map(is_blocked), [true; 3]);
        assert_eq!([Signal::SEGV, Signal::BUS, Signal::FPE, Signal::ILL].map(is_blocked), [false; 4]);
    });
}

#[test]
fn a_capture_by_the_accelerator_api_is_followed() {
    within("two-gpus", |world| {
        let mut job = Job::attached(ON_GPU_1);
        job.run("graph = torch.accelerator.Graph(); graph.capture_begin()");
        run(&format!("empty-cache {} --timeout 3", job.pid)).fails(1, &["capturing a CUDA graph"]);
        job.run("graph.capture_end()");
        assert_eq!(contexts_after_emptying(world, &job), ["context gpu=1"]);
    });
}

#[test]
fn a_capture_that_began_before_attaching_is_followed() {
    within("two-gpus", |world| {
        let mut job =
            Job::plain(&format!("{ON_GPU_1}; graph = torch.cuda.CUDAGraph(); graph.capture_begin()"));
        job.run(ATTACH);
        run(&format!("empty-cache {} --timeout 3", job.pid)).fails(1, &["capturing a CUDA graph"]);
        job.run("graph.capture_end()");
        assert_eq!(contexts_after_emptying(world, &job), ["context gpu=1"]);
    });
}

#[test]
fn a_capture_that_ends_in_two_steps_is_over() {
    within("two-gpus", |_| {
        let mut job = Job::attached(ON_GPU_1);
        job.run("graph = torch.cuda.CUDAGraph(); graph.capture_begin(); Tensor(7 * MIB)");
        job.run("graph.capture_end_pre(); graph.capture_end_post()");
        let asked = format!("empty-cache {} --timeout 10", job.pid);
        let empty = || run(&asked).ok();
        assert!(empty().contains("returned 64 MiB (predicted 64 MiB)"));
        job.run("del graph");
        assert!(empty().contains("returned 7 MiB (predicted 7 MiB)"));
    });
}

#[test]
fn an_empty_cache_whose_asker_was_killed_never_runs() {
    within("two-gpus", |_| {
        let mut job = Job::attached(&format!("from meddling import *; {ON_GPU_1}"));
        job.run("graph = torch.cuda.CUDAGraph(); graph.capture_begin()");
        let mut asker = vramscope(&format!("empty-cache {} --timeout 600", job.pid)).spawn().unwrap();
        wait_until(|| job.run("agent_is_in('excluded')") == true);
        asker.kill().unwrap();
        asker.wait().unwrap();
        wait_until(|| job.run("agent_is_in('excluded')") == false);
        assert_eq!(job.run("graph.capture_end(); beats(2); torch.cuda._sum(1, 'total_size')"), 72 * MIB);
    });
}

#[test]
fn an_exiting_jobs_last_figures_are_marked_as_old() {
    within("two-gpus", |_| {
        // Handlers run in reverse, so this one runs once the agent has stopped.
        let mut job = Job::attached(
            "import atexit; atexit.register(lambda: (Tensor(5120 * MIB), print(0, flush=True), time.sleep(3600)))",
        );
        job.run("kept = Tensor(256 * MIB)");
        entry_when(job.pid, |entry| entry["memory"]["other"] == CONTEXT);
        job.tell("more = Tensor(64 * MIB); sys.exit()");
        job.read();
        let document = look();
        let entry = document.entry(job.pid);
        assert!(entry["memory"]["other"].is_null() && entry["stale_ms"].is_u64(), "{entry}");
        assert_eq!(entry["memory"]["live"], 320 * MIB);
        says(&entry["unknown_reason"], "exiting");
    });
}
