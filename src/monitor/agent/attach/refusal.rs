//! Why a job cannot be attached, and what to do instead.

use serde::{Deserialize, Serialize};

use super::limits::Shortage;
use crate::monitor::advice::{Advice, Program::*};
use crate::monitor::sample::Pid;
use crate::monitor::text::Text;

const RESTART: &str = "restart it with `vramscope run -- COMMAND`";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("a running job can be attached only on x86-64 and aarch64; {RESTART}")]
    Architecture,
    #[error("it has exited or is exiting, and its memory is on its way back")]
    Exiting,
    #[error("it is stopped")]
    Stopped,
    #[error("process {0} is tracing it; end that debugger or tracer, and attach it then")]
    Traced(Pid),
    #[error("permission to trace it is denied{}", if *by_yama { " by Yama's ptrace_scope" } else { "" })]
    NeedsRoot { by_yama: bool },
    #[error("it belongs to another user, so permission to trace it is denied")]
    NotYours,
    #[error(
        "permission to trace it is denied even to root, as in a container without SYS_PTRACE; attach it from the \
         host, or {RESTART}"
    )]
    NeedsCapability,
    #[error("Yama's ptrace_scope is 3, so nobody may trace a process until the next boot; {RESTART}")]
    NobodyMayTrace,
    #[error("it forbids that with {0}; restart it without that setting, or ask whoever set it")]
    Forbidden(Text),
    #[error("it has the native part already, and is not CPython 3.8 or later, which the agent needs")]
    NotPython,
    #[error("its Python is built for another processor, and runs in an emulator; {RESTART}")]
    Emulated,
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
    Seccomp(Text),
    #[error(
        "it has a seccomp filter that could kill it for one of the agent's system calls, and only root outside any \
         container can check that"
    )]
    UnknownSeccomp,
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
    Kernel(Text),
    #[error(
        "its interpreter is held by one long C call, and the agent will start when that ends; look again then"
    )]
    Busy,
    #[error(
        "it uses none of PyTorch, CuPy and JAX, and the native part did not start in it, as where code may not be loaded \
         from memory; {RESTART}"
    )]
    NoNativePart,
    #[error("its interpreter would not run the agent's code, as when an audit hook forbids it; {RESTART}")]
    Raised,
    #[error("the agent failed to start ({0}), and the job goes on as before")]
    Agent(Text),
    #[error(
        "no channel has appeared, as when a job has closed the one it had; keep it from closing descriptors that it did \
         not open, and restart it"
    )]
    NoChannel,
    #[error("its agent runs, but has no figures: {0}")]
    NoFigures(Text),
}

impl Refusal {
    /// Its text, and any remedy that names these jobs in a command.
    pub fn advice(&self, pids: &[Pid]) -> Advice {
        let sudo = SudoVramscope.run("attach", pids);
        let remedy = match self {
            Self::Stopped => {
                advice!["; resume it with `fg` or ", Kill.run("-CONT", pids), ", and attach it then"]
            }
            Self::NeedsRoot { by_yama: true } => {
                advice![format!("; {RESTART}, which needs no root; or with root's rights, run "), sudo]
            }
            Self::NeedsRoot { .. } => advice!["; run ", sudo, ", after which its owner needs no sudo"],
            Self::NotYours => advice!["; ask them, or with root's rights run ", sudo],
            Self::UnknownSeccomp => advice!["; there, run ", sudo],
            _ => Advice::default(),
        };
        advice![self.to_string(), remedy]
    }

    /// Whether its remedy is a restart under `vramscope run`.
    pub fn advises_run(&self) -> bool {
        use Refusal::*;
        matches!(
            self,
            Architecture
                | NeedsCapability
                | NobodyMayTrace
                | Emulated
                | UnknownLibc
                | ShadowStack
                | Sandbox
                | NoDriverThread
                | NoIdleThread
                | NoNativePart
                | Kernel(_)
                | Raised
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn under_yama_the_way_that_needs_no_root_comes_first() {
        let advice = Refusal::NeedsRoot { by_yama: true }.advice(&[7]).to_string();
        assert!(advice.find("vramscope run").unwrap() < advice.find("sudo").unwrap(), "{advice}");
    }
}
