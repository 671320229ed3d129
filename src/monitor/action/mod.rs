//! What vramscope can ask of a job or do to it. A change is planned, shown, made, and then measured.
//!
//! Actions take a monitor of this host, and name their targets by identity, so a PID that was reused or is
//! another host's is never touched. They ask no questions themselves: `cli` and `tui` do.

pub mod attach;
pub mod empty;
pub mod environment;
pub mod holders;
pub mod kill;
pub mod plan;
pub mod ranks;
pub mod tidy;

use crate::monitor::model::orphans::role;
use crate::monitor::model::{Look, Presence, Row, Unknown};
use crate::monitor::output::gpu;
use crate::monitor::sample::{Pid, Process, SplitSource};
use crate::monitor::source::local;
use crate::monitor::text::{agree, kill_command, list};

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
            format!(
                "it has exited, and {} {} its memory; run {}",
                list(&row.held_by),
                agree(row.held_by.len(), "holds", "hold"),
                kill_command(&row.held_by)
            )
        }
        Some(row) => row.split.as_ref().err().map(ToString::to_string).unwrap_or_default(),
        None if local::exists(&model.sample, pid) => match gpu::unlisted(model.sample.gpus.iter()).first() {
            Some(unknown) => {
                format!("it is not known to be a GPU process. {}", unknown.trim_end_matches('.'))
            }
            None => "it is not a GPU process; `vramscope --once` lists those".into(),
        },
        None if model.sample.ooms.iter().any(|oom| oom.pid == pid) => {
            format!("it ran out of memory and has ended; `vramscope oom {pid}` has its report")
        }
        None => "there is no such process; `vramscope --once` lists those on the GPUs".into(),
    })
}

/// The process with this PID, if it can be asked anything.
fn askable(look: &Look, pid: Pid) -> Result<&Process, String> {
    let process = gpu_process(look, pid)?;
    let rows: Vec<&Row> = look.model.rows_of(pid).collect();
    match rows.iter().find_map(|row| row.split.as_ref().err().filter(|&why| *why != Unknown::NoPool)) {
        Some(Unknown::Forbidden) if process.uid != look.model.sample.host.uid => {
            return Err(not_yours(process));
        }
        Some(
            unknown
            @ (Unknown::SilentUnderRun | Unknown::Forbidden | Unknown::Damaged(_) | Unknown::Fault(_)),
        ) => {
            return Err(unknown.to_string());
        }
        _ if rows.is_empty() => {
            return Err(format!("it is a leftover with no allocator; run `vramscope kill {pid}`"));
        }
        _ if process.channels.is_empty() && !role::is_python(process) => {
            return Err(Unknown::NotPython(None).to_string());
        }
        _ if process.channels.is_empty() => {
            return Err(format!(
                "it is not attached, so it cannot be asked; run `vramscope attach {pid}` first"
            ));
        }
        _ => {}
    }
    if process.is_stopped() {
        return Err(format!("it is stopped and cannot answer; resume it with `fg` or `kill -CONT {pid}`"));
    }
    Ok(process)
}

/// The process with this PID, and the descriptor of its Python agent's channel.
fn agent_of(look: &Look, pid: Pid) -> Result<(&Process, i32), String> {
    let process = askable(look, pid)?;
    let agent = process.channels.iter().find(|channel| channel.source == SplitSource::Agent);
    let agent = agent.ok_or("it has no Python agent, and its allocator does not know who owns a buffer")?;
    Ok((process, agent.descriptor))
}

fn not_yours(process: &Process) -> String {
    format!(
        "it belongs to another user ({}), so permission is denied; ask them, or use sudo",
        process.user_name()
    )
}
