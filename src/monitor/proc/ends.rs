//! What `/proc` tells of one pipe or socket of another process. Nothing here reads from it or writes to it.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, StatxFlags};

use super::files::{PROC, Proc};
use crate::monitor::sample::Pid;

/// The path by which one of this process's own files can be opened anew.
pub fn own_link(file: &impl AsRawFd) -> String {
    PROC.path("self", &format!("fd/{}", file.as_raw_fd()))
}

impl Proc {
    pub fn link(self, pid: Pid, descriptor: i32) -> String {
        self.path(pid, &format!("fd/{descriptor}"))
    }

    /// Whether a descriptor would survive `exec`. Python marks all that it opens not to, so in a Python
    /// process such a descriptor was either handed to it by its parent or opened by a C library.
    pub fn is_inheritable(self, pid: Pid, descriptor: i32) -> bool {
        let info = self.read(pid, &format!("fdinfo/{descriptor}"), 256).unwrap_or_default();
        let info = String::from_utf8_lossy(&info);
        let flags =
            info.lines().find_map(|line| u32::from_str_radix(line.strip_prefix("flags:")?.trim(), 8).ok());
        flags.is_some_and(|flags| flags & OFlags::CLOEXEC.bits() == 0)
    }

    /// Whether nobody at all holds the other end of a pipe, not even a process that we cannot see.
    /// `None` if we may not ask.
    ///
    /// This opens the same end that the process holds, so nobody sees a reader or a writer come or go.
    pub fn pipe_is_broken(self, pid: Pid, descriptor: i32, inode: u64, writes: bool) -> Option<bool> {
        // The number may stand for another file by now, and opening that could have effects of its own.
        let handle =
            rustix::fs::open(self.link(pid, descriptor), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
                .ok()?;
        let stat = rustix::fs::fstat(&handle).ok()?;
        if stat.st_ino != inode || FileType::from_raw_mode(stat.st_mode) != FileType::Fifo {
            return Some(false);
        }
        let access = if writes { OFlags::WRONLY } else { OFlags::RDONLY };
        let same = own_link(&handle);
        let pipe = rustix::fs::open(same, access | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()).ok()?;
        let mut polled = [PollFd::new(&pipe, PollFlags::empty())];
        rustix::event::poll(&mut polled, Some(&Timespec::default())).ok()?;
        Some(polled[0].revents().intersects(PollFlags::HUP | PollFlags::ERR))
    }

    /// The inode of the named pipe that a descriptor is on, if it is on one. No file server is asked.
    pub fn named_pipe(self, pid: Pid, descriptor: i32) -> Option<u64> {
        let wanted = StatxFlags::TYPE | StatxFlags::INO;
        let stat =
            rustix::fs::statx(CWD, self.link(pid, descriptor), AtFlags::STATX_DONT_SYNC, wanted).ok()?;
        (FileType::from_raw_mode(stat.stx_mode.into()) == FileType::Fifo).then_some(stat.stx_ino)
    }

    pub fn is_tcp(self, pid: Pid, descriptor: i32) -> bool {
        let mut protocol = [0; 32];
        rustix::fs::getxattr(self.link(pid, descriptor), "system.sockprotoname", &mut protocol).is_ok()
            && protocol.starts_with(b"TCP")
    }

    pub fn network_namespace(self, pid: Pid) -> Option<u64> {
        std::fs::metadata(self.path(pid, "ns/net")).ok().map(|namespace| namespace.ino())
    }

    /// The process's network namespace, unless it is ours.
    pub fn other_network_namespace(self, pid: Pid) -> io::Result<Option<File>> {
        let is_other = self.network_namespace(pid) != self.network_namespace(std::process::id());
        is_other.then(|| File::open(self.path(pid, "ns/net"))).transpose()
    }

    pub fn first_ephemeral_port(self) -> Option<u16> {
        let range = std::fs::read_to_string(self.path("sys", "net/ipv4/ip_local_port_range")).ok()?;
        range.split_ascii_whitespace().next()?.parse().ok()
    }
}
