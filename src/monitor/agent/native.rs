//! The native part, embedded, and the settings that `run` and `attach` give it. Its source is in `native/`.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use rustix::fs::OFlags;

use super::seccomp;
use crate::monitor::channel::ledger::Ledger;
use crate::monitor::proc::PROC;
use crate::monitor::sample::Process;

/// Empty on a processor that has no native part.
pub const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libvramscope_native.so"));
/// Its place in the agent's package.
pub const PATH: &str = "vramscope/libvramscope_native.so";
pub const SWITCH: &str = "VRAMSCOPE_NATIVE";
/// The driver loads the library that this names as it starts, so a process that uses no CUDA pays nothing.
const INJECTION: &str = "CUDA_INJECTION64_PATH";

/// Why a job under `run` would get the native part only if its Python agent loads it.
#[derive(Debug, thiserror::Error)]
pub enum NotInjected {
    #[error("{SWITCH}=0 turns that off")]
    Off,
    #[error("there is none for this processor")]
    Processor,
    #[error("{INJECTION} is taken, as by a profiler")]
    Taken,
    #[error("Nsight Compute would not start beside it")]
    NsightCompute,
    #[error("PyTorch's on-demand profiler would not start beside it")]
    Kineto,
}

#[derive(Debug, thiserror::Error)]
pub enum NotSharing {
    #[error("it has no native part; restart it with `vramscope run --share -- COMMAND`")]
    NoLedger,
    #[error(
        "it cannot run this vramscope, as from inside a container or as another user; attach it with one that it can run"
    )]
    NoProgram,
}

/// `text` is the command, with the shell scripts that it names.
pub fn check_injectable(text: &str) -> Result<(), NotInjected> {
    let mut words = text.split(|letter: char| letter.is_whitespace() || "/;&|\"'(`=".contains(letter));
    let is_under_ncu =
        std::env::vars_os().any(|(name, _)| name.as_encoded_bytes().starts_with(b"NV_COMPUTE_PROFILER_"));
    let set = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    match set(INJECTION) {
        _ if set(SWITCH).is_some_and(|value| value == "0") => Err(NotInjected::Off),
        _ if LIBRARY.is_empty() => Err(NotInjected::Processor),
        Some(taken) if !Path::new(&taken).ends_with(PATH) => Err(NotInjected::Taken),
        _ if is_under_ncu || words.any(|word| ["ncu", "nv-nsight-cu-cli"].contains(&word)) => {
            Err(NotInjected::NsightCompute)
        }
        _ if set("KINETO_USE_DAEMON").is_some() => Err(NotInjected::Kineto),
        _ => Ok(()),
    }
}

/// The variables for a job whose agent is unpacked in `directory`. Its children inherit them.
pub fn variables(
    directory: &Path,
    is_injected: bool,
    share: Option<Duration>,
) -> Vec<(&'static str, OsString)> {
    let mut variables = vec![("VRAMSCOPE_FILTERS", seccomp::own_state().to_string().into())];
    variables.extend(std::env::current_exe().map(|path| ("VRAMSCOPE_PROGRAM", path.into())));
    variables.extend(share.map(|wait| ("VRAMSCOPE_SHARE_MS", wait.as_millis().to_string().into())));
    variables.extend(is_injected.then(|| (INJECTION, directory.join(PATH).into())));
    variables
}

/// Tells a running job's native part where this executable is, and has it share. It fails only if that was wanted.
pub fn set_up(job: &Process, share: Option<Duration>) -> Result<(), NotSharing> {
    let descriptors = PROC.descriptors(job.pid).unwrap_or_default();
    let ledger = Ledger::among(job, &descriptors.ledgers, OFlags::RDWR)
        .filter(|_| PROC.stat_of(job.identity()).is_some());
    let Some(ledger) = ledger else { return share.map_or(Ok(()), |_| Err(NotSharing::NoLedger)) };
    // One that has it from `run` may be using it at this moment.
    let has_program = ledger.has_program()
        || std::env::current_exe().is_ok_and(|path| {
            can_run(job, &path) && ledger.set_program(path.as_os_str().as_encoded_bytes()).is_ok()
        });
    match share {
        Some(_) if !has_program => Err(NotSharing::NoProgram),
        Some(wait) => ledger.start_sharing(wait).map_err(|_| NotSharing::NoLedger),
        None => Ok(()),
    }
}

/// Whether the job finds this very file at that path, and its user may get there.
fn can_run(job: &Process, program: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let is_open = |path: &Path| path.metadata().is_ok_and(|it| it.uid() == job.uid || it.mode() & 0o011 != 0);
    let inside = Path::new(&PROC.path(job.pid, "root")).join(program.strip_prefix("/").unwrap_or(program));
    identity(&inside).is_some_and(|it| Some(it) == identity(program))
        && (job.uid == 0 || program.ancestors().all(is_open))
}
