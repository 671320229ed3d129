//! What must and must not be flagged, on machines that the black-box tests cannot build.

mod growth;
mod states;

use super::*;
use crate::model::Presence;
use crate::sample::Libraries;
use crate::scene::Scene;

const SPAWNED: &str = "python -c from multiprocessing.spawn import spawn_main --multiprocessing-fork";

fn of_kind(scene: &Scene, kind: Kind) -> Vec<Finding> {
    scene.look().findings.into_iter().filter(|finding| finding.kind == kind).collect()
}

/// Each orphan finding's PIDs, MiB and certainty.
fn orphans(scene: &Scene) -> Vec<(Vec<Pid>, u64, bool)> {
    let summary = |finding: Finding| (finding.pids, finding.bytes.unwrap().0 >> 20, finding.certain.unwrap());
    of_kind(scene, Kind::Orphan).into_iter().map(summary).collect()
}

fn with_dead_family() -> Scene {
    let mut scene = Scene::new(2);
    scene.list(100, 0, 4_706);
    scene.fork(101, 100, 1, 0);
    scene.fork(102, 100, 1, 0);
    scene
}

#[test]
fn services_monitors_and_daemons_that_hold_the_gpu_are_not_in_the_family() {
    let mut scene = with_dead_family();
    for (pid, name) in (200..).zip(["nvidia-persiste", "Xorg", "nvidia-cuda-mps", "nvtop", "nvitop"]) {
        scene.fork(pid, pid, 1, 0).named(name);
    }
    scene.fork(300, 299, 1, 0).leads_session();
    scene
        .fork(301, 301, 1, 0)
        .with(|monitor| monitor.libraries = Some(Libraries { nvml: true, ..Libraries::default() }));
    scene
        .fork(302, 302, 1, 0)
        .with(|job| job.libraries = Some(Libraries { cuda_threads: true, ..Libraries::default() }));
    assert_eq!(orphans(&scene), [(vec![101, 102], 4_706, true)]);
}

#[test]
fn a_lone_daemon_is_at_most_a_probable_holder() {
    let mut scene = Scene::new(1);
    scene.list(100, 0, 4_706);
    scene.fork(300, 299, 1, 0).leads_session();
    assert_eq!(orphans(&scene), [(vec![300], 4_706, false)]);
}

#[test]
fn a_reused_pid_is_dead_and_its_new_owner_is_not_named() {
    let mut scene = with_dead_family();
    scene.process(100, 50, "vim");
    assert_eq!(orphans(&scene), [(vec![101, 102], 4_706, true)]);
    assert_eq!(scene.look().model.rows[0].presence, Presence::Dead);
}

#[test]
fn families_that_cannot_be_told_apart_are_one_finding_with_a_true_total() {
    let mut scene = with_dead_family();
    scene.list(99, 0, 1_000);
    scene.fork(103, 99, 1, 0);
    assert_eq!(orphans(&scene), [(vec![101, 102, 103], 5_706, true)]);
    scene.fork(103, 99, 1, 0).with(|fork| fork.files.as_mut().unwrap().inherited_from = vec![99]);
    assert_eq!(orphans(&scene), [(vec![101, 102], 4_706, true), (vec![103], 1_000, true)]);
}

#[test]
fn the_workers_of_dead_ranks_go_with_the_gpu_that_they_had_a_context_on() {
    let mut scene = Scene::new(2);
    for (rank, gpu, mib) in [(100, 0, 2_000), (101, 1, 1_000)] {
        scene.list(rank, gpu, mib);
        scene
            .fork(rank + 10, rank, 1, gpu)
            .with(|fork| fork.files.as_mut().unwrap().devices.extend([(1 - gpu, 7)]));
    }
    assert_eq!(orphans(&scene), [(vec![110], 2_000, true), (vec![111], 1_000, true)]);
}

#[test]
fn a_dead_pid_with_no_holder_is_reported_only_once_it_lasts() {
    let mut scene = Scene::new(1);
    scene.list(100, 0, 600);
    assert!(crate::monitor::interpret(&mut Default::default(), scene.0.clone()).findings.is_empty());
    assert_eq!(orphans(&scene), [(vec![], 600, false)]);
}

#[test]
fn a_hidden_process_or_a_stale_list_gives_no_verdict() {
    let mut hidden = with_dead_family();
    hidden.0.hidden.insert(100);
    let mut stale = with_dead_family();
    stale.0.gpus[0].error = Some("no answer".into());
    assert_eq!((orphans(&hidden), orphans(&stale)), (vec![], vec![]));
}

#[test]
fn a_retitled_worker_is_known_by_its_executable() {
    for (executable, expected) in [("python3.12", 1), ("sleep", 0)] {
        let mut scene = Scene::new(1);
        scene.process(60, 1, "tini");
        scene
            .process(100, 60, "VLLM::EngineCore")
            .uses(0, 9_000)
            .with(|worker| worker.executable = Some(executable.into()));
        assert_eq!(orphans(&scene).len(), expected);
    }
}

#[test]
fn a_service_and_the_workers_of_a_containers_server_are_nothing() {
    let mut scene = Scene::new(1);
    scene.process(100, 1, "python train.py").leads_session().uses(0, 9_000);
    scene.process(200, 1, "python -m vllm serve").leads_session().with(|server| server.inner_pid = 1);
    for (pid, command) in [(201, SPAWNED), (202, "VLLM::EngineCore")] {
        scene.process(pid, 200, command).uses(0, 9_000).with(|worker| {
            (worker.executable, worker.group, worker.session) = (Some("python3".into()), 200, 200);
        });
    }
    assert_eq!(orphans(&scene), []);
}

#[test]
fn a_rank_started_through_a_script_or_with_variables_set_by_hand_is_nothing() {
    let mut scene = Scene::new(2);
    scene.process(90, 50, "python /venv/bin/torchrun --no-python wrap.sh");
    scene.process(99, 90, "bash wrap.sh").leads_session().variable("TORCHELASTIC_RUN_ID", "none");
    scene.process(100, 99, "python train.py").variable("TORCHELASTIC_RUN_ID", "none").uses(0, 9_000);
    scene.process(200, 50, "python train.py").variable("TORCHELASTIC_RUN_ID", "mine").uses(1, 9_000);
    assert_eq!(orphans(&scene), []);
    scene.0.processes.get_mut(&99).unwrap().parent = 1;
    assert_eq!(orphans(&scene), [(vec![100], 9_000, true)]);
}

#[test]
fn a_worker_is_an_orphan_once_its_slurm_job_has_ended() {
    let mut scene = Scene::new(1);
    scene.process(99, 1, "python train.py").variable("SLURM_JOB_ID", "42");
    scene.process(100, 99, SPAWNED).variable("SLURM_JOB_ID", "42").uses(0, 9_000);
    scene.process(70, 1, "tmux");
    scene.process(200, 70, "python train.py").variable("SLURM_JOB_ID", "7").uses(0, 1_000);
    for (running, expected) in [(None, 0), (Some(["42"]), 0), (Some(["43"]), 1)] {
        scene.0.host.slurm_jobs = running.map(|jobs| jobs.map(Into::into).into());
        assert_eq!(orphans(&scene).len(), expected, "{running:?}");
    }
}

#[test]
fn a_kernel_without_its_server_is_a_note_and_never_certain() {
    let mut scene = Scene::new(1);
    scene.process(100, 1, "python -m ipykernel_launcher -f kernel.json").uses(0, 9_000);
    assert_eq!(
        (orphans(&scene), scene.look().findings[0].severity),
        (vec![(vec![100], 9_000, false)], Severity::Note)
    );
}

fn strays(scene: &Scene) -> Vec<(Vec<Pid>, Vec<u32>, Severity)> {
    of_kind(scene, Kind::StrayContext)
        .into_iter()
        .map(|finding| (finding.pids, finding.gpus, finding.severity))
        .collect()
}

#[test]
fn a_stray_may_be_on_any_gpu_and_without_figures_is_a_note() {
    let mut scene = Scene::new(4);
    scene.process(100, 50, "python train.py").pool(1, [9_000, 0, 0]).pool(3, [0, 0, 0]);
    scene.process(200, 50, "python train.py").uses(2, 9_000).uses(0, 534);
    assert_eq!(
        strays(&scene),
        [(vec![100], vec![3], Severity::Problem), (vec![200], vec![0], Severity::Note)]
    );
}

#[test]
fn sharding_starting_and_small_jobs_are_not_strays() {
    let mut scene = Scene::new(3);
    scene.process(100, 50, "python shard.py").pool(0, [9_000, 0, 0]).pool(1, [2, 0, 0]);
    scene.process(200, 50, "python shard.py").uses(0, 900).uses(1, 9_000).uses(2, 9_000);
    scene.process(300, 50, "python small.py").uses(0, 534).uses(1, 700);
    scene
        .process(400, 50, "python young.py")
        .pool(0, [0, 0, 0])
        .pool(1, [9_000, 0, 0])
        .with(|young| young.age_ms = 2_000);
    scene
        .process(500, 50, "python loading.py")
        .uses(1, 9_000)
        .uses(2, 534)
        .with(|loading| loading.age_ms = 30_000);
    assert_eq!(strays(&scene), []);
}

#[test]
fn a_rank_under_an_unknown_living_parent_is_never_certain() {
    let mut scene = Scene::new(1);
    scene.process(90, 50, "python supervise.py").with(|parent| parent.libraries = Some(Libraries::default()));
    scene
        .process(100, 90, "python train.py")
        .leads_session()
        .variable("TORCHELASTIC_RUN_ID", "x")
        .uses(0, 9_000);
    assert_eq!(orphans(&scene), [(vec![100], 9_000, false)]);
}

#[test]
fn a_thread_that_reuses_a_dead_pid_is_not_charged_with_its_memory() {
    let mut scene = with_dead_family();
    scene.process(60, 50, "python small.py").uses(0, 526);
    scene.0.threads.insert(100, 60);
    assert_eq!(orphans(&scene), [(vec![101, 102], 4_706, true)]);
}

#[test]
fn stale_counters_prove_no_stray() {
    let mut scene = Scene::new(2);
    scene
        .process(100, 50, "python train.py")
        .pool(0, [0, 0, 0])
        .pool(1, [9_000, 0, 0])
        .with(|job| job.channels[0].age_ms = 9_000);
    assert_eq!((strays(&scene), scene.look().model.rows[0].other()), (vec![], None));
}
