//! Sends signals to one particular process, never to whoever has its PID by then.
//!
//! A handle can be opened only on a process of this host. `action::kill` decides what to send.

use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::process::{PidfdFlags, Signal, pidfd_open};

use crate::monitor::proc::{PROC, Stat};
use crate::monitor::sample::Identity;

pub struct Handle {
    identity: Identity,
    pid: rustix::process::Pid,
    /// Absent before Linux 5.3 and in some sandboxes. The start time is then checked before each signal.
    pidfd: Option<OwnedFd>,
}

impl Handle {
    /// `None` if that process has ended, or is not on this host.
    pub fn open(identity: Identity) -> Option<Self> {
        let pid = rustix::process::Pid::from_raw(i32::try_from(identity.pid).ok()?)?;
        let pidfd = PROC.stat_of(identity).map(|_| pidfd_open(pid, PidfdFlags::empty()).ok())?;
        let handle = Self { identity, pid, pidfd };
        // The process was seen before the descriptor was opened and again after, so it is that one's.
        handle.stat().map(|_| handle)
    }

    /// `None` once the process has ended. A zombie whose threads still run has not.
    pub fn stat(&self) -> Option<Stat> {
        let stat = PROC.stat_of(self.identity)?;
        (!matches!(stat.state, 'Z' | 'X') || stat.thread_count > 1).then_some(stat)
    }

    pub fn is_permitted(&self) -> bool {
        rustix::process::test_kill_process(self.pid) != Err(Errno::PERM)
    }

    /// A process that has ended meanwhile is no error.
    pub fn send(&self, signal: Signal) -> Result<(), Errno> {
        let sent = match &self.pidfd {
            Some(pidfd) => rustix::process::pidfd_send_signal(pidfd, signal),
            None if self.stat().is_some() => rustix::process::kill_process(self.pid, signal),
            None => Ok(()),
        };
        sent.or_else(|error| if error == Errno::SRCH { Ok(()) } else { Err(error) })
    }
}
