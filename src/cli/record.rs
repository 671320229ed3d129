//! `vramscope record`.

use std::io;
use std::sync::mpsc;
use std::time::Instant;

use signal_hook::consts::{SIGINT, SIGTERM};

use super::args::{Options, Record};
use super::{Done, Failure, complain};
use crate::collect::Care;
use crate::collect::recording::Writer;
use crate::monitor;
use crate::text::{Text, count};

pub fn record(options: &Options, request: &Record) -> Done {
    let name = Text::from_os(&request.file);
    let failed = |error: io::Error| {
        let remedy = if error.kind() == io::ErrorKind::AlreadyExists {
            "; choose another name, or add --force"
        } else {
            ""
        };
        Failure::Failed(format!("{name} cannot be written: {error}{remedy}"))
    };
    let (stop, stopped) = mpsc::channel();
    let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM])?;
    std::thread::spawn(move || signals.forever().try_for_each(|_| stop.send(())));

    let mut collector = monitor::collector(options.setup())?;
    let mut writer =
        Writer::create(&request.file, request.force, request.note.clone().map(Into::into)).map_err(failed)?;
    let mut written = 0;
    loop {
        let started = Instant::now();
        writer.write(&collector.sample(Care::Routine)).map_err(failed)?;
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
