//! Reads and parses single files of `/proc`.
//!
//! `stat` and `status` answer at once. The functions marked as blocking take
//! the target's memory lock, which a process stuck in the driver can hold for ever.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::buffer::spare_capacity;

use super::memory::MAPS_LIMIT;
use crate::monitor::sample::{HostId, Identity, Libraries, Pid};
use crate::monitor::text::Text;

/// Where the control groups that `/proc/<pid>/cgroup` names are mounted.
pub const CONTROL_GROUPS: &str = "/sys/fs/cgroup";

const PF_EXITING: u64 = 0x4;
const PF_FORKNOEXEC: u64 = 0x40;
const PF_KTHREAD: u64 = 0x20_0000;
/// The inode that the kernel gives its first PID namespace.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

const COMMAND_LIMIT: usize = 16 << 10;
const ENVIRONMENT_LIMIT: usize = 1 << 20;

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
    /// The minor page faults of the children that it has waited for.
    pub reaped_faults: u64,
    pub thread_count: u32,
    pub start: u64,
    pub resident_pages: Option<u64>,
    /// A digest of where `exec` put the stack. The address itself stays out of recordings.
    pub image: Option<u32>,
}

/// One process's `stat`. Reading it again costs half of what opening it anew does, and fails once that process has gone.
pub struct StatFile(File);

impl StatFile {
    pub fn read(&self) -> Option<Stat> {
        let mut bytes = [0; 2048];
        let length = self.0.read_at(&mut bytes, 0).ok()?;
        parse_stat(&bytes[..length])
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// The process that this id belongs to: itself, unless it is a thread's.
    pub process: Pid,
    pub uid: u32,
    pub inner_pid: Pid,
    pub ignores_hangup: bool,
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

    /// The same for a file that ends with its first short read, which saves a second. Tables such as `maps` do not.
    pub fn read_record(self, pid: Pid, file: &str, limit: usize) -> io::Result<Vec<u8>> {
        let (file, mut bytes) = (File::open(self.path(pid, file))?, Vec::with_capacity(limit.min(4096)));
        if rustix::io::read(&file, spare_capacity(&mut bytes))? == bytes.capacity() {
            file.take(limit.saturating_sub(bytes.len()) as u64).read_to_end(&mut bytes)?;
        }
        Ok(bytes)
    }

    pub fn pids(self) -> Vec<Pid> {
        numbered(self.0)
    }

    pub fn is_gvisor(self) -> bool {
        // The build that it claims to be, whatever its release.
        const BUILD: &str = "#1 SMP Sun Jan 10 15:06:54 PST 2016";
        let version = std::fs::read_to_string(self.path(".", "version")).unwrap_or_default();
        version.contains(BUILD) || version.contains("gvisor")
    }

    /// `None` without Yama.
    pub fn ptrace_scope(self) -> Option<u8> {
        std::fs::read_to_string(self.path("sys/kernel/yama", "ptrace_scope")).ok()?.trim().parse().ok()
    }

    pub fn in_pid_namespace(self) -> bool {
        std::fs::metadata(self.path("self", "ns/pid"))
            .is_ok_and(|namespace| namespace.ino() != HOST_PID_NAMESPACE)
    }

    pub fn stat(self, pid: Pid) -> Option<Stat> {
        self.open_stat(pid)?.read()
    }

    pub fn open_stat(self, pid: Pid) -> Option<StatFile> {
        File::open(self.path(pid, "stat")).ok().map(StatFile)
    }

    /// `None` once its PID is free or another process's, and always for a process of another host.
    pub fn stat_of(self, process: Identity) -> Option<Stat> {
        (process.host == HostId::Local)
            .then(|| self.stat(process.pid))?
            .filter(|stat| stat.start == process.start)
    }

    pub fn status(self, pid: Pid) -> Option<Status> {
        parse_status(&self.read_record(pid, "status", 64 << 10).ok()?)
    }

    /// The bytes that a process has read and written, on files and pipes of any kind.
    pub fn io_bytes(self, pid: Pid) -> Option<u64> {
        let text = String::from_utf8(self.read_record(pid, "io", 1024).ok()?).ok()?;
        let value =
            |key: &str| text.lines().find_map(|line| line.strip_prefix(key))?.trim().parse::<u64>().ok();
        Some(value("rchar:")?.wrapping_add(value("wchar:")?))
    }

    /// The value after `key` in one thread's `status`.
    pub fn status_line(self, pid: Pid, thread: Pid, key: &str) -> Option<String> {
        let status = self.read(pid, &format!("task/{thread}/status"), 64 << 10).ok()?;
        Some(String::from_utf8_lossy(&status).lines().find_map(|line| line.strip_prefix(key))?.trim().into())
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

    /// Blocking. The arguments, with a zero between them. `None` for a process with none, such as a zombie.
    pub fn arguments(self, pid: Pid) -> Option<String> {
        let bytes = self.read_record(pid, "cmdline", COMMAND_LIMIT).ok()?;
        let is_blank = |character: char| character == '\0' || character.is_whitespace();
        let mut line = String::from_utf8_lossy(&bytes).trim_end_matches(is_blank).to_owned();
        if bytes.len() == COMMAND_LIMIT {
            line.push('…');
        }
        (!line.is_empty()).then_some(line)
    }

    /// Blocking. The first word of the command line.
    pub fn program(self, pid: Pid) -> Option<Text> {
        let line = self.read(pid, "cmdline", 4096).ok()?;
        line.split(|&byte| byte == 0).next().filter(|word| !word.is_empty()).map(Text::from_bytes)
    }

    pub fn cgroups(self, pid: Pid) -> String {
        String::from_utf8_lossy(&self.read_record(pid, "cgroup", 16 << 10).unwrap_or_default()).into_owned()
    }

    pub fn executable(self, pid: Pid) -> Option<Text> {
        let path = std::fs::read_link(self.path(pid, "exe")).ok()?;
        let name = path.file_name()?.as_bytes();
        Some(Text::from_bytes(name.strip_suffix(b" (deleted)").unwrap_or(name)))
    }

    /// Blocking. The variables that the process started with, as far as `wanted` picks them.
    pub fn environment(self, pid: Pid, wanted: impl Fn(&str) -> bool) -> io::Result<BTreeMap<Text, Text>> {
        let bytes = self.read_record(pid, "environ", ENVIRONMENT_LIMIT)?;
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
        reaped_faults: field(11).unwrap_or(0),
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
}
