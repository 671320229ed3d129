//! Finds out whether a seccomp filter would kill a job for a system call that the agent makes.
//!
//! A child of ours makes the calls under the same filter. It also has a filter of our own, which fails every call.
//! The kernel takes the harshest answer, so no call is carried out, and yet one that is fatal kills the child.
#![allow(unsafe_code)]

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};

use libc::sock_filter;

use crate::monitor::proc::PROC;

/// The error that our own filter gives, and the kernel never does.
const ALLOWED: i32 = 4000;
const WRITABLE: i32 = libc::PROT_READ | libc::PROT_WRITE;
const PRIVATE: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
/// What the C library passes to `clone` for a thread.
const NEW_THREAD: i32 = 0x3d_0f00;

struct Call {
    name: &'static str,
    number: libc::c_long,
    /// Those that filters are known to look at.
    arguments: [i32; 4],
    /// If it merely failed, that too would harm the job.
    must_succeed: bool,
}

macro_rules! call {
    ($number:ident $(, $place:literal = $value:expr)*) => {{
        #[allow(unused_mut)]
        let mut arguments = [0; 4];
        $(arguments[$place] = $value;)*
        let name = stringify!($number).split_at("SYS_".len()).1;
        Call { name, number: libc::$number, arguments, must_succeed: false }
    }};
}

/// Those of the borrowed thread, of the thread that loads the agent, of the agent and of the native part.
const CALLS: &[Call] = &[
    Call { must_succeed: true, ..call!(SYS_rt_sigreturn) },
    Call { must_succeed: true, ..call!(SYS_exit) },
    Call { must_succeed: true, ..call!(SYS_futex, 1 = libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG) },
    #[cfg(target_arch = "x86_64")]
    Call { must_succeed: true, ..call!(SYS_poll) },
    #[cfg(target_arch = "aarch64")]
    Call { must_succeed: true, ..call!(SYS_ppoll) },
    call!(SYS_mmap, 2 = WRITABLE, 3 = PRIVATE),
    call!(SYS_mmap, 2 = libc::PROT_NONE, 3 = PRIVATE | libc::MAP_STACK),
    call!(SYS_mmap, 2 = WRITABLE, 3 = libc::MAP_SHARED),
    call!(SYS_mmap, 2 = libc::PROT_READ | libc::PROT_EXEC, 3 = libc::MAP_PRIVATE | libc::MAP_FIXED),
    call!(SYS_mmap, 2 = WRITABLE | libc::PROT_EXEC, 3 = PRIVATE),
    call!(SYS_mprotect, 2 = WRITABLE),
    call!(SYS_mprotect, 2 = libc::PROT_READ | libc::PROT_EXEC),
    call!(SYS_munmap),
    call!(SYS_mremap),
    call!(SYS_madvise, 2 = libc::MADV_DONTNEED),
    call!(SYS_madvise, 2 = libc::MADV_DONTFORK),
    call!(SYS_brk),
    call!(SYS_clone, 0 = NEW_THREAD),
    call!(SYS_clone3),
    call!(SYS_rseq),
    call!(SYS_set_robust_list),
    call!(SYS_rt_sigprocmask),
    call!(SYS_rt_sigprocmask, 0 = -1),
    call!(SYS_prctl, 0 = libc::PR_SET_NAME),
    call!(SYS_prlimit64),
    call!(SYS_sched_getaffinity),
    call!(SYS_sched_yield),
    call!(SYS_nanosleep),
    call!(SYS_clock_nanosleep),
    call!(SYS_clock_gettime),
    call!(SYS_getpid),
    call!(SYS_gettid),
    call!(SYS_getuid),
    call!(SYS_geteuid),
    call!(SYS_uname),
    call!(SYS_getcwd),
    call!(SYS_memfd_create, 1 = (libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING) as i32),
    call!(SYS_memfd_create, 1 = libc::MFD_CLOEXEC as i32),
    call!(SYS_pipe2, 1 = libc::O_CLOEXEC | libc::O_NONBLOCK),
    call!(SYS_fchmod),
    call!(SYS_ftruncate),
    call!(SYS_fcntl, 1 = libc::F_ADD_SEALS),
    call!(SYS_fcntl, 1 = libc::F_DUPFD_CLOEXEC),
    call!(SYS_flock, 1 = libc::LOCK_SH | libc::LOCK_NB),
    call!(SYS_openat, 2 = libc::O_RDONLY | libc::O_CLOEXEC),
    call!(SYS_openat, 2 = libc::O_WRONLY | libc::O_CREAT | libc::O_EXCL | libc::O_CLOEXEC),
    call!(SYS_close),
    call!(SYS_read),
    call!(SYS_pread64),
    call!(SYS_write),
    call!(SYS_pwrite64),
    call!(SYS_getrandom),
    call!(SYS_lseek),
    call!(SYS_fstat),
    call!(SYS_newfstatat),
    call!(SYS_getdents64),
    #[cfg(target_arch = "x86_64")]
    call!(SYS_stat),
    #[cfg(target_arch = "x86_64")]
    call!(SYS_lstat),
    // These are for the reports of errors, and for sharing.
    call!(SYS_clone, 0 = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_FILES),
    call!(SYS_wait4),
    call!(SYS_rt_sigaction),
    call!(SYS_tgkill),
    call!(SYS_ioctl),
    #[cfg(target_arch = "x86_64")]
    call!(SYS_access),
    #[cfg(target_arch = "x86_64")]
    call!(SYS_readlink),
    #[cfg(target_arch = "x86_64")]
    call!(SYS_mkdir),
    #[cfg(target_arch = "x86_64")]
    call!(SYS_rename),
    #[cfg(target_arch = "x86_64")]
    call!(SYS_unlink),
    #[cfg(target_arch = "aarch64")]
    call!(SYS_faccessat),
    #[cfg(target_arch = "aarch64")]
    call!(SYS_readlinkat),
    #[cfg(target_arch = "aarch64")]
    call!(SYS_mkdirat),
    #[cfg(target_arch = "aarch64")]
    call!(SYS_renameat),
    #[cfg(target_arch = "aarch64")]
    call!(SYS_unlinkat),
];

/// A number that rises with each filter that this process gains, and is 0 with none. `native/sys.rs` has the same.
pub fn own_state() -> u64 {
    let pid = std::process::id();
    ["Seccomp:", "Seccomp_filters:"]
        .iter()
        .filter_map(|key| PROC.status_line(pid, pid, key)?.parse::<u64>().ok())
        .sum()
}

/// The name of a call that is not safe under `filter`, or under the filters that this process has itself.
///
/// It is an error if the calls could not be tried.
pub fn unsafe_call(filter: Option<&[sock_filter]>) -> io::Result<Option<&'static str>> {
    let size = size_of::<AtomicUsize>();
    let shared = libc::MAP_SHARED | libc::MAP_ANONYMOUS;
    // SAFETY: the mapping is new, zeroed and aligned, and is unmapped only after its last use. The child makes
    // nothing but system calls, as the fork of a process with threads must.
    let begun = unsafe {
        let mapping = libc::mmap(std::ptr::null_mut(), size, WRITABLE, shared, -1, 0);
        if mapping == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let begun = AtomicUsize::from_ptr(mapping.cast());
        match libc::fork() {
            0 => {
                try_calls(filter, begun);
                libc::_exit(0)
            }
            -1 => {}
            child => {
                let is_interrupted = || io::Error::last_os_error().kind() == io::ErrorKind::Interrupted;
                while libc::waitpid(child, std::ptr::null_mut(), 0) == -1 && is_interrupted() {}
            }
        }
        let begun = begun.load(Ordering::SeqCst);
        libc::munmap(mapping, size);
        begun
    };
    let last = begun.checked_sub(1).ok_or(io::ErrorKind::Unsupported)?;
    Ok(CALLS.get(last).map(|call| call.name))
}

/// Counts the calls as it begins them, and one more at the end.
///
/// # Safety
/// The calling process can do nothing afterwards but exit.
unsafe fn try_calls(filter: Option<&[sock_filter]>, begun: &AtomicUsize) {
    let step = |code: u32, k: u32, jt: u8| sock_filter { code: code as u16, jt, jf: 0, k };
    let fail_all = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, libc::SYS_exit_group as u32, 2),
        step(libc::BPF_JMP | libc::BPF_JEQ, libc::SYS_prctl as u32, 1),
        step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | ALLOWED as u32, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let install = |steps: &[sock_filter]| {
        let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_ptr().cast_mut() };
        // SAFETY: the kernel only reads the program, which has the length that it is told.
        unsafe {
            libc::prctl(
                libc::PR_SET_SECCOMP,
                libc::c_ulong::from(libc::SECCOMP_MODE_FILTER),
                &raw const program,
            ) == 0
        }
    };
    let no_core = rustix::process::Rlimit { current: Some(0), maximum: Some(0) };
    let _ = rustix::process::setrlimit(rustix::process::Resource::Core, no_core);
    let _ = rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable);
    // Of two errors, that of the later filter is returned.
    if rustix::thread::set_no_new_privs(true).is_err() || !install(&fail_all) || !filter.is_none_or(install) {
        return;
    }
    for call in CALLS {
        begun.fetch_add(1, Ordering::SeqCst);
        let [a, b, c, d] = call.arguments.map(libc::c_long::from);
        // SAFETY: `fail_all` keeps the kernel from carrying it out, except for `prctl`, which is given no name to set.
        let result = unsafe { libc::syscall(call.number, a, b, c, d, 0, 0) };
        if call.must_succeed && (result, io::Error::last_os_error().raw_os_error()) != (-1, Some(ALLOWED)) {
            return;
        }
    }
    begun.fetch_add(1, Ordering::SeqCst);
}
