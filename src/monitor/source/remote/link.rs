//! One connection to one host, from the start of its `ssh` to its end. Several threads may ask at once.
//!
//! Nothing that the host sends is trusted. Every read is bounded, and a line that answers no request ends
//! the connection. A link is never reopened: `Remote` makes a new one, so no request is ever sent twice.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal};

use super::ssh::{self, Lost};
use super::wire::{GREETING, HEARTBEAT, LINE_LIMIT, Message, Reply, Request, VERSION};
use crate::monitor::text::{Text, clip};
use crate::monitor::units::span;

/// How much a login may print before the greeting, and `ssh` may print on its standard error.
const BANNER_LIMIT: u64 = 256 << 10;
const POLL: Duration = Duration::from_millis(100);

pub struct Link {
    shared: Arc<Shared>,
    outbox: Sender<Message<Request>>,
}

#[derive(Default)]
struct Shared(Mutex<Status>);

#[derive(Default)]
struct Status {
    guard: Option<Child>,
    has_greeted: bool,
    /// The first line that the login printed before the greeting.
    banner: Option<String>,
    last_id: u64,
    waiting: HashMap<u64, Sender<Reply>>,
    lost: Option<Lost>,
}

impl Link {
    pub fn open(command: Command) -> Self {
        let (shared, (outbox, requests)) = (Arc::<Shared>::default(), mpsc::channel());
        let own = Arc::clone(&shared);
        std::thread::spawn(move || own.run(command, requests));
        Self { shared, outbox }
    }

    /// Why it has ended, if it has.
    pub fn lost(&self) -> Option<Lost> {
        self.shared.0.lock().lost.clone()
    }

    pub fn banner(&self) -> Option<String> {
        self.shared.0.lock().banner.clone()
    }

    /// What to say of a host that has kept silent this long.
    pub fn silence(&self, time: Duration) -> Lost {
        let time = span((time.as_millis() as u64).max(1_000));
        Lost::because(if self.shared.0.lock().has_greeted {
            format!("no answer within {time}; its driver or its network may be stuck")
        } else {
            format!("no answer to ssh within {time}; it may be down, or need a longer --timeout")
        })
    }

    /// Waits for the reply. A host that takes longer than `timeout` loses its connection.
    pub fn call(
        &self,
        body: Request,
        timeout: Duration,
        is_wanted: impl Fn() -> bool,
    ) -> Result<Reply, Lost> {
        let (started, (sender, reply)) = (Instant::now(), mpsc::channel());
        let id = {
            let status = &mut *self.shared.0.lock();
            status.lost.clone().map_or(Ok(()), Err)?;
            status.last_id += 1;
            status.waiting.insert(status.last_id, sender);
            status.last_id
        };
        // If the writer has gone, so has `ssh`, and the reader says why.
        let _ = self.outbox.send(Message { id, body });
        loop {
            match reply.recv_timeout(POLL) {
                Ok(reply) => return Ok(reply),
                Err(RecvTimeoutError::Timeout) if !is_wanted() => {
                    let _ = self.outbox.send(Message { id, body: Request::Cancel });
                    return Ok(Reply::Refused("the request was withdrawn".into()));
                }
                Err(RecvTimeoutError::Timeout) if started.elapsed() < timeout => {}
                Err(_) => return Err(self.end(self.silence(timeout))),
            }
        }
    }

    /// Ends the connection. Returns the first reason that was given for that.
    pub fn end(&self, lost: Lost) -> Lost {
        self.shared.end(lost)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.end(Lost::because("the connection was closed"));
    }
}

impl Shared {
    fn end(&self, lost: Lost) -> Lost {
        let status = &mut *self.0.lock();
        // Until the guard has been waited for, its number cannot pass to another group.
        if let Some(mut guard) = status.guard.take() {
            let _ = rustix::process::kill_process_group(Pid::from_child(&guard), Signal::KILL);
            let _ = guard.wait();
        }
        status.waiting.clear();
        status.lost.get_or_insert(lost).clone()
    }

    fn run(&self, mut command: Command, requests: Receiver<Message<Request>>) -> Option<()> {
        let (input, output, errors) = {
            let mut status = Some(self.0.lock()).filter(|status| status.lost.is_none())?;
            let guard = match command.spawn() {
                Ok(guard) => status.guard.insert(guard),
                Err(error) => {
                    drop(status);
                    self.end(Lost::because(format!("ssh cannot be started: {error}")));
                    return None;
                }
            };
            (guard.stdin.take()?, guard.stdout.take()?, guard.stderr.take()?)
        };
        let errors = std::thread::spawn(move || {
            let mut said = Vec::new();
            let _ = errors.take(BANNER_LIMIT).read_to_end(&mut said);
            said
        });
        let lost = self.listen(input, output, requests).err().unwrap_or_else(|| {
            // The guard holds the output open, so it is on its way out.
            let guard = self.0.lock().guard.take();
            let code = guard.and_then(|mut guard| guard.wait().ok()?.code());
            let errors = errors.join().unwrap_or_default();
            let errors = String::from_utf8_lossy(&errors);
            log::debug!("ssh ended with {code:?}: {errors}");
            ssh::explain(code, &errors, self.0.lock().has_greeted)
        });
        self.end(lost);
        None
    }

    /// Hands each reply to whoever waits for it, until the output ends or breaks the rules.
    fn listen(
        &self,
        input: ChildStdin,
        output: ChildStdout,
        requests: Receiver<Message<Request>>,
    ) -> Result<(), Lost> {
        let mut output = BufReader::with_capacity(64 << 10, output);
        if !self.await_greeting(&mut output)? {
            return Ok(());
        }
        // Until now, a login script might have eaten a request.
        std::thread::spawn(move || write(input, &requests));
        let mut line = Vec::new();
        loop {
            line.clear();
            let length = (&mut output).take(LINE_LIMIT).read_until(b'\n', &mut line).unwrap_or(0);
            if !line.ends_with(b"\n") {
                let is_too_long = length as u64 == LINE_LIMIT;
                return if is_too_long {
                    Err(Lost::because("it sent a line of more than 16 MiB"))
                } else {
                    Ok(())
                };
            }
            let senseless =
                |why: &str| Lost::because(format!("it sent what is not a reply ({})", excerpt(why)));
            let Message { id, body } =
                serde_json::from_slice(&line).map_err(|error| senseless(&error.to_string()))?;
            let waiter = self.0.lock().waiting.remove(&id).ok_or_else(|| senseless("nothing was asked"))?;
            // Whoever asked may have lost interest.
            let _ = waiter.send(body);
        }
    }

    /// Skips what the login prints. Returns false if the output ends first.
    fn await_greeting(&self, output: &mut impl BufRead) -> Result<bool, Lost> {
        let mut banner = output.take(BANNER_LIMIT);
        for line in (&mut banner).split(b'\n').map_while(Result::ok) {
            let line = String::from_utf8_lossy(&line);
            match line.trim().strip_prefix(GREETING).and_then(|version| version.parse().ok()) {
                Some(VERSION) => {
                    self.0.lock().has_greeted = true;
                    return Ok(true);
                }
                Some(..VERSION) => {
                    return Err(Lost::because("its vramscope is too old for this one; upgrade it there"));
                }
                Some(_) => {
                    return Err(Lost::because("its vramscope is too new for this one; upgrade this one"));
                }
                None if line.trim().is_empty() => {}
                None => _ = self.0.lock().banner.get_or_insert_with(|| excerpt(line.trim())),
            }
        }
        if banner.limit() == 0 { Err(Lost::because("its login prints more than 256 KiB")) } else { Ok(false) }
    }
}

fn write(mut input: ChildStdin, requests: &Receiver<Message<Request>>) -> Option<()> {
    loop {
        let line = match requests.recv_timeout(HEARTBEAT) {
            Ok(request) => serde_json::to_string(&request).ok()?,
            Err(RecvTimeoutError::Timeout) => String::new(),
            Err(RecvTimeoutError::Disconnected) => return None,
        };
        input.write_all((line + "\n").as_bytes()).ok()?;
    }
}

fn excerpt(text: &str) -> String {
    clip(&Text::from(text.chars().take(200).collect::<String>()), 80)
}
