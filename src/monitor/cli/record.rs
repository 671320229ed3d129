//! `vramscope record`.

use std::io;
use std::sync::mpsc;
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};

use super::args::{Options, Record};
use super::{Done, Failure, complain};
use crate::monitor::source::local::Collector;
use crate::monitor::source::recording::{Masker, STANDARD_STREAM, Writer};
use crate::monitor::source::{Scan, Source, ticks};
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

    let mut collector = Collector::start(options.setup())?;
    let mut writer =
        Writer::create(&request.file, request.force, request.note.clone().map(Into::into)).map_err(failed)?;
    let ticks = ticks(options.pace(), |rest| stopped.recv_timeout(rest).is_err());
    let (mut written, mut masker) = (0, Masker::default());
    for () in ticks.take(request.count.map_or(usize::MAX, |count| count as usize)) {
        let Ok(mut sample) = collector.sample(Scan::Routine);
        masker.apply(&mut sample);
        writer.write(&sample).map_err(failed)?;
        written += 1;
    }
    writer.finish().map_err(failed)?;
    complain(&format!("recorded {} in {name}", count(written, "sample")));
    Ok(())
}
