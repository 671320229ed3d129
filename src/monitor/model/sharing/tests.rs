//! The rules one at a time, and then seeded jobs, peaks and faults on a simulated GPU.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

const TOTAL: u64 = 80_000;
const WAIT_MS: u64 = 2_000;
const TICK_MS: u64 = 20;

fn neighbour(pid: Pid, cache: u64, idle_ms: u64) -> Neighbour {
    let cache = Bytes::mib(cache);
    Neighbour { pid, used: cache, releasable: cache, above_floor: cache, idle_ms, ..Neighbour::default() }
}

fn first_move(mib: u64, neighbours: Vec<Neighbour>) -> Move {
    let situation =
        Situation { free: Bytes::mib(1_000), total: Bytes::mib(TOTAL), own: Bytes::ZERO, neighbours };
    Borrower::new(1, Waiting { since_ms: 1, bytes: Bytes::mib(mib) }, WAIT_MS).next_move(0, &situation)
}

#[test]
fn the_idlest_that_has_enough_is_asked_or_else_the_richest_and_nobody_in_vain() {
    let all = || vec![neighbour(2, 30_000, 10), neighbour(3, 10_000, 5_000), neighbour(4, 500, 900_000)];
    assert_eq!(first_move(500, all()), Move::Retry);
    assert_eq!(first_move(5_000, all()), Move::Ask(3));
    assert_eq!(first_move(35_000, all()), Move::Ask(2));
    assert_eq!(first_move(50_000, all()), Move::GiveUp(Why::NotEnough));
    assert_eq!(first_move(90_000, all()), Move::GiveUp(Why::TooLarge));
    assert_eq!(
        first_move(5_000, vec![Neighbour { is_unreachable: true, ..neighbour(2, 30_000, 0) }]),
        Move::Wait
    );
}

fn at_its_peak(pid: Pid) -> Neighbour {
    Neighbour { releasable: Bytes::ZERO, ..neighbour(pid, 30_000, 0) }
}

/// A borrower of 20,000 MiB, which moves at each time among those neighbours.
fn moves<const N: usize>(scenes: [(u64, Vec<Neighbour>); N]) -> [Move; N] {
    let mut borrower = Borrower::new(1, Waiting { since_ms: 1, bytes: Bytes::mib(20_000) }, WAIT_MS);
    scenes.map(|(now_ms, neighbours)| {
        borrower
            .next_move(now_ms, &Situation { total: Bytes::mib(TOTAL), neighbours, ..Situation::default() })
    })
}

#[test]
fn the_memory_of_a_neighbour_that_has_left_the_list_is_waited_for() {
    let scenes = [(0, vec![at_its_peak(2)]), (500, vec![]), (500 + LEAVING_MS, vec![])];
    assert_eq!(moves(scenes), [Move::Wait, Move::Wait, Move::GiveUp(Why::NotEnough)]);
}

#[test]
fn only_a_job_that_gave_way_meanwhile_and_is_needed_lengthens_the_wait() {
    let refused = |ago| Neighbour { refused_ms: Some(ago), ..at_its_peak(3) };
    let scenes = [vec![refused(100)], vec![refused(WAIT_MS + 1)], vec![at_its_peak(2), refused(100)]];
    let timed_out = Move::GiveUp(Why::TimedOut);
    assert_eq!(moves(scenes.map(|scene| (WAIT_MS, scene))), [Move::Wait, timed_out.clone(), timed_out]);
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Killed,
    Stopped,
}

/// It takes `steps` one after another and holds them for a while, again and again.
#[derive(Default)]
struct Job {
    steps: Vec<u64>,
    hold_ms: u64,
    rounds: u32,
    taken: usize,
    live: u64,
    cached: u64,
    busy_until: u64,
    wait: Option<Borrower>,
    /// When it was refused. It exits a second later.
    died_ms: Option<u64>,
    is_stopped: bool,
}

impl Job {
    fn seen(&self, pid: Pid, now: u64) -> Neighbour {
        let used = Bytes::mib(self.live + self.cached);
        Neighbour {
            used,
            above_floor: used,
            waiting: self.wait.as_ref().map(|wait| wait.request),
            refused_ms: self.died_ms.map(|then| now - then),
            is_unreachable: self.is_stopped,
            ..neighbour(pid, self.cached, 0)
        }
    }
}

fn take_turn(jobs: &mut [Job], own: usize, now: u64) {
    let free = TOTAL - jobs.iter().map(|job| job.live + job.cached).sum::<u64>();
    let others = jobs.iter().enumerate().filter(|(place, job)| *place != own && job.live + job.cached > 0);
    let neighbours = others.map(|(place, job)| job.seen(place as Pid, now)).collect();
    let job = &mut jobs[own];
    if job.died_ms.is_some_and(|then| now >= then + 1_000) || job.rounds == 0 {
        (job.live, job.cached, job.rounds) = (0, 0, 0);
    }
    if job.rounds == 0 || job.is_stopped || job.died_ms.is_some() || now < job.busy_until {
        return;
    }
    let Some(&wanted) = job.steps.get(job.taken) else {
        (job.cached, job.live, job.taken, job.rounds) = (job.cached + job.live, 0, 0, job.rounds - 1);
        return job.busy_until = now + job.hold_ms;
    };
    if wanted <= job.cached + free {
        (job.cached, job.live, job.taken, job.wait) =
            (job.cached.saturating_sub(wanted), job.live + wanted, job.taken + 1, None);
        return job.busy_until = now + if job.taken == job.steps.len() { job.hold_ms } else { 0 };
    }
    let free = Bytes::mib(free + std::mem::take(&mut job.cached));
    let situation = Situation { free, total: Bytes::mib(TOTAL), own: Bytes::mib(job.live), neighbours };
    let request = Waiting { since_ms: now, bytes: Bytes::mib(wanted) };
    let wait = job.wait.get_or_insert(Borrower::new(own as Pid, request, WAIT_MS));
    let waited = now - wait.request.since_ms;
    assert!(waited <= WAIT_MS + GRACE_MS + TICK_MS, "it hangs");
    match wait.next_move(waited, &situation) {
        Move::Ask(pid) => {
            wait.hear(waited, pid, Ok(Bytes::ZERO));
            let lender = &mut jobs[pid as usize];
            assert!(lender.cached > 0 && lender.wait.is_none() && !lender.is_stopped);
            lender.cached = 0;
        }
        Move::GiveUp(_) => (job.wait, job.died_ms) = (None, Some(now)),
        Move::Retry | Move::Wait => {}
    }
}

/// Whether each job finished its rounds.
fn simulate(plans: Vec<(Vec<u64>, u64)>, fault: Option<(Fault, u64)>) -> Vec<bool> {
    let job = |(steps, hold_ms)| Job { steps, hold_ms, rounds: 3, ..Job::default() };
    let mut jobs = Vec::from_iter(plans.into_iter().map(job));
    for now in (0..).step_by(TICK_MS as usize) {
        match fault.filter(|(_, at_ms)| now >= *at_ms) {
            Some((Fault::Killed, _)) => jobs[0] = Job { died_ms: Some(0), ..Job::default() },
            Some((Fault::Stopped, _)) => jobs[0].is_stopped = true,
            None => {}
        }
        (0..jobs.len()).for_each(|own| take_turn(&mut jobs, own, now));
        if jobs.iter().all(|job| job.rounds == 0 || job.is_stopped) {
            break;
        }
    }
    jobs.iter().map(|job| job.died_ms.is_none() && job.rounds == 0).collect()
}

fn plans(
    steps: std::ops::Range<usize>,
    count: std::ops::Range<usize>,
) -> impl Strategy<Value = Vec<(Vec<u64>, u64)>> {
    let plan = (10_000..79_000u64, steps, 0..400u64);
    prop::collection::vec(
        plan.prop_map(|(peak, steps, hold_ms)| (vec![peak / steps as u64; steps], hold_ms)),
        count,
    )
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(27), failure_persistence: None, ..Config::with_cases(500) })]

    #[test]
    fn two_jobs_whose_peaks_come_whole_both_finish(plans in plans(1..2, 2..3)) {
        prop_assert_eq!(simulate(plans, None), [true, true]);
    }

    #[test]
    fn jobs_that_climb_together_never_all_die(plans in plans(1..6, 2..5)) {
        prop_assert!(simulate(plans, None).contains(&true));
    }

    #[test]
    fn a_job_that_is_killed_takes_no_other_with_it(plans in plans(1..2, 2..3), at_ms in 0..2_000u64) {
        prop_assert!(simulate(plans, Some((Fault::Killed, at_ms)))[1]);
    }

    /// Each turn checks that it is not asked, and that no wait for it is endless.
    #[test]
    fn a_job_that_is_stopped_costs_only_those_that_need_its_memory(plans in plans(1..6, 2..3), at_ms in 0..2_000u64) {
        let fits_beside = plans.iter().flat_map(|(steps, _)| steps).sum::<u64>() <= TOTAL;
        prop_assert!(simulate(plans, Some((Fault::Stopped, at_ms)))[1] || !fits_beside);
    }
}
