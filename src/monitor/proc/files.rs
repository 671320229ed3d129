//! Reads and parses single files of `/proc`.
//!
//! `stat`, `status` and the descriptor links answer at once. The functions marked as blocking take
//! the target's memory lock, which a process stuck in the driver can hold for ever.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{AtFlags, Dir, Mode, OFlags};

use crate::channel::layout;
use crate::monitor::sample::{HostId, Identity, Libraries, Pid};
use crate::monitor::text::Text;

const PF_EXITING: u64 = 0x4;
const PF_FORKNOEXEC: u64 = 0x40;
const PF_KTHREAD: u64 = 0x20_0000;
/// The inode that the kernel gives its first PID namespace.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

const COMMAND_LIMIT: usize = 16 << 10;
const ENVIRONMENT_LIMIT: usize = 1 << 20;
const MAPS_LIMIT: usize = 32 << 20;

/// A proc file system, by the path of its root. Tests make small ones of their own.
#[derive(Clone, Copy, Debug, Default)]
pub struct Proc(pub &'static str);

/// This host's.
pub const PROC: Proc = Proc("/proc");

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stat {
    pub name: Text,
    pub state: char,
    pub parent: Pid,
    pub group: Pid,
    pub session: Pid,
    pub forked: bool,
    pub exiting: bool,
    pub kernel_thread: bool,
    pub cpu_ticks: u64,
    pub thread_count: u32,
    pub start: u64,
    pub resident_pages: Option<u64>,
    /// A digest of where `exec` put the stack. The address itself stays out of recordings.
    pub image: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// The process that this id belongs to: itself, unless it is a thread's.
    pub process: Pid,
    pub uid: u32,
    pub inner_pid: Pid,
    pub ignores_hangup: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Descriptors {
    /// Each descriptor on a `/dev/nvidiaN`, with its N.
    pub devices: Vec<(i32, u32)>,
    pub dxg: bool,
    /// Descriptors whose link reads like a channel's. That proves nothing yet.
    pub channels: Vec<i32>,
    /// For each pipe beyond standard input and output, by inode, the ends that are held.
    pub pipes: BTreeMap<u64, Ends>,
    /// A descriptor for each socket beyond standard input and output, by inode.
    pub sockets: BTreeMap<u64, i32>,
    /// The inodes of the pipes and sockets that are its standard input, output and error.
    pub streams: Vec<u64>,
    /// Descriptors beyond standard input and output on other files. Some may be named pipes.
    pub files: Vec<i32>,
}

/// A descriptor for each end of a pipe that a process holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ends {
    pub read: Option<i32>,
    pub write: Option<i32>,
}

impl Proc {
    pub fn path(self, directory: impl std::fmt::Display, file: &str) -> String {
        format!("{}/{directory}/{file}", self.0)
    }

    pub fn read(self, pid: Pid, file: &str, limit: usize) -> io::Result<Vec<u8>> {
        // These files report no size, so a buffer that is large from the start saves several reads.
        let mut bytes = Vec::with_capacity(limit.min(4096));
        File::open(self.path(pid, file))?.take(limit as u64).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    pub fn pids(self) -> Vec<Pid> {
        numbered(self.0)
    }

    pub fn in_pid_namespace(self) -> bool {
        std::fs::metadata(self.path("self", "ns/pid"))
            .is_ok_and(|namespace| namespace.ino() != HOST_PID_NAMESPACE)
    }

    pub fn stat(self, pid: Pid) -> Option<Stat> {
        parse_stat(&self.read(pid, "stat", 4096).ok()?)
    }

    /// `None` once its PID is free or another process's, and always for a process of another host.
    pub fn stat_of(self, process: Identity) -> Option<Stat> {
        (process.host == HostId::Local)
            .then(|| self.stat(process.pid))?
            .filter(|stat| stat.start == process.start)
    }

    pub fn status(self, pid: Pid) -> Option<Status> {
        parse_status(&self.read(pid, "status", 64 << 10).ok()?)
    }

    /// A number that changes when the process opens or closes a file. Constant before Linux 6.2.
    pub fn descriptor_count(self, pid: Pid) -> u64 {
        std::fs::metadata(self.path(pid, "fd")).map_or(0, |directory| directory.len())
    }

    /// `None` when the process is gone or is not ours to inspect.
    pub fn descriptors(self, pid: Pid) -> Option<Descriptors> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let directory = rustix::fs::open(self.path(pid, "fd"), flags, Mode::empty()).ok()?;
        let mut found = Descriptors::default();
        let mut link = [0; 64];
        for entry in Dir::read_from(&directory).ok()? {
            let entry = entry.ok()?;
            let Some(number) = entry.file_name().to_str().ok().and_then(|name| name.parse().ok()) else {
                continue;
            };
            match rustix::fs::readlinkat_raw(&directory, entry.file_name(), &mut link) {
                Ok(length) => found.add(number, &String::from_utf8_lossy(&link[..length]), || {
                    // A link's own mode is that in which the file was opened.
                    let link = rustix::fs::statat(&directory, entry.file_name(), AtFlags::SYMLINK_NOFOLLOW);
                    link.is_ok_and(|link| Mode::from_raw_mode(link.st_mode).contains(Mode::WUSR))
                }),
                // Root without CAP_SYS_PTRACE can list the directory and not follow it.
                Err(rustix::io::Errno::ACCESS | rustix::io::Errno::PERM) => return None,
                Err(_) => {}
            }
        }
        Some(found)
    }

    pub fn threads(self, pid: Pid) -> Vec<Pid> {
        numbered(&self.path(pid, "task"))
    }

    /// One small file, such as `comm`, for each of a process's threads.
    pub fn of_threads(self, pid: Pid, file: &str) -> impl Iterator<Item = Text> {
        self.threads(pid).into_iter().map(move |thread| {
            Text::from_bytes(
                self.read(pid, &format!("task/{thread}/{file}"), 128).unwrap_or_default().trim_ascii(),
            )
        })
    }

    /// Blocking. `None` for a process with no command line, such as a zombie.
    pub fn command(self, pid: Pid) -> Option<Text> {
        let bytes = self.read(pid, "cmdline", COMMAND_LIMIT).ok()?;
        let mut line = String::from_utf8_lossy(&bytes).replace('\0', " ").trim_end().to_owned();
        if bytes.len() == COMMAND_LIMIT {
            line.push('…');
        }
        (!line.is_empty()).then(|| line.into())
    }

    /// Blocking. The first word of the command line.
    pub fn program(self, pid: Pid) -> Option<Text> {
        let line = self.read(pid, "cmdline", 4096).ok()?;
        line.split(|&byte| byte == 0).next().filter(|word| !word.is_empty()).map(Text::from_bytes)
    }

    pub fn cgroups(self, pid: Pid) -> String {
        String::from_utf8_lossy(&self.read(pid, "cgroup", 16 << 10).unwrap_or_default()).into_owned()
    }

    pub fn executable(self, pid: Pid) -> Option<Text> {
        let path = std::fs::read_link(self.path(pid, "exe")).ok()?;
        let name = path.file_name()?.as_bytes();
        Some(Text::from_bytes(name.strip_suffix(b" (deleted)").unwrap_or(name)))
    }

    /// Blocking. The variables that the process started with, as far as `wanted` picks them.
    pub fn environment(self, pid: Pid, wanted: impl Fn(&str) -> bool) -> io::Result<BTreeMap<Text, Text>> {
        let bytes = self.read(pid, "environ", ENVIRONMENT_LIMIT)?;
        let text = String::from_utf8_lossy(&bytes);
        let pairs = text.split('\0').filter_map(|pair| pair.split_once('='));
        Ok(pairs.filter(|(name, _)| wanted(name)).map(|(name, value)| (name.into(), value.into())).collect())
    }

    /// Blocking.
    pub fn libraries(self, pid: Pid) -> Option<Libraries> {
        let bytes = self.read(pid, "maps", MAPS_LIMIT).ok()?;
        let maps = String::from_utf8_lossy(&bytes);
        let is_cuda = |thread: &Pid| {
            let name = self.read(pid, &format!("task/{thread}/comm"), 64).unwrap_or_default();
            name.starts_with(b"cuda-Evt") || name.starts_with(b"cuda0")
        };
        Some(Libraries {
            cuda: maps.contains("/libcuda.so"),
            nvml: maps.contains("/libnvidia-ml.so"),
            torch: maps.contains("/libtorch"),
            cuda_threads: self.threads(pid).iter().filter(|&&id| id != pid).any(is_cuda),
        })
    }
}

fn numbered(directory: &str) -> Vec<Pid> {
    let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// Asks the kernel directly, which `hidepid` does not affect.
pub fn exists(pid: Pid) -> bool {
    let pid = i32::try_from(pid).ok().and_then(rustix::process::Pid::from_raw);
    pid.is_some_and(|pid| rustix::process::getpriority_process(Some(pid)) != Err(rustix::io::Errno::SRCH))
}

pub(crate) fn parse_stat(bytes: &[u8]) -> Option<Stat> {
    // The name may hold anything, parentheses too, so it ends at the last one.
    let open = bytes.iter().position(|&byte| byte == b'(')?;
    let close = bytes.iter().rposition(|&byte| byte == b')')?;
    let fields: Vec<&str> = str::from_utf8(&bytes[close + 1..]).ok()?.split_ascii_whitespace().collect();
    // Numbered as in proc(5).
    let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
    let id = |number: usize| field(number).and_then(|id| Pid::try_from(id).ok()).unwrap_or(0);
    let flags = field(9)?;
    Some(Stat {
        name: Text::from_bytes(bytes.get(open + 1..close)?),
        state: fields.first()?.chars().next()?,
        parent: id(4),
        group: id(5),
        session: id(6),
        forked: flags & PF_FORKNOEXEC != 0,
        exiting: flags & PF_EXITING != 0,
        kernel_thread: flags & PF_KTHREAD != 0,
        cpu_ticks: field(14)?.saturating_add(field(15)?),
        thread_count: id(20),
        start: field(22)?,
        resident_pages: field(24),
        image: field(28).filter(|&stack| stack != 0).map(|stack| crc32fast::hash(&stack.to_le_bytes())),
    })
}

pub(crate) fn parse_status(bytes: &[u8]) -> Option<Status> {
    let text = String::from_utf8_lossy(bytes);
    let values =
        |key: &str| Some(text.lines().find_map(|line| line.strip_prefix(key))?.split_ascii_whitespace());
    let process = values("Tgid:")?.next()?.parse().ok()?;
    Some(Status {
        process,
        uid: values("Uid:")?.next()?.parse().ok()?,
        inner_pid: values("NStgid:").and_then(|ids| ids.last()?.parse().ok()).unwrap_or(process),
        ignores_hangup: (values("SigIgn:").and_then(|mut mask| u64::from_str_radix(mask.next()?, 16).ok()))
            .is_some_and(|mask| mask & 1 != 0),
    })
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
        let link = link.strip_suffix(" (deleted)").unwrap_or(link);
        let inode = |kind: &str| link.strip_prefix(kind)?.strip_suffix(']')?.parse::<u64>().ok();
        let (pipe, socket) = (inode("pipe:["), inode("socket:["));
        if let Some(minor) = link.strip_prefix("/dev/nvidia").and_then(|minor| minor.parse().ok()) {
            self.devices.push((number, minor));
        } else if link == "/dev/dxg" {
            self.dxg = true;
        } else if link.strip_prefix("/memfd:") == Some(layout::NAME) {
            self.channels.push(number);
        } else if number <= 2 {
            self.streams.extend(pipe.or(socket));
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
    fn a_name_cannot_forge_the_fields_after_it() {
        let line = b"7 (a) Z 1 \xff\n) S 3 4 5 0 -1 4194368 0 0 0 0 10 20 0 0 20 0 2 0 999 1 2 3 4 5 1234 0";
        let stat = parse_stat(line).unwrap();
        assert_eq!((&*stat.name, stat.state, stat.parent), ("a) Z 1 \u{fffd}\\n", 'S', 3));
        assert_eq!((stat.forked, stat.cpu_ticks, stat.thread_count, stat.start), (true, 30, 2, 999));
    }

    #[test]
    fn status_gives_the_innermost_pid() {
        let status = parse_status(b"Name:\tx\nTgid:\t40\nUid:\t1000\t0\t0\t0\nNStgid:\t40\t2\n").unwrap();
        assert_eq!(status, Status { process: 40, uid: 1000, inner_pid: 2, ignores_hangup: false });
    }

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
