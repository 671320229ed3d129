//! A process's pipes and sockets, and what the kernel shows of their other ends.
//!
//! Standard input, output and error are left out, as are copies of them: a terminal or a log
//! collector at the other end says nothing about whether a process is wanted.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::Pid;
use crate::monitor::text::Text;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Connections {
    pub list: Vec<Connection>,
    /// The names of its threads.
    pub threads: BTreeSet<Text>,
    /// The kernel functions in which its threads sleep. One that runs or cannot be read is `0`.
    pub waits: BTreeSet<Text>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Connection {
    pub inode: u64,
    /// Its number in the process. Known only for pipes.
    pub descriptor: i32,
    pub endpoint: Endpoint,
    /// It is not closed by `exec`, so a program may hold it without having opened it.
    pub inheritable: bool,
    pub far_end: FarEnd,
    /// The other processes that hold the far end, other than as a standard stream.
    pub peers: Vec<Pid>,
    /// For the reading end of a pipe, the other processes whose standard output or error it is.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub writers: Vec<Pid>,
}

impl Connection {
    pub fn is_pipe(&self) -> bool {
        matches!(self.endpoint, Endpoint::PipeReader | Endpoint::PipeWriter)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Endpoint {
    PipeReader,
    PipeWriter,
    NamedPipe,
    /// The path is its own or its peer's. An abstract one starts with `@`.
    Unix {
        path: Option<Text>,
    },
    /// The ports are 0 for a socket that the kernel no longer lists, as after a reset.
    Tcp {
        port: u16,
        peer_port: u16,
        /// `port` is in the range from which the kernel chooses for a program that does not care.
        is_ephemeral: bool,
        /// The peer's address is this host's, and nothing listens on it any more.
        server_is_gone: bool,
    },
    Udp {
        port: u16,
    },
    /// A socket whose table could not be read.
    #[default]
    Unknown,
}

/// Completes "listens on".
impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tcp { port, .. } => write!(f, "port {port}"),
            Self::Udp { port } => write!(f, "UDP port {port}"),
            Self::Unix { path: Some(path) } => f.write_str(path),
            Self::NamedPipe => f.write_str("a named pipe"),
            _ => f.write_str("a socket"),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FarEnd {
    /// There is none yet, and anyone may connect or write.
    Listening,
    /// The process itself holds it, or one that was seen.
    Held,
    /// It is on another host, or with a process that may not be inspected.
    #[default]
    Unseen,
    Closed,
}
