//! The debug log, which explains a dash or a verdict in a user's report.
//!
//! `VRAMSCOPE_LOG` names a file to append to. The rest of the monitor writes to it with `log::debug!`,
//! which costs nothing while it is off. The agent appends to the same file, from its `log.py`.

use std::collections::BTreeSet;
use std::fs::OpenOptions;
use std::io::{IsTerminal, Write};
use std::os::unix::fs::OpenOptionsExt;

use parking_lot::Mutex;

use crate::channel::unix_ms;
use crate::monitor::text::Text;

const VARIABLE: &str = "VRAMSCOPE_LOG";

/// Logs a line only the first time, for a failure that every sample would repeat.
pub fn once(part: &str, message: std::fmt::Arguments) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if !log::log_enabled!(log::Level::Debug) {
        return;
    }
    let mut said = SAID.lock();
    // A monitor that runs for months must not remember every process that it has met.
    if said.len() >= 4_096 {
        said.clear();
    }
    if said.insert(message.to_string()) {
        log::debug!(target: part, "{message}");
    }
}

/// `once`, with the arguments of `format!`, in the name of the calling module.
macro_rules! log_once {
    ($($words:tt)*) => { crate::monitor::debug_log::once(module_path!(), format_args!($($words)*)) };
}

/// Starts the log, if it is asked for. The error names the file and the cause.
pub fn start() -> Result<(), String> {
    let Some(path) = std::env::var_os(VARIABLE).filter(|path| !path.is_empty()) else { return Ok(()) };
    let refuse = |why: String| format!("{VARIABLE} names {}, {why}; no log is kept", Text::from_os(&path));
    // The log holds command lines, so it is private. A named pipe that nobody reads must not block us.
    let file = (OpenOptions::new().append(true).create(true).mode(0o600))
        .custom_flags(libc::O_NOCTTY | libc::O_NONBLOCK)
        .open(&path)
        .map_err(|error| refuse(format!("which cannot be written ({error})")))?;
    if file.is_terminal() {
        return Err(refuse("which is a terminal and not a file".into()));
    }
    env_logger::Builder::new()
        .filter_module(env!("CARGO_CRATE_NAME"), log::LevelFilter::Debug)
        .target(env_logger::Target::Pipe(Box::new(file)))
        .format(|line, record| {
            let (now, message) = (unix_ms(), Text::from(record.args().to_string()));
            let part = record.target().rsplit("::").next().unwrap_or_default();
            writeln!(line, "{}.{:03} [{}] {part}: {message}", now / 1000, now % 1000, std::process::id())
        })
        .init();
    log::debug!(
        "vramscope {} started as {:?}",
        env!("CARGO_PKG_VERSION"),
        Vec::from_iter(std::env::args_os())
    );
    Ok(())
}
