//! Orphans and their look-alikes, as real processes.

use std::os::unix::process::CommandExt;
use std::process::Command;

use serde_json::json;

use crate::job::{Job, dead_family};
use crate::terminal::Terminal;
use crate::world::*;

/// What the driver charges each worker of these tests.
pub const HELD: u64 = CONTEXT + 8 * MIB;

#[track_caller]
pub fn assert_no_orphans() {
    assert_eq!(look().findings("orphan"), Vec::<&serde_json::Value>::new());
}

#[test]
fn a_dead_jobs_forks_are_one_family_with_its_bytes() {
    within("two-gpus", |_| {
        let (dead, workers) = dead_family(Job::plain);
        let document = look();
        let finding = document.finding("orphan");
        let expected = json!([workers, [0], CONTEXT + 4096 * MIB, "problem", true]);
        assert_eq!(
            json!(["pids", "gpus", "bytes", "severity", "certain"].map(|name| &finding[name])),
            expected
        );
        assert_eq!(
            json!([document.entry(dead)["alive"], document.entry(dead)["held_by"]]),
            json!([false, workers])
        );
        assert_eq!(document.0["processes"].as_array().unwrap().len(), 1);
        assert_eq!(document.0["gpus"][0]["memory"]["unattributed"], 0);
    });
}

#[test]
fn a_parent_that_nobody_has_reaped_is_dead_too() {
    within("two-gpus", |_| {
        let mut job = Job::attached("weights = Tensor(8 * MIB)");
        let workers = job.pids("forks(2)");
        job.child.kill().unwrap();
        wait_until(|| !look().findings("orphan").is_empty());
        assert_eq!((state(job.pid), &look().finding("orphan")["pids"]), (Some('Z'), &json!(workers)));
    });
}

#[test]
fn the_same_workers_under_a_living_parent_are_nothing() {
    within("two-gpus", |_| {
        let mut job = Job::plain("");
        job.run("spawn(8 * MIB), spawn(8 * MIB, b'VLLM::EngineCore'); weights = Tensor(8 * MIB); forks(2); daemon()");
        assert_no_orphans();
    });
}

#[test]
fn a_fork_that_is_still_working_is_only_probable() {
    within("two-gpus", |_| {
        let mut job = Job::plain("weights = Tensor(8 * MIB); forks(1, work=lambda: any(iter(int, 1)))");
        job.kill();
        let document = look();
        assert_eq!(document.finding("orphan")["certain"], false);
        says(&document.finding("orphan")["advice"], "saving work");
    });
}

#[test]
fn a_spawned_child_is_an_orphan_once_its_parent_dies() {
    within("two-gpus", |_| {
        let mut parent = Job::plain("");
        let children = parent.pids("spawn(8 * MIB), spawn(8 * MIB, b'VLLM::EngineCore')");
        parent.kill();
        let document = look();
        let finding = document.finding("orphan");
        assert_eq!(json!([finding["pids"], finding["bytes"]]), json!([children, 2 * (CONTEXT + 8 * MIB)]));
        says(&finding["evidence"], "whose parent has exited");
    });
}

#[test]
fn a_python_subreaper_is_not_taken_for_the_parent() {
    within("two-gpus", |_| {
        let mut reaper = Job::plain("ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)");
        let script = "from antics import *; print(spawn(8 * MIB), flush=True); os._exit(0)";
        let child = reaper.run(&format!(
            "parent = subprocess.Popen([sys.executable, '-c', {script:?}], stdout=-1); parent.wait(); int(parent.stdout.readline())"
        ));
        assert_eq!(look().finding("orphan")["pids"], json!([child]));
    });
}

#[test]
fn a_script_under_nohup_or_setsid_or_run_as_a_daemon_is_nothing() {
    within("two-gpus", |_| {
        for wrapper in ["nohup", "setsid"] {
            let command =
                format!("{wrapper} {} -c 'from antics import *; hold(8 * MIB)' 2>/dev/null &", python());
            Job::start(Command::new("sh").args(["-c", &command])).read();
        }
        Job::plain("daemon(lambda: globals().update(own=Tensor(8 * MIB)))").kill();
        assert_eq!(look().0["processes"].as_array().unwrap().len(), 3);
        assert_no_orphans();
    });
}

/// A launcher under torchrun's name, and a rank on each of two GPUs that has joined its store.
fn torchrun() -> (Job, Vec<u32>) {
    let mut launcher = Job::plain("from launchers import *; rename(b'torchrun')");
    let ranks = launcher
        .pids("launch('01', new_sessions=True, TORCHELASTIC_RUN_ID='run', TORCHELASTIC_MAX_RESTARTS='3')");
    (launcher, ranks)
}

/// Waits for the one orphan finding to be certain, and sees `clean` end those processes.
#[track_caller]
pub fn assert_cleaned(pids: &[u32], bytes: u64) {
    let finding = wait_for(|| {
        look().findings("orphan").into_iter().find(|finding| finding["certain"] == true).cloned()
    });
    assert_eq!(
        json!([finding["pids"], finding["bytes"], finding["severity"]]),
        json!([pids, bytes, "problem"])
    );
    let outcome = wait_for(|| {
        Some(run("clean --idle 0.4 --yes --json").json()).filter(|outcome| outcome["ended"] != json!([]))
    });
    assert_eq!(json!([outcome["ended"], outcome["returned"]]), json!([pids, bytes]));
    assert!(!pids.iter().copied().any(is_running));
}

/// `clean` ends nothing, and these processes run on.
#[track_caller]
pub fn assert_spared(pids: &[u32]) {
    let said = run("clean --idle 0.4 --yes").ok();
    assert!(said.ends_with("no certain orphans to end.\n") && pids.iter().copied().all(is_running), "{said}");
}

/// One problem names these processes, and `clean` leaves them alone. Returns its advice.
#[track_caller]
pub fn assert_only_reported(pids: &[u32]) -> serde_json::Value {
    let ran = run("doctor --idle 0.4 --json");
    let finding = Document(ran.json()).finding("orphan").clone();
    assert_eq!(json!([ran.code, finding["pids"], finding["certain"]]), json!([1, pids, false]));
    assert_spared(pids);
    finding["advice"].clone()
}

#[test]
fn ranks_are_orphans_only_once_their_launcher_is_gone() {
    within("two-gpus", |_| {
        let (mut launcher, ranks) = torchrun();
        assert_no_orphans();
        launcher.kill();
        let document = look();
        assert_eq!(
            json!([document.finding("orphan")["pids"], document.finding("orphan")["gpus"]]),
            json!([ranks, [0, 1]])
        );
        assert_cleaned(&ranks, 2 * HELD);
    });
}

#[test]
fn the_kill_dialog_of_a_rank_offers_its_launcher() {
    within("two-gpus", |_| {
        let (launcher, ranks) = torchrun();
        let mut terminal = Terminal::open("");
        terminal.shows("526M");
        terminal.press("K");
        terminal.wait(|text| text.contains("is a rank") && text.contains("the launcher instead"));
        terminal.press("L");
        terminal.shows(&format!("{} is a launcher", launcher.pid));
        terminal.shows("End 1 process with TERM?");
        assert!(ranks.into_iter().all(is_running));
        terminal.press("y");
        wait_until(|| !is_running(launcher.pid));
    });
}

#[test]
fn the_signal_menu_sends_no_kill_to_a_launcher() {
    within("two-gpus", |_| {
        let (launcher, _ranks) = torchrun();
        let mut terminal = Terminal::open("");
        terminal.shows("526M");
        terminal.press("sjjj\r");
        terminal.shows("the launcher instead");
        terminal.press("L");
        terminal.shows("it is a launcher, and KILL would orphan");
        assert!(is_running(launcher.pid));
    });
}

fn two_dead_families_beside_a_living_one(start: fn(&str) -> Job) {
    let mut families = [4096, 2048, 1024].map(|mib| {
        let mut job = start(&format!("weights = Tensor({mib} * MIB)"));
        (json!([job.pids("forks(2)"), CONTEXT + mib * MIB]), job)
    });
    families[0].1.kill();
    families[2].1.kill();
    let document = look();
    let found = document.findings("orphan").into_iter().map(|each| json!([each["pids"], each["bytes"]]));
    assert_eq!(found.collect::<Vec<_>>(), [families[0].0.clone(), families[2].0.clone()]);
    assert_eq!(document.entry(families[1].1.pid)["alive"], true);
}

#[test]
fn two_dead_plain_families_each_get_their_own_bytes() {
    within("two-gpus", |_| two_dead_families_beside_a_living_one(Job::plain));
}

#[test]
fn two_dead_attached_families_each_get_their_own_bytes() {
    within("two-gpus", |_| two_dead_families_beside_a_living_one(Job::attached));
}

#[test]
fn an_attached_orphan_is_certain_although_its_agent_runs() {
    within("two-gpus", |_| {
        let mut parent = Job::attached("");
        let child = parent.pids("[spawn(8 * MIB)]")[0];
        entry_when(child, |entry| entry["attached"] == true);
        parent.kill();
        wait_until(|| look().finding("orphan")["certain"] == true);
    });
}

#[test]
fn a_job_is_an_orphan_once_its_slurm_step_has_gone() {
    within("two-gpus", |world| {
        // A process is named after the file that it runs.
        let program = world.directory.join("slurmstepd");
        std::os::unix::fs::symlink("/bin/sh", &program).unwrap();
        let _daemon = Job::plain("rename(b'slurmd')");
        let [mut own, _another] = [42, 43].map(|job| {
            let mut command = Command::new(&program);
            command.args(["-c", "echo 0; read line"]);
            let mut step = Job::start(command.arg0(format!("slurmstepd: [{job}.batch]")));
            step.read();
            step
        });
        let job = Job::puppet(Command::new(python()).env("SLURM_JOB_ID", "42"), "kept = Tensor(8 * MIB)");
        assert_no_orphans();
        own.kill();
        let document = look();
        assert_eq!(document.finding("orphan")["pids"], json!([job.pid]));
        says(&document.finding("orphan")["evidence"], "Slurm job 42 has ended");
    });
}

#[test]
fn an_idle_ray_worker_or_kernel_with_a_living_parent_is_no_problem() {
    within("two-gpus", |_| {
        let (mut raylet, mut server) = (Job::plain("rename(b'raylet')"), Job::plain(""));
        let worker = raylet.pids("[holder(b'ray::IDLE')]")[0];
        let kernel = server.pids("[holder(b'python', '-m', 'ipykernel_launcher')]")[0];
        assert_eq!(look().0["findings"], json!([]));
        raylet.kill();
        server.kill();
        let document = look();
        let found =
            document.findings("orphan").into_iter().map(|each| json!([each["pids"], each["severity"]]));
        assert_eq!(Vec::from_iter(found), [json!([[worker], "problem"]), json!([[kernel], "note"])]);
    });
}

#[test]
fn a_zombie_with_live_threads_still_holds_its_memory_and_is_not_dead() {
    within("two-gpus", |_| {
        let mut job = Job::plain("kept = Tensor(8 * MIB)");
        job.tell("end_main_thread()");
        wait_until(|| state(job.pid) == Some('Z'));
        let document = look();
        let entry = document.entry(job.pid);
        assert_eq!(json!([entry["alive"], entry["memory"]["used"]]), json!([true, CONTEXT + 8 * MIB]));
        assert_no_orphans();
        assert!(run(&format!("kill {} --yes", job.pid)).ok().contains("returned 526 MiB"));
    });
}

#[test]
fn children_of_the_fork_and_forkserver_methods_are_found_too() {
    within("two-gpus", |_| {
        let mut parent = Job::plain("import multiprocessing");
        let children = parent.pids(
            "def start(method):\n  context = multiprocessing.get_context(method); ready = context.Event()\n  \
             child = context.Process(target=hold, args=(8 * MIB, ready)); child.start(); ready.wait(); return child.pid\n\
             start('fork'), start('forkserver')",
        );
        assert_no_orphans();
        parent.kill();
        let document = look();
        let mut found: Vec<_> = document
            .findings("orphan")
            .iter()
            .map(|finding| json!([finding["pids"], finding["certain"]]))
            .collect();
        found.sort_by_key(|finding| finding[0][0].as_u64());
        assert_eq!(json!(found), json!([[[children[0]], false], [[children[1]], true]]));
    });
}

#[test]
fn a_living_servers_fork_that_opened_the_gpu_itself_joins_no_family() {
    within("two-gpus", |_| {
        let (_, workers) = dead_family(Job::plain);
        let mut server = Job::plain("");
        server.run("forks(1, b'python', lambda: globals().update(device=open('/dev/nvidia0')))");
        assert_eq!(look().finding("orphan")["pids"], json!(workers));
    });
}

#[test]
fn ranks_that_rank_0_started_are_orphans_once_it_is_killed() {
    within("eight-gpus", |_| {
        let mut first = Job::plain("from launchers import *; kept = Tensor(8 * MIB)");
        let ranks = first.pids("launch('12')");
        assert_no_orphans();
        first.kill();
        assert_cleaned(&ranks, 2 * HELD);
    });
}

#[test]
fn ranks_are_orphans_although_the_forks_of_rank_0_keep_its_store_open() {
    within("eight-gpus", |_| {
        let mut first = Job::plain("from launchers import *; kept = Tensor(8 * MIB)");
        let mut left = first.pids("launch('12')");
        left.extend(first.pids("forks(2, work=signal.pause)"));
        first.kill();
        assert_eq!(run("clean --idle 0.4 --yes --json").json()["ended"], json!(left));
    });
}

#[test]
fn ranks_whose_variables_name_no_store_are_reported_once_it_is_gone() {
    within("eight-gpus", |_| {
        for options in ["told=[]", "told=['RANK'], new_sessions=True"] {
            let mut launcher = Job::plain("from launchers import *");
            let ranks = launcher.pids(&format!("launch('12', {options})"));
            assert_no_orphans();
            launcher.kill();
            assert_only_reported(&ranks);
            run(&format!("kill {} {} --yes", ranks[0], ranks[1])).ok();
        }
    });
}

#[test]
fn a_spawned_worker_is_known_under_any_title_and_takes_its_job_and_rank_from_above() {
    within("two-gpus", |_| {
        let mut command = Command::new(python());
        let mut server =
            Job::puppet(command.envs([("SLURM_JOB_ID", "42"), ("RANK", "3")]), "from launchers import *");
        let worker = server.pids("[start('spawn', retitle, b'my-engine')]")[0];
        let document = look();
        let entry = document.entry(worker);
        assert_eq!(
            json!([entry["command"], entry["slurm_job"], entry["rank"]]),
            json!(["my-engine", "42", 3])
        );
        assert_no_orphans();
        server.kill();
        assert_cleaned(&[worker], HELD);
    });
}

#[test]
fn the_workers_of_an_orphan_are_orphans_with_it() {
    within("two-gpus", |_| {
        let mut server = Job::plain("from launchers import *");
        server.run("start('spawn', start, 'spawn')");
        let pids: Vec<u32> = look().0["processes"]
            .as_array()
            .unwrap()
            .iter()
            .map(|each| each["pid"].as_u64().unwrap() as u32)
            .collect();
        server.kill();
        assert_eq!(pids.len(), 2);
        assert_eq!(run("clean --idle 0.4 --yes --json").json()["ended"], json!(pids));
    });
}

#[test]
fn the_workers_of_a_forking_pool_are_a_problem() {
    within("two-gpus", |_| {
        let mut parent = Job::plain("from launchers import *");
        let workers = parent.pids("[start('fork'), start('fork')]");
        assert_no_orphans();
        parent.kill();
        assert_only_reported(&workers);
    });
}

#[test]
fn the_workers_of_a_sweeps_dead_trial_are_certain_although_the_sweep_adopts_them() {
    within("two-gpus", |_| {
        let mut sweep = Job::plain("from launchers import *; become_subreaper()");
        for (count, through_multiprocessing) in [(1, "False"), (2, "False"), (2, "True")] {
            let workers = sweep.pids(&format!("dead_trial({count}, {through_multiprocessing})"));
            assert_cleaned(&workers, CONTEXT + 4096 * MIB);
        }
        assert!(is_running(sweep.pid));
    });
}

#[test]
fn a_prefork_servers_workers_are_reported_and_a_healthy_daemon_is_not() {
    within("two-gpus", |_| {
        Job::plain("from launchers import *; daemon(lambda: (take(), listen()))").kill();
        let mut master = Job::plain("from launchers import *; listener = listen()");
        let workers = master.pids("forks(2, b'python', take, listener.accept)");
        assert_no_orphans();
        master.kill();
        assert_only_reported(&workers);
    });
}

#[test]
fn a_socket_that_a_dead_jobs_forks_inherited_counts_only_if_they_wait_on_it() {
    within("two-gpus", |_| {
        let leave = |work: &str| {
            let mut job = Job::plain("from launchers import *; take(); listener = listen()");
            let workers = job.pids(&format!("forks(2, work={work})"));
            job.kill();
            workers
        };
        assert_cleaned(&leave("signal.pause"), HELD);
        says(&assert_only_reported(&leave("listener.accept")), "still listens on port");
    });
}

#[test]
fn the_debug_log_explains_a_verdict_and_never_goes_to_a_terminal() {
    within("two-gpus", |_| {
        let mut job = Job::plain("from launchers import *");
        let worker = job.pids("[start('spawn', listen)]")[0];
        job.kill();
        let ran = Ran::of(vramscope("doctor").env("VRAMSCOPE_LOG", "log"));
        let log = std::fs::read_to_string("log").unwrap();
        assert!(ran.err.is_empty() && log.contains(&format!("Listens {{ pid: {worker}")), "{log}");
        Ran::of(vramscope("--once").env("VRAMSCOPE_LOG", "absent/log"))
            .fails(0, &["absent/log", "cannot be written"]);
        let mut terminal =
            Terminal::shell(&format!("VRAMSCOPE_LOG=/dev/tty {VRAMSCOPE} --once; read line"), (160, 40));
        let text = terminal.shows("526M");
        assert!(text.contains("is a terminal") && !text.contains("Listens"), "{text}");
    });
}
