//! Decides whether a process can be attached, and finds the addresses and threads that it takes.
//!
//! This only reads, and reads images in the job's memory and never their files, so a container or an upgraded
//! library makes no difference.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use itertools::Itertools;
use procfs_core::process::{MMPermissions, MMapPath, MemoryMap};

use super::refusal::Refusal;
use super::table::{FROM_LIBC, FROM_NEWER_PYTHON, FROM_PYTHON};
use super::{Parts, processor};
use crate::monitor::agent::native::SWITCH;
use crate::monitor::proc::memory::{self, Map, Memory, file_name};
use crate::monitor::proc::{Proc, symbols};
use crate::monitor::sample::{Identity, Pid};

/// Before glibc 2.34, threads and `dlopen` had libraries of their own.
const LIBC_NAMES: [&str; 7] =
    ["libc.so", "libc-2.", "libpthread.so", "libpthread-2.", "libdl.so", "libdl-2.", "ld-musl-"];
/// Only CPython exports this, and only from 3.8 on.
const MARK_OF_PYTHON: &str = "Py_RunMain";
/// Only a free-threaded build exports this.
const MARK_OF_NO_GIL: &str = "_Py_DecRefShared";
/// 3.16, as `Py_Version` has it.
const FIRST_UNKNOWN_PYTHON: u64 = 0x0310_0000;

pub struct Target {
    proc: Proc,
    pub process: Identity,
    /// Open for writing. It stays with this program image, whatever becomes of the PID.
    pub memory: File,
    /// The CUDA driver's threads, the idlest first.
    pub threads: Vec<Pid>,
    pub sigreturn: u64,
    pub system_call: u64,
    pub pthread_create: u64,
    /// The addresses of the functions that `payload` calls, in order. One that only newer Pythons have may be 0.
    pub functions: Vec<u64>,
    /// Whether the agent is wanted, and it has a Python for that.
    pub has_python: bool,
    /// `None` unless the native part is wanted and allowed.
    pub dlopen: Option<u64>,
    pub inner_pid: Pid,
    /// Whether its collector counts new objects in the place that `payload` knows.
    pub has_known_collector: bool,
    mappings: Vec<MemoryMap>,
}

impl Target {
    pub fn examine(proc: Proc, process: Identity, parts: Parts) -> Result<Self, Refusal> {
        let pid = process.pid;
        check_state(proc, process)?;
        let refusal = |error: io::Error| match error.kind() {
            ErrorKind::PermissionDenied => not_permitted(proc, pid),
            ErrorKind::NotFound => Refusal::Exiting,
            _ => check_state(proc, process).err().unwrap_or(Refusal::Kernel(error.to_string().into())),
        };
        let allows_native = check_environment(proc, pid).map_err(refusal)??;
        let file = File::options().read(true).write(true).open(proc.path(pid, "mem")).map_err(refusal)?;
        let directory = proc.path(pid, "");
        let mappings = memory::mappings(&directory).map_err(refusal)?;
        let map = Map::new(&mappings);
        let memory = memory::ProcessMemory::open(&directory, &map).map_err(refusal)?;

        // Libraries are loaded downwards, so after the executable this is the order in which the loader looks.
        let images = mappings.windows(3).filter(|next| starts_image(next)).map(|next| next[0].address.0);
        let mut images = images.clone().take(1).chain(images.rev());
        let python = images.find(|&image| symbols::find(&memory, image, MARK_OF_PYTHON).is_some());
        let libc = || mappings.iter().filter(is_of_libc);
        let libc_images = libc().filter(|mapping| mapping.offset == 0).map(|mapping| mapping.address.0);
        if python.into_iter().chain(libc_images).any(|image| !is_for_this_processor(&memory, image)) {
            return Err(Refusal::Emulated);
        }
        let in_python = |name: &str| symbols::find(&memory, python?, name);
        let of_python: Option<Vec<u64>> = FROM_PYTHON.iter().map(|name| in_python(name)).collect();
        let of_python = of_python.filter(|_| parts.agent);
        let (has_python, wants_native) = (of_python.is_some(), parts.native && allows_native);
        if !has_python && !wants_native {
            check_state(proc, process)?;
            return Err(if parts.native {
                Refusal::Forbidden(format!("{SWITCH}=0").into())
            } else {
                Refusal::NotPython
            });
        }
        let of_python = of_python.unwrap_or_else(|| vec![0; FROM_PYTHON.len()]);

        // Pythons before 3.11 do not export their version.
        let version = in_python("Py_Version").and_then(|address| memory.word(address));
        let has_known_collector = version.is_none_or(|version| version < FIRST_UNKNOWN_PYTHON)
            && in_python(MARK_OF_NO_GIL).is_none();

        let in_libc = |name: &str| {
            let mut images = libc().filter(|mapping| mapping.offset == 0);
            images.find_map(|image| symbols::find(&memory, image.address.0, name)).ok_or(Refusal::UnknownLibc)
        };
        let instructions = |bytes: &[u8], is_place: fn(&&MemoryMap) -> bool| {
            let mut code = mappings.iter().filter(is_place).filter(|mapping| is_code(mapping));
            code.find_map(|mapping| search(&file, mapping.address, bytes)).ok_or(Refusal::UnknownLibc)
        };
        let mut functions = FROM_LIBC.iter().map(|name| in_libc(name)).collect::<Result<Vec<u64>, _>>()?;
        functions.extend(of_python.into_iter().chain([in_python(FROM_NEWER_PYTHON).unwrap_or(0)]));
        let sigreturn = instructions(
            processor::SIGRETURN,
            if processor::IS_SIGRETURN_IN_VDSO { is_vdso } else { is_of_libc },
        )?;
        let system_call = instructions(processor::SYSTEM_CALL, is_of_libc)?;
        let (pthread_create, threads) = (in_libc("pthread_create")?, driver_threads(proc, pid)?);
        let target = Self {
            proc,
            process,
            memory: file,
            threads,
            sigreturn,
            system_call,
            pthread_create,
            functions,
            has_python,
            dlopen: in_libc("dlopen").ok().filter(|_| wants_native),
            inner_pid: proc.status(pid).ok_or(Refusal::Exiting)?.inner_pid,
            has_known_collector,
            mappings,
        };
        // Again, to show that all of this was read from the process that was meant.
        target.check_state().map(|()| target)
    }

    pub fn check_state(&self) -> Result<(), Refusal> {
        check_state(self.proc, self.process)
    }

    pub fn still_has(&self, thread: Pid) -> bool {
        is_drivers(&thread_name(self.proc, self.process.pid, thread))
            && self.proc.stat_of(self.process).is_some()
    }

    /// Some calls fail when they are interrupted, so a thread that is seen to be in any but `poll` is left alone.
    pub fn may_be_idle(&self, thread: Pid) -> bool {
        let is_wait = |line: &[u8]| {
            processor::IDLE_CALLS.iter().any(|call| line.starts_with(format!("{call} ").as_bytes()))
        };
        self.proc
            .read(self.process.pid, &format!("task/{thread}/syscall"), 256)
            .map_or(true, |line| is_wait(&line))
    }

    pub fn why_not_seized(&self, thread: Pid) -> Refusal {
        match tracer(self.proc, self.process.pid, thread) {
            Some(tracer) => Refusal::Traced(tracer),
            None => not_permitted(self.proc, self.process.pid),
        }
    }

    pub fn is_writable(&self, range: Range<u64>) -> bool {
        let holds = |mapping: &MemoryMap| mapping.address.0 <= range.start && range.end <= mapping.address.1;
        let writable = MMPermissions::READ | MMPermissions::WRITE;
        self.mappings.iter().any(|mapping| holds(mapping) && mapping.perms.contains(writable))
    }
}

/// Whether the first of these begins a program or a library. A mapped data set has no code in those that follow.
fn starts_image(next: &[MemoryMap]) -> bool {
    let name = file_name(&next[0]).filter(|_| next[0].offset == 0);
    name.is_some() && next.iter().any(|part| file_name(part) == name && is_code(part))
}

fn is_code(mapping: &MemoryMap) -> bool {
    mapping.perms.contains(MMPermissions::EXECUTE)
}

fn is_of_libc(mapping: &&MemoryMap) -> bool {
    file_name(mapping).is_some_and(|name| LIBC_NAMES.iter().any(|start| name.starts_with(start)))
}

fn is_vdso(mapping: &&MemoryMap) -> bool {
    mapping.pathname == MMapPath::Vdso
}

/// An emulator maps another processor's images, whose functions would crash a thread that called them.
fn is_for_this_processor(memory: &impl Memory, image: u64) -> bool {
    const MACHINE_AT: u64 = 18;
    memory.bytes(image + MACHINE_AT, 2) == processor::MACHINE.to_le_bytes()
}

fn search(memory: &File, (first, end): (u64, u64), wanted: &[u8]) -> Option<u64> {
    const STEP: usize = 64 << 10;
    (first..end).step_by(STEP).find_map(|start| {
        let mut bytes = vec![0; (STEP + wanted.len()).min((end - start) as usize)];
        let filled = memory.read_at(&mut bytes, start).ok()?;
        let mut found = memchr::memmem::find_iter(&bytes[..filled], wanted).map(|place| start + place as u64);
        found.find(|address| address.is_multiple_of(processor::ALIGNMENT))
    })
}

fn check_state(proc: Proc, process: Identity) -> Result<(), Refusal> {
    let stat = proc.stat_of(process).filter(|stat| !stat.exiting).ok_or(Refusal::Exiting)?;
    match (tracer(proc, process.pid, process.pid), stat.state) {
        (Some(tracer), _) => Err(Refusal::Traced(tracer)),
        (None, 'T' | 't') => Err(Refusal::Stopped),
        (None, 'Z' | 'X') => Err(Refusal::Exiting),
        _ => Ok(()),
    }
}

/// Whether it allows the native part too.
fn check_environment(proc: Proc, pid: Pid) -> io::Result<Result<bool, Refusal>> {
    const OURS: &str = "VRAMSCOPE_ATTACH";
    const PYTHONS: &str = "PYTHON_DISABLE_REMOTE_DEBUG";
    let variables = proc.environment(pid, |name| [OURS, PYTHONS, SWITCH].contains(&name))?;
    let setting = variables.iter().find_map(|(name, value)| match (&**name, &**value) {
        (OURS, "0") => Some(format!("{OURS}=0")),
        (PYTHONS, value) if !value.is_empty() => Some(PYTHONS.into()),
        _ => None,
    });
    let allows_native = variables.get(&SWITCH.into()).is_none_or(|value| &**value != "0");
    Ok(setting.map_or(Ok(allows_native), |setting| Err(Refusal::Forbidden(setting.into()))))
}

fn thread_name(proc: Proc, pid: Pid, thread: Pid) -> Vec<u8> {
    proc.read(pid, &format!("task/{thread}/comm"), 64).unwrap_or_default()
}

/// `cuda00001400006` waits for ever, and `cuda-EvtHandlr` wakes ten times a second.
fn is_drivers(name: &[u8]) -> bool {
    name.starts_with(b"cuda0") || name.starts_with(b"cuda-Evt")
}

fn driver_threads(proc: Proc, pid: Pid) -> Result<Vec<Pid>, Refusal> {
    let name = |thread| thread_name(proc, pid, thread);
    let threads = proc.threads(pid).into_iter().filter(|&thread| thread != pid && is_drivers(&name(thread)));
    let threads = threads.sorted_by_key(|&thread| !name(thread).starts_with(b"cuda0")).collect_vec();
    let has_shadow_stack = |&thread: &Pid| {
        proc.status_line(pid, thread, "x86_Thread_features:").is_some_and(|line| line.contains("shstk"))
    };
    match &threads[..] {
        [] => Err(Refusal::NoDriverThread),
        found if found.iter().any(has_shadow_stack) => Err(Refusal::ShadowStack),
        _ => Ok(threads),
    }
}

fn tracer(proc: Proc, pid: Pid, thread: Pid) -> Option<Pid> {
    proc.status_line(pid, thread, "TracerPid:")?.parse().ok().filter(|&tracer| tracer != 0)
}

fn not_permitted(proc: Proc, pid: Pid) -> Refusal {
    let user = rustix::process::geteuid();
    let is_own = proc.status(pid).is_some_and(|status| status.uid == user.as_raw());
    match proc.ptrace_scope() {
        Some(3) => Refusal::NobodyMayTrace,
        _ if user.is_root() => Refusal::NeedsCapability,
        _ if !is_own => Refusal::NotYours,
        scope => Refusal::NeedsRoot { by_yama: matches!(scope, Some(1 | 2)) },
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// A proc file system with these files.
    pub fn proc_of(files: &[(&str, &str)]) -> (tempfile::TempDir, Proc) {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            std::fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            std::fs::write(root.path().join(path), text).unwrap();
        }
        let proc = Proc(root.path().to_str().unwrap().to_owned().leak());
        (root, proc)
    }

    #[test]
    fn only_the_drivers_threads_are_taken_and_never_with_a_shadow_stack() {
        let threads = |status| {
            let names = [("7/task/7/comm", "cuda0main"), ("7/task/8/comm", "cuda-EvtHandlr")];
            let more = [
                ("7/task/9/comm", "cuda00001400006"),
                ("7/task/10/comm", "python"),
                ("7/task/9/status", status),
            ];
            driver_threads(proc_of(&[&names[..], &more].concat()).1, 7)
        };
        assert_eq!(threads("x86_Thread_features:\t\nx86_Thread_features_locked:\tshstk\n").unwrap(), [9, 8]);
        assert!(matches!(threads("x86_Thread_features:\tshstk wrss\n"), Err(Refusal::ShadowStack)));
    }

    #[test]
    fn sudo_is_not_advised_where_yama_forbids_everyone() {
        let (_root, proc) = proc_of(&[("sys/kernel/yama/ptrace_scope", "3\n")]);
        assert!(matches!(not_permitted(proc, 7), Refusal::NobodyMayTrace));
    }
}
