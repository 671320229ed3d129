//! The first half of an action, which changes nothing: whether it is allowed, and whom it is for.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::keys::Command;
use super::line::Line;
use super::state::{Access, Effect, Mode, Page, State, Task};
use crate::monitor::action::holders::Question;
use crate::monitor::action::kill::{Manner, TERM};
use crate::monitor::action::ranks::Targets;
use crate::monitor::model::{Kind, Look};
use crate::monitor::sample::Pid;

pub fn propose(state: &mut State, command: Command) -> Option<Effect> {
    let refusal = match state.access {
        Access::Full if std::mem::take(&mut state.table.has_lost_tags) => {
            Some("The tagged processes have gone from the table, so nothing was done.")
        }
        Access::Full => None,
        Access::ReadOnly if matches!(command, Command::Holders | Command::Environment) => None,
        Access::ReadOnly => Some("Actions are off, because vramscope was started with --readonly."),
        Access::Recording { .. } => {
            Some("This is a recording, so it has no actions. Its processes are not on this machine.")
        }
    };
    if let Some(refusal) = refusal {
        state.notify("No actions", refusal.into());
        return None;
    }
    // The page of GPUs shows no selection to act on.
    let line = state.table.selected().filter(|_| !matches!(state.page, Page::Gpus { .. }))?;
    let look = Arc::clone(state.look.as_ref()?);
    let targets = if state.page == Page::Details { vec![line] } else { state.table.targets(&look) };
    let pids = distinct(targets.iter().flat_map(|line| victims(&look, line)));
    let may_attach = matches!(state.access, Access::Full);
    let attached = |look: &Arc<Look>, pids: Vec<Pid>, request: Task| {
        let is_attached =
            |pid| look.model.sample.processes.get(pid).is_some_and(|job| !job.channels.is_empty());
        match may_attach && !pids.iter().all(is_attached) {
            true => Task::OfferAttach(Arc::clone(look), pids, Box::new(request)),
            false => request,
        }
    };
    let task = match command {
        Command::Kill => Task::PlanKill(look, pids, Manner::End),
        Command::Terminate => Task::PlanKill(look, pids, Manner::Only(&TERM)),
        Command::Signals => {
            state.mode = Mode::Signals { look, pids, cursor: 0 };
            return None;
        }
        Command::Holders => attached(
            &look,
            vec![line.pid],
            Task::Holders { pid: line.pid, look: Arc::clone(&look), question: Question::Holders },
        ),
        Command::Tidy => attached(&look, vec![line.pid], Task::PlanTidy(Arc::clone(&look), line.pid)),
        Command::Environment => Task::Environment(Box::new(line.subject(&look).process?.clone())),
        _ => {
            let pids = Targets::of(&look, &distinct(targets.iter().map(|line| line.pid))).pids;
            attached(&look, pids.clone(), Task::Predict(Arc::clone(&look), pids))
        }
    };
    Some(state.start(task))
}

fn distinct(pids: impl Iterator<Item = Pid>) -> Vec<Pid> {
    BTreeSet::from_iter(pids).into_iter().collect()
}

/// For an orphan its whole family, since ending part of one may return nothing.
fn victims(look: &Look, line: &Line) -> Vec<Pid> {
    let mut findings = line.subject(look).row.into_iter().flat_map(|row| look.findings_on(row));
    let family = findings.find(|finding| finding.kind == Kind::Orphan && !finding.pids.is_empty());
    family.map_or(vec![line.pid], |finding| finding.pids.clone())
}
