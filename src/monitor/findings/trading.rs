//! `trading`: jobs that share a GPU spend much of their time waiting for each other's memory.

use itertools::Itertools;

use crate::monitor::advice::{Advice, Program::*};
use crate::monitor::model::{Finding, Kind, Model, Row, Severity};
use crate::monitor::sample::ledger::Sharing;
use crate::monitor::text::list;

const NOTE_PERCENT: u32 = 10;
const PROBLEM_PERCENT: u32 = 33;
/// One long wait for a neighbour's peak is what sharing is for.
const LEAST_TRADES: u64 = 10;

pub fn find(model: &Model) -> Vec<Finding> {
    let sharing = model.jobs().filter_map(|(row, process)| Some((row, process.uid, process.sharing()?)));
    let groups =
        sharing.into_group_map_by(|(row, uid, _)| (row.gpu, *uid)).into_iter().sorted_by_key(|(key, _)| *key);
    let describe = |((gpu, _), jobs): (_, Vec<(&Row, _, &Sharing)>)| {
        let waiting = jobs
            .iter()
            .filter(|(.., it)| it.recent_wait_percent >= NOTE_PERCENT && it.rooms_made >= LEAST_TRADES);
        let waiting = waiting.collect_vec();
        let most = waiting.iter().map(|(.., it)| it.recent_wait_percent).max().filter(|_| jobs.len() > 1)?;
        let each = waiting.iter().map(|(row, _, it)| {
            format!(
                "{} has lately waited {}% of the time, and had room made {} times in all",
                row.pid, it.recent_wait_percent, it.rooms_made
            )
        });
        let rows = jobs.iter().map(|(row, ..)| *row).collect_vec();
        let severity = if most >= PROBLEM_PERCENT { Severity::Problem } else { Severity::Note };
        Some(Finding {
            evidence: format!(
                "{} trade memory on GPU {gpu}: {}.",
                list(rows.iter().map(|row| row.pid)),
                each.format("; ")
            ),
            advice: advice![
                "Their peaks do not fit together. Lower one's batch, or move it to a GPU that ",
                Vramscope.run("pick", &[]),
                " finds."
            ],
            ..Finding::about(Kind::Trading, severity, model, &rows)
        })
    };
    groups.filter_map(describe).collect()
}
