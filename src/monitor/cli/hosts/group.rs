//! Asks all the hosts of `--hosts` at once, and reports those that are missing.

use std::borrow::Borrow;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use itertools::Itertools;
use serde::Serialize;
use serde_json::{Value, json};

use crate::monitor::cli::args::Options;
use crate::monitor::cli::output::complain;
use crate::monitor::cli::progress::ProgressLine;
use crate::monitor::model::Look;
use crate::monitor::model::orphans::Orphans;
use crate::monitor::output::hosts::aliases::{self, Machine};
use crate::monitor::output::json;
use crate::monitor::output::selection::Selection;
use crate::monitor::source::monitor::{Monitor, Progress};
use crate::monitor::source::remote::{Remote, remote_command};
use crate::monitor::text::Text;

const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Host {
    pub remote: Arc<Remote>,
    pub monitor: Monitor<Arc<Remote>>,
}

pub struct Group {
    pub hosts: Vec<Arc<Host>>,
    pub timeout: Duration,
    idle_time: Duration,
}

/// One for each host, in the order given. An error is the cause and the remedy.
pub type PerHost<T> = Vec<Result<T, String>>;

/// Its names are a contract: add to them, and rename none.
#[derive(Serialize)]
pub struct Document<'a, T> {
    schema: u32,
    hosts: Vec<Entry<'a, T>>,
}

#[derive(Serialize)]
struct Entry<'a, T> {
    target: &'a Text,
    error: Option<&'a str>,
    notes: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    same_as: Option<&'a Text>,
    #[serde(flatten)]
    own: Option<T>,
}

pub fn remotes(options: &Options, timeout: Duration) -> Vec<Arc<Remote>> {
    let flags = [(options.readonly, "--readonly".into()), (options.no_peek, "--no-peek".into())];
    let times = [("--timeout", options.timeout), ("--idle", options.idle)];
    let times = times.into_iter().filter_map(|(flag, time)| Some(format!("{flag} {}", time?.as_secs_f64())));
    let flags = flags.into_iter().filter_map(|(is_on, flag)| is_on.then_some(flag)).chain(times).join(" ");
    let command = remote_command(options.remote_path.as_deref(), &flags);
    let targets = options.hosts.iter().flatten().enumerate();
    targets.map(|(place, target)| Remote::new(target.clone(), place, command.clone(), timeout)).collect()
}

/// For each host, the place of another name for the same GPUs, under which they are counted.
pub fn same_as<L: Borrow<Look>>(looks: &PerHost<L>) -> Vec<Option<usize>> {
    let machine =
        |look: &Result<L, String>| look.as_ref().ok().map(|look| Machine::of(&look.borrow().model.sample));
    let machines: Vec<Machine> = looks.iter().map(|look| machine(look).unwrap_or_default()).collect();
    aliases::same_as(&Vec::from_iter(&machines))
}

impl Group {
    pub fn new(options: &Options) -> Self {
        let timeout = options.timeout.unwrap_or(TIMEOUT);
        let host = |remote| Arc::new(Host { monitor: Monitor::of(Arc::clone(&remote)), remote });
        Self {
            hosts: remotes(options, timeout).into_iter().map(host).collect(),
            timeout,
            idle_time: options.setup().idle_time,
        }
    }

    pub fn targets(&self) -> impl Iterator<Item = &Text> {
        self.hosts.iter().map(|host| &host.remote.target)
    }

    /// Does `work` for each host and its place. It returns by the timeout and `extra`, whatever they do.
    pub fn ask<T: Send + 'static>(
        &self,
        extra: Duration,
        work: impl Fn(usize, &Host) -> Result<T, String> + Send + Sync + 'static,
    ) -> PerHost<T> {
        let (deadline, work, (sender, answers)) =
            (Instant::now() + self.timeout + extra, Arc::new(work), mpsc::channel());
        for (place, host) in self.hosts.iter().cloned().enumerate() {
            let (work, sender) = (Arc::clone(&work), sender.clone());
            std::thread::spawn(move || sender.send((place, work(place, &host))).ok());
        }
        drop(sender);
        let mut known: Vec<_> = self.hosts.iter().map(|_| None).collect();
        while let Ok((place, answer)) =
            answers.recv_timeout(deadline.saturating_duration_since(Instant::now()))
        {
            known[place] = Some(answer);
        }
        let or_silence = |(answer, host): (Option<_>, &Arc<Host>)| {
            answer.unwrap_or_else(|| Err(host.remote.silence(self.timeout)))
        };
        known.into_iter().zip(&self.hosts).map(or_silence).collect()
    }

    /// Each host's look, after watching the orphans that `is_wanted`.
    pub fn watch(
        &self,
        is_wanted: impl Fn(&Look, &Orphans) -> bool + Send + Sync + 'static,
    ) -> PerHost<Look> {
        let line = Arc::new(ProgressLine::new());
        let (shared, counts) =
            (Arc::clone(&line), Vec::from_iter(self.hosts.iter().map(|_| AtomicUsize::new(0))));
        // Each sample has a timeout of its own, so a host that hangs does not take the extra time.
        let looks = self.ask(self.idle_time + self.timeout, move |place, host| {
            host.monitor.next_watched_look(&is_wanted, |progress| {
                counts[place].store(progress.processes, Ordering::Relaxed);
                let processes = counts.iter().map(|count| count.load(Ordering::Relaxed)).sum();
                shared.show_watch(Progress { processes, ..progress });
            })
        });
        line.erase();
        looks
    }

    /// A second name for a machine says which name it is counted under.
    pub fn document<'a, A, T>(
        &'a self,
        answers: &'a PerHost<A>,
        same_as: &[Option<usize>],
        own: impl Fn(&'a A) -> T,
    ) -> Document<'a, T> {
        let entry = |(place, host): (usize, &'a Arc<Host>)| Entry {
            target: &host.remote.target,
            error: answers[place].as_ref().err().map(String::as_str),
            notes: host.remote.notes(),
            same_as: same_as[place].map(|other| &self.hosts[other].remote.target),
            own: answers[place].as_ref().ok().map(&own),
        };
        Document { schema: 1, hosts: self.hosts.iter().enumerate().map(entry).collect() }
    }

    pub fn looks_document<L: Borrow<Look>>(&self, looks: &PerHost<L>, selection: &Selection) -> Value {
        json!(self.document(looks, &same_as(looks), |look| json::document(look.borrow(), selection)))
    }

    /// Says on standard error why each missing host is missing. Returns whether none is.
    pub fn report_missing<T>(&self, answers: &PerHost<T>) -> bool {
        for (target, answer) in self.targets().zip(answers) {
            answer.as_ref().err().inspect(|why| complain(&format!("{target}: {why}")));
        }
        answers.iter().all(Result::is_ok)
    }
}
