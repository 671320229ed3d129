//! What a process has open, from the links in `/proc/PID/fd`. They answer at once.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::ops::ControlFlow;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{AtFlags, Mode, OFlags, RawDir};
use rustix::io::Errno;

use super::files::{PROC, Proc};
use crate::channel::{layout, ledger};
use crate::monitor::sample::Pid;

#[derive(Clone, Debug, Default)]
pub struct Descriptors {
    /// Each descriptor on a `/dev/nvidiaN`, with its N.
    pub devices: Vec<(i32, u32)>,
    pub dxg: bool,
    /// Descriptors whose link reads like a channel's. That proves nothing yet.
    pub channels: Vec<i32>,
    /// The same for ledgers.
    pub ledgers: Vec<i32>,
    /// For each pipe beyond standard input and output, by inode, the ends that are held.
    pub pipes: BTreeMap<u64, Ends>,
    /// A descriptor for each socket beyond standard input and output, by inode.
    pub sockets: BTreeMap<u64, i32>,
    /// The inodes of the pipes and sockets that are its standard input, output and error.
    pub streams: Vec<u64>,
    /// The pipes among `streams` that are its standard output or error.
    pub outputs: Vec<u64>,
    /// Descriptors beyond standard input and output on other files. Some may be named pipes.
    pub files: Vec<i32>,
}

/// A descriptor for each end of a pipe that a process holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ends {
    pub read: Option<i32>,
    pub write: Option<i32>,
}

struct FdLink<'a> {
    number: i32,
    target: &'a str,
    directory: BorrowedFd<'a>,
    name: &'a CStr,
}

impl FdLink<'_> {
    /// A link's own mode is that in which the file was opened.
    fn is_for_writing(&self) -> bool {
        let link = rustix::fs::statat(self.directory, self.name, AtFlags::SYMLINK_NOFOLLOW);
        link.is_ok_and(|link| Mode::from_raw_mode(link.st_mode).contains(Mode::WUSR))
    }
}

impl Proc {
    /// A number that changes when the process opens or closes a file. Constant before Linux 6.2.
    pub fn descriptor_count(self, pid: Pid) -> u64 {
        std::fs::metadata(self.path(pid, "fd")).map_or(0, |directory| directory.len())
    }

    /// `None` when the process is gone or is not ours to inspect.
    pub fn descriptors(self, pid: Pid) -> Option<Descriptors> {
        let mut found = Descriptors::default();
        let add = |link: FdLink| {
            found.add(link.number, link.target, || link.is_for_writing());
            ControlFlow::Continue(())
        };
        self.links(pid, 0, add).map(|_| found)
    }

    /// Whether it has a GPU's device file or a channel, which is quicker to tell than all its `descriptors`.
    /// The driver opens each GPU several times, so the standard streams need not be read.
    pub fn holds_gpu(self, pid: Pid) -> Option<bool> {
        let look = |link: FdLink| match minor_of(link.target).is_some() || is_channel(link.target) {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        };
        self.links(pid, 3, look).map(|flow| flow.is_break())
    }

    /// Visits the descriptors from `first` on, in order.
    fn links(
        self,
        pid: Pid,
        first: i32,
        mut visit: impl FnMut(FdLink) -> ControlFlow<()>,
    ) -> Option<ControlFlow<()>> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let directory = rustix::fs::open(self.path(pid, "fd"), flags, Mode::empty()).ok()?;
        let (mut listing, mut target) = ([MaybeUninit::uninit(); 8 << 10], [0; 64]);
        let mut entries = RawDir::new(&directory, &mut listing);
        while let Some(entry) = entries.next() {
            let entry = entry.ok()?;
            let name = entry.file_name();
            let number = name.to_str().ok().and_then(|name| name.parse().ok());
            let Some(number) = number.filter(|&number| number >= first) else { continue };
            match rustix::fs::readlinkat_raw(&directory, name, &mut target) {
                Ok(length) => {
                    let target = String::from_utf8_lossy(&target[..length]);
                    let target = target.strip_suffix(" (deleted)").unwrap_or(&target);
                    if visit(FdLink { number, target, directory: directory.as_fd(), name }).is_break() {
                        return Some(ControlFlow::Break(()));
                    }
                }
                // Root without CAP_SYS_PTRACE can list the directory and not follow it.
                Err(Errno::ACCESS | Errno::PERM) => return None,
                Err(_) => {}
            }
        }
        Some(ControlFlow::Continue(()))
    }
}

/// The N of `/dev/nvidiaN`.
fn minor_of(link: &str) -> Option<u32> {
    link.strip_prefix("/dev/nvidia")?.parse().ok()
}

fn is_channel(link: &str) -> bool {
    link.strip_prefix("/memfd:") == Some(layout::NAME)
}

/// How many GPU device files this process has open. While the driver starts, a rise is progress.
pub fn own_devices() -> usize {
    PROC.descriptors(std::process::id()).map_or(0, |own| own.devices.len())
}

impl Descriptors {
    /// Whether a pipe runs between the two. Both holding the same end is mere inheritance.
    pub fn is_piped_to(&self, other: &Self) -> bool {
        let meets = |(pipe, ours): (&u64, &Ends)| {
            let theirs = other.pipes.get(pipe).copied().unwrap_or_default();
            ours.read.and(theirs.write).or(ours.write.and(theirs.read)).is_some()
        };
        self.pipes.iter().any(meets)
    }

    fn add(&mut self, number: i32, link: &str, is_for_writing: impl Fn() -> bool) {
        let inode = |kind: &str| link.strip_prefix(kind)?.strip_suffix(']')?.parse::<u64>().ok();
        let (pipe, socket) = (inode("pipe:["), inode("socket:["));
        if let Some(minor) = minor_of(link) {
            self.devices.push((number, minor));
        } else if link == "/dev/dxg" {
            self.dxg = true;
        } else if is_channel(link) {
            self.channels.push(number);
        } else if link.strip_prefix("/memfd:") == ledger::NAME.to_str().ok() {
            self.ledgers.push(number);
        } else if number <= 2 {
            self.streams.extend(pipe.or(socket));
            self.outputs.extend(pipe.filter(|_| number > 0));
        } else if pipe.or(socket).is_some_and(|inode| self.streams.contains(&inode)) {
            // Descriptors are listed in order, so this is a copy of a standard stream.
        } else if let Some(inode) = pipe {
            let ends = self.pipes.entry(inode).or_default();
            *if is_for_writing() { &mut ends.write } else { &mut ends.read } = Some(number);
        } else if let Some(inode) = socket {
            self.sockets.insert(inode, number);
        } else if link.starts_with('/') && !link.starts_with("/dev/nvidia") {
            self.files.push(number);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_numbered_device_files_count() {
        let mut found = Descriptors::default();
        let links =
            ["pipe:[5]", "/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia3", "pipe:[6]", "/tmp/dev/nvidia1"];
        (0..).zip(links).for_each(|(number, link)| found.add(number, link, || true));
        assert_eq!(
            (found.devices, found.pipes),
            (vec![(3, 3)], [(6, Ends { read: None, write: Some(4) })].into())
        );
    }
}
