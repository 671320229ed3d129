//! `orphan`: memory held by what a dead job left behind.

use std::collections::BTreeMap;

use super::{Finding, Kind, Severity, jobs, lineage};
use crate::model::role::{self, Helper};
use crate::model::{Family, LASTING_MS, Model, Presence, Row};
use crate::sample::Pid;
use crate::text::{agree, count, kill_command, list};

pub fn find(model: &Model) -> Vec<Finding> {
    let families = model.families.iter().map(|family| forks(model, family));
    families.chain(unseen_holders(model)).chain(helpers(model)).collect()
}

/// Forks that the driver never lists, pinning the memory of a PID that it still does.
fn forks(model: &Model, family: &Family) -> Finding {
    let rows: Vec<&Row> = family.dead.iter().flat_map(|&pid| model.rows_of(pid)).collect();
    let mut finding = Finding::about(Kind::Orphan, Severity::Problem, model, &rows);
    finding.pids = family.members.clone();
    finding.evidence = format!(
        "{} is {}held by {} ({}) of {} ({}) that {} exited.",
        finding.size_and_place(),
        if family.is_proven() { "" } else { "probably " },
        count(family.members.len(), "forked worker"),
        list(&family.members),
        agree(family.dead.len(), "a job", "jobs"),
        list(&family.dead),
        agree(family.dead.len(), "has", "have"),
    );
    conclude(model, finding, family.is_proven())
}

/// Dead PIDs whose holders cannot be seen.
fn unseen_holders(model: &Model) -> Vec<Finding> {
    // A process that exits between the driver's list and `/proc` looks like this for one sample.
    let is_unexplained =
        |row: &&Row| row.presence == Presence::Dead && row.held_by.is_empty() && row.is_lastingly_odd();
    let mut dead: BTreeMap<Pid, Vec<&Row>> = BTreeMap::new();
    model.sound_rows().filter(is_unexplained).for_each(|row| dead.entry(row.pid).or_default().push(row));

    let describe = |(pid, rows): (Pid, Vec<&Row>)| {
        let mut finding = Finding::about(Kind::Orphan, Severity::Problem, model, &rows);
        finding.evidence =
            format!("{} is still charged to {pid}, which has exited.", finding.size_and_place());
        finding.advice = if model.sample.host.uid != 0 {
            "Its holders are not yours to inspect: run `sudo vramscope` to name them.".into()
        } else if model.sample.host.unreadable_forks {
            "Its holders cannot be inspected from here: run vramscope on the host with sudo.".into()
        } else {
            "No fork holds it. If it stays, look for NVRM in `dmesg`: the GPU may need a reset.".into()
        };
        Finding { certain: Some(false), ..finding }
    };
    dead.into_iter().map(describe).collect()
}

/// What the helpers in one finding have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Kin {
    uid: u32,
    helper: Option<Helper>,
    clause: String,
    job: String,
    is_proven: bool,
}

/// Helpers with a context of their own, whose parent, launcher or Slurm job is gone.
fn helpers(model: &Model) -> Vec<Finding> {
    let mut groups: BTreeMap<_, Vec<&Row>> = BTreeMap::new();
    for (row, process) in jobs(model) {
        let helper = role::helper(process);
        let lost = helper.and_then(|helper| lineage::loss(model, process, helper));
        let (clause, job, is_proven) = match (lineage::ended_slurm_job(&model.sample, process), lost) {
            (Some(job), _) => (
                format!("whose Slurm job {job} has ended"),
                String::new(),
                !matches!(helper, None | Some(Helper::Kernel | Helper::Fork)),
            ),
            (None, Some(lost)) => {
                // Ranks each have a process group, and share a run.
                let run = process.variable("TORCHELASTIC_RUN_ID").filter(|_| helper == Some(Helper::Rank));
                let job = run.map_or(process.group.to_string(), |run| format!("{run} {}", process.title()));
                let has = if lost.is_proven { "has" } else { "seems to have" };
                (format!("whose {} {has} exited", lost.noun), job, lost.is_proven)
            }
            (None, None) => continue,
        };
        groups.entry(Kin { uid: process.uid, helper, clause, job, is_proven }).or_default().push(row);
    }

    let describe = |(Kin { helper, clause, is_proven, .. }, rows): (Kin, Vec<&Row>)| {
        let severity = if matches!(helper, Some(Helper::Kernel | Helper::Fork)) {
            Severity::Note
        } else {
            Severity::Problem
        };
        let mut finding = Finding::about(Kind::Orphan, severity, model, &rows);
        let who = count(finding.pids.len(), helper.map_or("process", Helper::noun));
        finding.evidence =
            format!("{} is held by {who} ({}) {clause}.", finding.size_and_place(), list(&finding.pids));
        // Where the driver cannot say who is computing, a busy GPU may be their doing.
        let is_quiet =
            |row: &&Row| row.sm.is_some() || model.gpu(row.gpu).is_some_and(|gpu| gpu.utilization == Some(0));
        conclude(model, finding, is_proven && rows.iter().all(is_quiet))
    };
    groups.into_iter().map(describe).collect()
}

/// Adds the verdict, which also needs stillness, and the advice that goes with it.
fn conclude(model: &Model, finding: Finding, is_proven: bool) -> Finding {
    let is_still = finding.pids.iter().all(|&pid| model.past(pid).still_ms >= LASTING_MS);
    let pids = &finding.pids;
    let (they_are, them) = (agree(pids.len(), "it is", "they are"), agree(pids.len(), "it", "them"));
    let command = kill_command(pids);
    let advice = match (is_proven, is_still) {
        (true, true) => format!("End {them} with {command}."),
        (true, false) => format!("Check that {they_are} not saving work, then run {command}."),
        (false, _) => format!("Check that {they_are} no longer wanted, then run {command}."),
    };
    Finding { advice, certain: Some(is_proven && is_still), ..finding }
}
