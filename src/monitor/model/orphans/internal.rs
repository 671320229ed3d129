//! A framework's internal sockets and helper processes, which serve nobody outside the job.
//!
//! Every CUDA process listens on a socket, and every rank on several. Taking those for a service would
//! leave no orphan certain. One that is missing here errs on the safe side: its process stays probable.

use super::role;
use crate::monitor::model::Model;
use crate::monitor::sample::{Connection, Endpoint, FarEnd, Process};

/// Parts of the paths of Unix sockets that a library listens on for its other instances.
const LIBRARY_SOCKETS: [&str; 5] = ["@cuda-", "nccl-socket-", "/pymp-", "@listener-", "/torch-shm-dir-"];
/// Parts of the paths of the services of PyTorch, the driver and the system, to which libraries stay connected.
const SERVICES: [&str; 8] = [
    "/torch-shm-dir-",
    "/nvidia-persistenced/",
    "/nvidia-fabricmanager/",
    "/nvidia-mps",
    "/sss/pipes/",
    "/nscd/",
    "/run/systemd/",
    "/dbus/",
];
/// How the names of Gloo's and NCCL's threads begin.
const COLLECTIVE_THREADS: [&str; 4] = ["gloo_", "pt_gloo_", "pt_nccl_", "NCCL "];
/// NCCL's status service is its only listener with a fixed port.
const NCCL_RAS_PORT: u16 = 28_028;

/// It has joined a process group of `torch.distributed`.
pub fn runs_collectives(process: &Process) -> bool {
    let mut threads = process.connections.iter().flat_map(|traced| &traced.threads);
    threads.any(|name| COLLECTIVE_THREADS.iter().any(|start| name.starts_with(start)))
}

/// A resource tracker or a fork server that only reads from pipes, and so cannot give anyone work.
pub fn is_tracker(model: &Model, process: &Process) -> bool {
    let is_harmless = |each: &Connection| match each.endpoint {
        Endpoint::PipeReader => each.inheritable || each.peers.is_empty(),
        Endpoint::PipeWriter => each.peers.is_empty() && each.far_end != FarEnd::Unseen,
        _ => is_internal(process, each),
    };
    role::is_tracker(process)
        && process.connections.is_some()
        && model.rows_of(process.pid).next().is_none()
        && process.connections().all(is_harmless)
}

pub fn is_internal(process: &Process, connection: &Connection) -> bool {
    let has_part = |parts: &[&str]| matches!(&connection.endpoint, Endpoint::Unix { path: Some(path) } if parts.iter().any(|part| path.contains(part)));
    // Python closes its sockets on `exec`, and Gloo and NCCL do not.
    let is_collective = connection.inheritable && (runs_collectives(process) || is_dormant_fork(process));
    match (connection.far_end, &connection.endpoint) {
        (FarEnd::Listening, &Endpoint::Tcp { port, is_ephemeral, .. }) => {
            (is_collective && (is_ephemeral || port == NCCL_RAS_PORT))
                || ((is_ephemeral || runs_collectives(process)) && has_client(process, connection))
        }
        (FarEnd::Listening, Endpoint::Unix { .. }) => {
            has_part(&LIBRARY_SOCKETS) || has_client(process, connection)
        }
        (FarEnd::Unseen, Endpoint::Tcp { .. }) => is_collective,
        _ => has_part(&SERVICES),
    }
}

/// A listener with a client on this host is judged by who that is: a job's processes often find each
/// other this way.
fn has_client(process: &Process, listener: &Connection) -> bool {
    let is_accepted = |each: &Connection| match (&each.endpoint, &listener.endpoint) {
        (Endpoint::Tcp { port, .. }, Endpoint::Tcp { port: listening, .. }) => port == listening,
        (own, listening) => own == listening,
    };
    process.connections().any(|each| each.far_end == FarEnd::Held && is_accepted(each))
}

/// A fork none of whose threads is waiting for a network or a pipe, so that what it inherited lies unused.
pub fn is_dormant_fork(process: &Process) -> bool {
    // The last two are `accept` on a Unix socket, as a DataLoader worker does to hand over its tensors.
    const ELSEWHERE: [&str; 8] = [
        "nanosleep",
        "futex",
        "pipe_write",
        "sigsuspend",
        "pause",
        "do_wait",
        "wait_for_more_packets",
        "unix_accept",
    ];
    let is_elsewhere = |wait: &crate::monitor::text::Text| ELSEWHERE.iter().any(|name| wait.contains(name));
    let waits = process.connections.as_ref().map(|traced| &traced.waits);
    process.forked && waits.is_some_and(|waits| !waits.is_empty() && waits.iter().all(is_elsewhere))
}
