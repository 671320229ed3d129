//! Prints a report, once or round after round. The driver can block for ever, so another thread asks it.

use std::fs::File;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use super::args::{Report, Request};
use super::failure::{Failure, OTHER, USAGE};
use super::session::Session;
use super::{csv, monitors, sections, table};
use crate::channel::unix_ms;
use crate::collect::procfs;
use crate::text::Text;

const PATIENCE: Duration = Duration::from_secs(4);

struct Round {
    text: String,
    /// The failure to end with, once every round has been printed.
    trouble: Option<Failure>,
}

type Answer = Result<Round, Failure>;

pub fn run(Request { report, ids, file, every, count }: Request) -> Result<ExitCode, Failure> {
    let mut output: Box<dyn Write> = match file {
        None => Box::new(io::stdout()),
        Some(path) => Box::new(File::create(&path).map_err(|error| {
            Failure::ours(USAGE, format!("{} cannot be written: {error}", Text::from_os(&path)))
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
    let ((ask, asked), (answer, answers)) = (mpsc::channel(), mpsc::channel());
    let work = move || {
        if let Err(failure) = serve(&report, ids.as_deref(), &asked, &answer) {
            let _ = answer.send(Err(failure));
        }
    };
    let thread = std::thread::Builder::new().name("nvml".into()).spawn(work);
    thread.map_err(|error| Failure::ours(OTHER, format!("no thread could be started ({error})")))?;

    let mut code = None;
    for number in 1.. {
        let began = Instant::now();
        // A thread that has ended left its reason among the answers.
        let _ = ask.send(());
        let round = wait(&answers)?;
        output.write_all(round.text.as_bytes()).and_then(|()| output.flush())?;
        // A loop may never end, so its first trouble is told at once.
        code = code.or_else(|| round.trouble.map(Failure::report));
        let Some(every) = every.filter(|_| count != Some(number)) else { break };
        std::thread::sleep(every.saturating_sub(began.elapsed()));
    }
    Ok(code.unwrap_or(ExitCode::SUCCESS))
}

fn wait(answers: &Receiver<Answer>) -> Answer {
    let (mut opened, mut progressed) = (0, Instant::now());
    while progressed.elapsed() < PATIENCE {
        match answers.recv_timeout(Duration::from_millis(200)) {
            Ok(answer) => return answer,
            Err(RecvTimeoutError::Disconnected) => break,
            Err(RecvTimeoutError::Timeout) => {}
        }
        // Without persistence mode each GPU takes seconds to open. That is slow, not hung.
        let now_open = procfs::own_devices();
        if now_open > opened {
            (opened, progressed) = (now_open, Instant::now());
        }
    }
    Err(Failure::ours(OTHER, "the NVIDIA driver did not answer. Look for NVRM in `dmesg`"))
}

fn serve(
    report: &Report,
    ids: Option<&str>,
    asked: &Receiver<()>,
    answer: &Sender<Answer>,
) -> Result<(), Failure> {
    let mut session = Session::start()?;
    if !matches!(report, Report::Version) {
        session.choose(ids)?;
    }
    let (mut text, mut since_us) = (header(report), 0);
    while asked.recv().is_ok() {
        let now_us = unix_ms() * 1_000;
        text += &body(report, &mut session, since_us);
        since_us = now_us;
        let _ = answer.send(Ok(Round { text: std::mem::take(&mut text), trouble: session.trouble.take() }));
    }
    Ok(())
}

fn header(report: &Report) -> String {
    match report {
        Report::Gpus(query) => query.header(),
        Report::Apps(query) => query.header(),
        Report::Dmon(groups) => monitors::dmon_header(groups),
        Report::Pmon(groups) => monitors::pmon_header(groups),
        _ => String::new(),
    }
}

fn body(report: &Report, session: &mut Session, since_us: u64) -> String {
    match report {
        Report::Help(text) => text.clone(),
        Report::Version => table::version(session),
        Report::List => table::list(&session.gpus()),
        Report::Table => table::table(&session.gpus()),
        Report::Gpus(query) => csv::gpus(query, &session.gpus()),
        Report::Apps(query) => csv::apps(query, &session.gpus()),
        Report::Sections(chosen) => sections::log(chosen, &session.gpus()),
        Report::Dmon(groups) => monitors::dmon(groups, &session.gpus()),
        Report::Pmon(groups) => monitors::pmon(groups, &session.gpus(), since_us),
    }
}
