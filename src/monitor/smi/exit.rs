//! The ways for a run to end early, with nvidia-smi's exit codes, and its words where scripts look for them.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use super::value::Gap;
use crate::monitor::nvml::NvmlError;
use crate::monitor::text::Text;

pub const USAGE: u8 = 2;
pub const OTHER: u8 = 255;
const UNAVAILABLE: u8 = 3;

#[derive(Debug)]
pub struct Exit {
    code: u8,
    /// nvidia-smi's own words. It writes them to standard output, so scripts look for them there.
    theirs: String,
    /// Our words, for standard error.
    ours: Option<String>,
    /// Whether the real nvidia-smi may know what to do with the command line.
    pub is_for_real: bool,
}

impl Exit {
    pub fn theirs(code: u8, words: impl Into<String>) -> Self {
        Self { code, theirs: words.into(), ours: None, is_for_real: false }
    }

    pub fn ours(code: u8, words: impl Display) -> Self {
        Self { code, theirs: String::new(), ours: Some(words.to_string()), is_for_real: false }
    }

    /// The end of the run only if there is no real nvidia-smi to hand the line to.
    pub fn unless_real(self) -> Self {
        Self { is_for_real: true, ..self }
    }

    pub fn lacking(what: impl Display) -> Self {
        let words =
            format!("{what} is not supported here, and there is no real nvidia-smi on PATH to hand it to");
        Self::ours(UNAVAILABLE, words).unless_real()
    }

    pub fn setting(word: &str, is_certain: bool, real: Option<&Path>) -> Self {
        let changes = if is_certain { "changes" } else { "may change" };
        let path = real.map(|path| format!(": {}", Text::from_os(path))).unwrap_or_default();
        let words = "a GPU's settings, which vramscope never does. Use the real nvidia-smi for it";
        Self::ours(UNAVAILABLE, format!("`{word}` {changes} {words}{path}"))
    }

    pub fn unstarted(real: &Path, error: &io::Error) -> Self {
        Self::ours(
            OTHER,
            format!("this needs the real nvidia-smi, and {} cannot be run: {error}", Text::from_os(real)),
        )
    }

    pub fn no_devices() -> Self {
        Self::theirs(6, "No devices were found\n")
    }

    pub fn no_driver(error: &NvmlError) -> Self {
        let failed = |why: &dyn Display| format!("Failed to initialize NVML: {why}\n");
        let words = match error {
            NvmlError::LibloadingError(_) | NvmlError::LibraryNotFound => {
                "NVIDIA-SMI couldn't find libnvidia-ml.so library in your system.\n".into()
            }
            NvmlError::DriverNotLoaded => {
                "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.\n".into()
            }
            NvmlError::LibRmVersionMismatch => failed(&"Driver/library version mismatch"),
            NvmlError::NoPermission | NvmlError::Unknown => failed(&Gap::from(error)),
            other => failed(other),
        };
        let remedy = "there is no usable driver. `vramscope doctor` names the cause and the remedy";
        Self { code: code_of(error), theirs: words, ours: Some(remedy.into()), is_for_real: false }
    }

    pub fn unreachable(index: u32, error: &NvmlError) -> Self {
        Self::ours(code_of(error), format!("GPU {index} cannot be opened: {error}"))
    }

    pub fn unlisted(index: u32, error: &NvmlError, why: &str) -> Self {
        let code = if Gap::from(error) == Gap::Unavailable { UNAVAILABLE } else { code_of(error) };
        Self::ours(code, format!("the processes of GPU {index} are unknown: {why}"))
    }

    pub fn report(self) -> ExitCode {
        // With the output gone there is nobody to tell, and the exit code still says it.
        let _ = io::stdout().write_all(self.theirs.as_bytes());
        if let Some(words) = self.ours {
            let _ = writeln!(io::stderr(), "vramscope: {words}");
        }
        ExitCode::from(self.code)
    }
}

impl From<io::Error> for Exit {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            // The reader has seen all that it wants.
            io::ErrorKind::BrokenPipe => Self::theirs(0, ""),
            _ => Self::ours(OTHER, format!("the output cannot be written: {error}")),
        }
    }
}

fn code_of(error: &NvmlError) -> u8 {
    match error {
        NvmlError::NoPermission | NvmlError::OperatingSystem => 4,
        NvmlError::InsufficientPower => 8,
        NvmlError::DriverNotLoaded => 9,
        NvmlError::IrqIssue => 10,
        NvmlError::LibloadingError(_) | NvmlError::LibraryNotFound => 12,
        NvmlError::FunctionNotFound | NvmlError::FailedToLoadSymbol(_) => 13,
        NvmlError::GpuLost => 15,
        NvmlError::LibRmVersionMismatch => 18,
        _ => OTHER,
    }
}
