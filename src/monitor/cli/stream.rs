//! `vramscope stream`: the other end of `--hosts`, which answers requests on its standard input and output.
//!
//! It has the rights of whoever logged in, and opens no port. It exits as soon as its input ends or falls
//! silent, even in the middle of an action, so it never signals anything that nobody is watching.

use std::error::Error;
use std::io::{BufRead, Read, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, mpsc};

use serde::Deserialize;
use serde_json::{Value, json};

use super::args::Options;
use super::failure::Done;
use super::output::print_exact;
use crate::monitor::action::pipeline::{Host, Pipeline};
use crate::monitor::source::local::NoDriver;
use crate::monitor::source::monitor::Monitor;
use crate::monitor::source::remote::LOGIN_PATH;
use crate::monitor::source::remote::wire::{
    GREETING, HEARTBEAT, LINE_LIMIT, Message, Reply, Request, VERSION,
};
use crate::monitor::text::Text;

struct Server {
    options: Options,
    /// The path of this executable, if a login would not find it.
    program: Option<Text>,
    started: OnceLock<Result<(Arc<Monitor>, Pipeline), NoDriver>>,
    /// The number of the last request that was withdrawn.
    cancelled: AtomicU64,
}

pub fn stream(options: Options) -> Done {
    // A login's banner may not have ended its line.
    print_exact(&format!("\n{GREETING}{VERSION}\n"))?;
    let (sender, lines) = mpsc::sync_channel(0);
    std::thread::spawn(move || std::iter::from_fn(read_line).try_for_each(|line| sender.send(line)));
    let path = std::env::var_os(LOGIN_PATH).or(std::env::var_os("PATH"));
    let found = which::which_in("vramscope", path, "/").ok().and_then(|found| found.canonicalize().ok());
    let program = std::env::current_exe().ok().filter(|own| Some(own) != found.as_ref()).map(Text::from_os);
    let server = Arc::new(Server { options, program, started: OnceLock::new(), cancelled: 0.into() });
    while let Ok(line) = lines.recv_timeout(6 * HEARTBEAT) {
        // A heartbeat is an empty line.
        let Ok(Message::<Value> { id, body }) = serde_json::from_slice(&line) else { continue };
        let server = Arc::clone(&server);
        if let Ok(Request::Cancel) = Request::deserialize(&body) {
            server.cancelled.store(id, Ordering::Relaxed);
            continue;
        }
        std::thread::spawn(move || {
            let body = server.answer(id, body).unwrap_or_else(|why| Reply::Refused(why.to_string().into()));
            let line = serde_json::to_string(&Message { id, body }).ok()? + "\n";
            std::io::stdout().lock().write_all(line.as_bytes()).ok()
        });
    }
    Ok(())
}

/// `None` at the end of the input. A line that was cut short is no request.
fn read_line() -> Option<Vec<u8>> {
    let mut line = Vec::new();
    std::io::stdin().lock().take(LINE_LIMIT).read_until(b'\n', &mut line).ok()?;
    line.ends_with(b"\n").then_some(line)
}

impl Server {
    fn answer(&self, id: u64, request: Value) -> Result<Reply, Box<dyn Error>> {
        // The other side has its own timeout, and says so if the driver is slow to start.
        let started = self.started.get_or_init(|| {
            let monitor = Arc::new(Monitor::start(self.options.long_running_setup())?);
            Ok((Arc::clone(&monitor), Pipeline::new(Host::Local(monitor), self.options.policy())))
        });
        let (monitor, pipeline) = started.as_ref().map_err(ToString::to_string)?;
        let is_wanted = || self.cancelled.load(Ordering::Relaxed) != id;
        Ok(match serde_json::from_value(request)? {
            Request::Sample(scan) => {
                let mut sample = monitor.look(scan).model.sample;
                sample.host.program.clone_from(&self.program);
                Reply::Sample(Box::new(sample))
            }
            Request::Action(call) => {
                Reply::Done(json!(pipeline.call(serde_json::from_value(call)?, &is_wanted)))
            }
            Request::Cancel => Reply::Done(Value::Null),
        })
    }
}
