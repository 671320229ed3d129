//! Wanted processes that look like orphans, and that `clean` must leave alone.

use std::os::unix::process::CommandExt;
use std::process::Command;

use serde_json::json;

use crate::job::{Job, puppet_script};
use crate::orphans::{assert_no_orphans, assert_only_reported, assert_spared};
use crate::world::*;

const LAUNCHERS: &str = "from launchers import *";

#[test]
fn a_server_that_only_inherited_a_ranks_variables_is_spared() {
    within("two-gpus", |_| {
        let mut launcher = Job::plain("from launchers import *; rename(b'torchrun')");
        let rank = launcher.pids("launch('0', new_sessions=True, TORCHELASTIC_RUN_ID='run')")[0];
        let servers = launcher.pids(&format!(
            "variables = dict(pair.split('=', 1) for pair in open('/proc/{rank}/environ').read().split('\\0')[:-1])\n\
             [in_background(wrapper, env=variables) for wrapper in ('nohup', 'setsid')]"
        ));
        assert_no_orphans();
        assert_spared(&servers);

        signal(rank, rustix::process::Signal::KILL);
        launcher.kill();
        wait_until(|| look().entries(rank).is_empty());
        assert_spared(&servers);
        run("doctor --idle 0.4").ok();
    });
}

#[test]
fn words_in_a_jobs_own_arguments_mean_nothing() {
    within("two-gpus", |_| {
        let notes = ["compare with multiprocessing.forkserver", "--multiprocessing-fork", "-m ipykernel"];
        let _jobs = notes.map(|note| {
            let mut job = Job::start(Command::new(python()).args([&puppet_script(), "--note", note]));
            job.run("from antics import *; kept = Tensor(8 * MIB)");
            job
        });
        let document = look();
        assert_eq!(
            json!([document.0["processes"].as_array().unwrap().len(), document.0["findings"]]),
            json!([3, []])
        );
    });
}

#[test]
fn a_titled_worker_that_talks_to_its_living_server_is_nothing() {
    within("two-gpus", |_| {
        let mut server = Job::plain(LAUNCHERS);
        let mut workers = Vec::new();
        for (title, address) in [("sglang::scheduler", "'socket'"), ("ray::Actor", "('127.0.0.1', 0)")] {
            workers.extend(server.pids(&format!(
                "listener = listen({address})\n\
                 worker = in_background('', f'connect({{listener.getsockname()!r}}); retitle(b{title:?})')\n\
                 keep(listener.accept()); [worker]"
            )));
        }
        assert_no_orphans();
        assert_spared(&workers);
        server.kill();
        assert_eq!(look().findings("orphan").len(), 2);
        assert_spared(&workers);
    });
}

#[test]
fn a_component_of_a_heterogeneous_slurm_job_is_nothing() {
    within("two-gpus", |world| {
        let program = world.directory.join("slurmstepd");
        std::os::unix::fs::symlink("/bin/sh", &program).unwrap();
        let _daemon = Job::plain("rename(b'slurmd')");
        let mut step =
            Job::start(Command::new(&program).args(["-c", "echo 0; read line"]).arg0("slurmstepd: [101.0]"));
        step.read();
        let numbers = [
            ("SLURM_JOB_ID", "100"),
            ("SLURM_JOB_ID_HET_GROUP_0", "100"),
            ("SLURM_JOB_ID_HET_GROUP_1", "101"),
        ];
        let job = Job::puppet(Command::new(python()).envs(numbers), "kept = Tensor(8 * MIB)");
        assert_no_orphans();
        step.kill();
        assert_only_reported(&[job.pid]);
    });
}

#[test]
fn a_worker_that_listens_is_only_probable() {
    for_each_service(|service| format!("[start('spawn', {service})]"));
}

#[test]
fn a_dead_jobs_fork_that_listens_is_only_probable() {
    for_each_service(|service| {
        format!("take(); call, *arguments = [{service}]; forks(1, prepare=lambda: call(*arguments))")
    });
}

/// Each service is a function and its arguments, which `start` has a job's child call.
fn for_each_service(start: fn(&str) -> String) {
    within("two-gpus", |_| {
        let services = [
            ("listen", "on port"),
            ("listen, 'socket'", "on socket"),
            ("listen, ('127.0.0.1', 0), socket.SOCK_DGRAM", "on UDP port"),
            ("open_fifo, 'fifo'", "on a named pipe"),
        ];
        for (service, words) in services {
            let mut job = Job::plain(LAUNCHERS);
            let workers = job.pids(&start(service));
            job.kill();
            says(&assert_only_reported(&workers), &format!("{} still listens {words}", workers[0]));
            run(&format!("kill {} --yes", workers[0])).ok();
        }
    });
}

#[test]
fn orphans_with_a_living_peer_are_certain_only_once_it_is_gone() {
    within("two-gpus", |_| {
        let mut client = Job::plain("from launchers import *; listener = listen('socket')");
        let mut job = Job::plain(LAUNCHERS);
        let mut workers = job.pids("[start('spawn', connect, 'socket')]");
        workers.extend(job.pids("take(); forks(1, prepare=lambda: connect('socket'))"));
        client.run("accepted = [listener.accept(), listener.accept()]");
        job.kill();
        let document = look();
        assert_eq!(document.findings("orphan").len(), 2);
        for finding in document.findings("orphan") {
            says(&finding["advice"], &format!("still connected to {}", client.pid));
        }
        assert_spared(&workers);
        client.kill();
        assert_eq!(run("clean --idle 0.4 --yes --json").json()["ended"], json!(workers));
    });
}

#[test]
fn a_job_under_nohup_whose_children_and_servers_have_gone_is_nothing() {
    within("two-gpus", |_| {
        let mut database = Job::plain("from launchers import *; listener = listen()");
        let address = database.run("listener.getsockname()");
        let history = format!(
            "connect({address}); child = multiprocessing.get_context('spawn').Process(); child.start(); child.join(); \
             tool = subprocess.Popen('true', stdin=-1, stdout=-1); tool.wait()"
        );
        Job::plain(LAUNCHERS).run(&format!("in_background('nohup', {history:?})"));
        database.run("keep(listener.accept())");
        database.kill();
        assert_eq!(look().0["processes"].as_array().unwrap().len(), 1);
        assert_no_orphans();
    });
}

#[test]
fn a_server_that_only_inherited_a_workers_pipes_is_spared() {
    within("two-gpus", |_| {
        let mut job = Job::plain(LAUNCHERS);
        let worker = job.pids("[start('spawn', leave_server)]")[0];
        let server = job.pids("[int(open('server').read())]");
        job.kill();
        assert_eq!(run("clean --idle 0.4 --yes --json").json()["ended"], json!([worker]));
        assert_spared(&server);
    });
}

#[test]
fn a_worker_whose_living_parent_closed_the_sentinel_is_spared() {
    within("two-gpus", |_| {
        let mut parent = Job::plain(LAUNCHERS);
        let worker = parent.pids("[start('spawn')]");
        parent.run("multiprocessing.active_children()[0]._popen.close()");
        assert_spared(&worker);
    });
}

#[test]
fn a_daemon_that_a_dead_job_forked_is_only_probable() {
    within("two-gpus", |_| {
        let mut job = Job::attached("kept = Tensor(8 * MIB)");
        let daemon = job.pids("[daemon()]");
        job.kill();
        says(&assert_only_reported(&daemon), "as a daemon does");
    });
}
