//! Prints the report that `args` asked for, once or round after round.
//!
//! The driver can block for ever, so an `nvml::Worker` makes each round's text, and this thread only
//! waits and writes.

use std::fs::File;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::args::{Report, Request};
use super::exit::{Exit, OTHER, USAGE};
use super::session::Session;
use super::{csv, gpu, monitors, nvlink, table, topology};
use crate::channel::unix_ms;
use crate::monitor::nvml::Worker;
use crate::monitor::proc;
use crate::monitor::text::Text;

const TIMEOUT: Duration = Duration::from_secs(4);

/// What to print, and the trouble with a GPU that the text had to do without.
type Round = Result<(String, Option<Exit>), Exit>;

pub fn run(Request { report, ids, file, every, count, peeks }: Request) -> Result<ExitCode, Exit> {
    let mut output: Box<dyn Write> = match file {
        None => Box::new(io::stdout()),
        Some(path) => Box::new(File::create(&path).map_err(|error| {
            Exit::ours(USAGE, format!("{} cannot be written: {error}", Text::from_os(&path)))
        })?),
    };
    if let Report::Help(text) = &report {
        output.write_all(text.as_bytes())?;
        return Ok(ExitCode::SUCCESS);
    }
    if every.is_some() {
        // Ctrl-C is the usual end of a loop, and so no failure.
        signal_hook::flag::register_conditional_shutdown(libc::SIGINT, 0, Arc::new(true.into()))?;
    }
    let mut rounds = rounds(report, ids, peeks);
    let worker = Worker::spawn(move |answer| answer(rounds()))
        .map_err(|error| Exit::ours(OTHER, format!("no thread could be started ({error})")))?;
    let hung = |_| Exit::ours(OTHER, "the NVIDIA driver did not answer. Look for NVRM in `dmesg`");

    let mut code = None;
    for number in 1.. {
        let began = Instant::now();
        let (text, trouble) = worker.call(TIMEOUT, proc::own_devices).map_err(hung)??;
        output.write_all(text.as_bytes()).and_then(|()| output.flush())?;
        // A loop may never end, so its first trouble is told at once.
        code = code.or_else(|| trouble.map(Exit::report));
        let Some(every) = every.filter(|_| count != Some(number)) else { break };
        std::thread::sleep(every.saturating_sub(began.elapsed()));
    }
    Ok(code.unwrap_or(ExitCode::SUCCESS))
}

/// Each call makes one round. The first starts the session, and begins with the header.
fn rounds(report: Report, ids: Option<String>, peeks: bool) -> impl FnMut() -> Round {
    let (mut session, mut text, mut since_us) = (None, header(&report), 0);
    move || {
        let session = match &mut session {
            Some(session) => session,
            none => none.insert(Session::start(peeks)?),
        };
        match report {
            Report::Units(_) if session.library.enclosure_parts() > 0 => {
                return Err(Exit::lacking("an S-class unit"));
            }
            Report::Version | Report::Units(_) => {}
            _ if !session.devices.is_empty() => {}
            _ => session.choose(ids.as_deref(), matches!(report, Report::Dmon(_) | Report::Pmon(_)))?,
        }
        session.model.take();
        text += &body(&report, session, std::mem::replace(&mut since_us, unix_ms() * 1_000));
        Ok((std::mem::take(&mut text), session.trouble.take()))
    }
}

fn header(report: &Report) -> String {
    match report {
        Report::Gpus(query) => query.header(),
        Report::Apps(query) => query.header(),
        Report::Dmon(columns) => monitors::dmon_header(columns),
        Report::Pmon(columns) => monitors::pmon_header(columns),
        _ => String::new(),
    }
}

fn body(report: &Report, session: &Session, since_us: u64) -> String {
    let gpus = &gpu::round(session);
    match report {
        Report::Help(text) => text.clone(),
        Report::Version => table::version(session),
        Report::List => table::list(gpus),
        Report::Table => table::table(gpus),
        Report::Gpus(query) => csv::gpus(query, gpus),
        Report::Apps(query) => csv::apps(query, gpus),
        Report::Log(log) => log.of_gpus(gpus),
        Report::Units(log) => log.of_units(session),
        Report::Topology { with_nvlink } => topology::matrix(gpus, *with_nvlink),
        Report::Nvlink(question) => nvlink::report(*question, gpus),
        Report::Dmon(columns) => monitors::dmon(columns, gpus),
        Report::Pmon(columns) => monitors::pmon(columns, gpus, since_us),
    }
}
