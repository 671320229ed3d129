//! The two things that vramscope can do to a job. Each is planned, shown, done, and then measured.

pub mod empty;
pub mod kill;
mod mailbox;
mod signal;

use crate::diagnose::Look;
use crate::model::Presence;
use crate::sample::{Pid, Process};
use crate::text::list;

/// The GPU process, or holder of a dead one's memory, that has this PID. The error gives the
/// reason that there is none, and the remedy.
fn gpu_process(look: &Look, pid: Pid) -> Result<&Process, String> {
    let model = &look.model;
    let is_holder = model.families.iter().any(|family| family.members.contains(&pid));
    let process = model.rows_of(pid).find_map(|row| model.process(row));
    if let Some(process) = process.or_else(|| model.sample.processes.get(&pid).filter(|_| is_holder)) {
        return Ok(process);
    }
    Err(match model.rows_of(pid).next() {
        Some(row) if row.presence == Presence::Dead && !row.held_by.is_empty() => {
            let holders: Vec<String> = row.held_by.iter().map(Pid::to_string).collect();
            format!(
                "it has exited, and {} hold its memory; run `vramscope kill {}`",
                list(&row.held_by),
                holders.join(" ")
            )
        }
        Some(row) => row.split.as_ref().err().map(ToString::to_string).unwrap_or_default(),
        None if crate::collect::procfs::exists(pid) => {
            "it is not a GPU process; `vramscope --once` lists those".into()
        }
        None => "there is no such process; `vramscope --once` lists those on the GPUs".into(),
    })
}

fn not_yours(process: &Process) -> String {
    format!(
        "it belongs to another user ({}), so permission is denied; ask them, or use sudo",
        process.user_name()
    )
}
