//! `vramscope record`.

use std::io;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGINT, SIGTERM};

use super::args::{Options, Record};
use super::{Done, Failure, complain};
use crate::monitor::source::local::Scan;
use crate::monitor::source::monitor;
use crate::monitor::source::recording::{STANDARD_STREAM, Writer};
use crate::monitor::text::{Text, count};

/// How long after a signal a write may stay blocked, as on a pipe that nobody reads.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

pub fn record(options: &Options, request: &Record) -> Done {
    let is_stdout = request.file.as_os_str() == STANDARD_STREAM;
    let name = if is_stdout { "standard output".into() } else { Text::from_os(&request.file) };
    let failed = |error: io::Error| {
        if is_stdout {
            return error.into();
        }
        let remedy = if error.kind() == io::ErrorKind::AlreadyExists {
            "; choose another name, or add --force"
        } else {
            ""
        };
        Failure::Failed(format!("{name} cannot be written: {error}{remedy}"))
    };
    let (stop, stopped) = mpsc::channel();
    let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM])?;
    std::thread::spawn(move || {
        let signal = signals.forever().next()?;
        stop.send(()).ok()?;
        std::thread::sleep(STOP_TIMEOUT);
        signal_hook::low_level::emulate_default_handler(signal).ok()
    });

    let mut collector = monitor::collector(options.setup())?;
    let mut writer =
        Writer::create(&request.file, request.force, request.note.clone().map(Into::into)).map_err(failed)?;
    let mut written = 0;
    loop {
        let started = Instant::now();
        writer.write(&collector.sample(Scan::Routine)).map_err(failed)?;
        written += 1;
        if request.count == Some(written)
            || stopped.recv_timeout(options.pace().saturating_sub(started.elapsed())).is_ok()
        {
            break;
        }
    }
    writer.finish().map_err(failed)?;
    complain(&format!("recorded {} in {name}", count(written as usize, "sample")));
    Ok(())
}
