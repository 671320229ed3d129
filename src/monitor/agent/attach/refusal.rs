//! Why a job cannot be attached, and what to do instead.

use super::limits::Shortage;
use crate::monitor::sample::Pid;
use crate::monitor::text::Text;

const RESTART: &str = "restart it with `vramscope run -- COMMAND`";

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[cfg(not(target_arch = "x86_64"))]
    #[error("a running job can be attached only on x86-64; {RESTART}")]
    Architecture,
    #[error("it has exited or is exiting, and its memory is on its way back")]
    Exiting,
    #[error("it is stopped; resume it with `fg` or `kill -CONT {0}`, and attach it then")]
    Stopped(Pid),
    #[error("process {0} is tracing it; end that debugger or tracer, and attach it then")]
    Traced(Pid),
    #[error(
        "permission to trace it is denied{}; run `sudo $(command -v vramscope) attach {pid}`, after which its owner \
         needs no sudo",
        if *by_yama { " by Yama's ptrace_scope" } else { "" }
    )]
    NeedsRoot { pid: Pid, by_yama: bool },
    #[error(
        "permission to trace it is denied even to root, as in a container without SYS_PTRACE; attach it from the \
         host, or {RESTART}"
    )]
    NeedsCapability,
    #[error("Yama's ptrace_scope is 3, so nobody may trace a process until the next boot; {RESTART}")]
    NobodyMayTrace,
    #[error("it forbids that with {0}; restart it without that setting, or ask whoever set it")]
    Forbidden(Text),
    #[error(
        "it is not CPython 3.8 or later; a C, C++ or Rust program can report by allocating through libvramscope"
    )]
    NotPython,
    #[error("its C library is not recognised; {RESTART}")]
    UnknownLibc,
    #[error("it runs with a shadow stack, under which a borrowed thread would crash it; {RESTART}")]
    ShadowStack,
    #[error("it runs under gVisor or a like sandbox, where no thread is safe to borrow; {RESTART}")]
    Sandbox,
    #[error(
        "its limits allow only {0}, so a thread could not be started in it safely; raise that limit, as with prlimit, \
         and attach it then"
    )]
    NearLimit(Shortage),
    #[error(
        "its seccomp filter forbids the system call {0}, which the agent needs, and could kill it for that; restart \
         it with that call allowed"
    )]
    Seccomp(&'static str),
    #[error(
        "it has a seccomp filter that could kill it for one of the agent's system calls, and only root outside any \
         container can check that; there, run `sudo $(command -v vramscope) attach {0}`"
    )]
    UnknownSeccomp(Pid),
    #[error(
        "it has no thread of the CUDA driver, and no other is safe to borrow; attach it once it has started CUDA, or \
         {RESTART}"
    )]
    NoDriverThread,
    #[error("no thread of its CUDA driver was idle, so none is safe to borrow; try again, or {RESTART}")]
    NoIdleThread,
    #[error(
        "a thread could not be started in it ({0}), and it goes on as before; check its limits on memory and threads, \
         or {RESTART}"
    )]
    Kernel(std::io::Error),
    #[error(
        "its interpreter is held by one long C call, and the agent will start when that ends; look again then"
    )]
    Busy,
    #[error("it uses the GPU through none of PyTorch, CuPy and JAX, and the agent follows only those")]
    NoFramework,
    #[error("its interpreter would not run the agent's code, as when an audit hook forbids it; {RESTART}")]
    Raised,
    #[error("the agent failed to start ({0}), and the job goes on as before")]
    Agent(Text),
}

impl Refusal {
    /// Whether its remedy is a restart under `vramscope run`.
    pub fn advises_run(&self) -> bool {
        match self {
            #[cfg(not(target_arch = "x86_64"))]
            Self::Architecture => true,
            Self::NeedsCapability
            | Self::NobodyMayTrace
            | Self::UnknownLibc
            | Self::ShadowStack
            | Self::Sandbox
            | Self::NoDriverThread
            | Self::NoIdleThread
            | Self::Kernel(_)
            | Self::Raised => true,
            _ => false,
        }
    }
}
