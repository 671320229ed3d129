//! Why a job cannot be attached, and what to do instead.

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
    #[error("it uses the GPU through none of PyTorch, CuPy and JAX; it will be attached if it starts to")]
    NoFramework,
    #[error("its interpreter would not run the agent's code, as when an audit hook forbids it; {RESTART}")]
    Raised,
    #[error("the agent failed to start ({0}), and the job goes on as before")]
    Agent(Text),
}
