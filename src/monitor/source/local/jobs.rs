//! Reads the channels and ledgers of many processes, asking them all for fresh figures before waiting for any.
//!
//! `processes` finds the descriptors, and `channel::descriptor` opens and checks them. A job that does not answer in time
//! keeps its last figures, with their age.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use rustix::fs::OFlags;

use crate::channel::layout::Header;
use crate::channel::state::State;
use crate::channel::unix_ms;
use crate::monitor::channel::descriptor::{Channel, is_written_by};
use crate::monitor::channel::ledger::Ledger;
use crate::monitor::channel::view::View;
use crate::monitor::proc::Descriptors;
use crate::monitor::sample::{self, Pid, Process};

/// A Python hands over its lock within 5 ms, but may have many busy threads or a busy machine.
/// After this long the last figures are used, with their age.
const TIMEOUT: Duration = Duration::from_millis(250);
/// A writer that has missed its last beat is probably stuck, and must not slow every look.
const OVERDUE_MS: u64 = 500;
const OVERDUE_TIMEOUT: Duration = Duration::from_millis(40);
/// Someone is waiting for a first sample. For later ones, each wake-up costs us more than a late answer does.
const FIRST_POLL: Duration = Duration::from_micros(150);
const POLL: Duration = Duration::from_millis(2);
/// A writer that has been silent this long will not answer in time.
const SILENT_MS: u64 = 2_000;
/// Keeps the open descriptors well below the usual limit of 1,024.
const BATCH: usize = 128;
const MOST_CHANNELS: usize = 4;

/// What stays mapped of one process from sample to sample, until its descriptors are listed again.
#[derive(Default)]
pub struct Kept {
    /// All of its channels or none, and only while each answers.
    channels: Vec<Channel<View>>,
    ledger: Option<Ledger<View>>,
}

pub struct Job<'a> {
    pub process: &'a mut Process,
    pub descriptors: &'a Descriptors,
    pub kept: &'a mut Kept,
}

/// A channel whose writer has been asked for fresh figures.
struct Rung {
    channel: Channel<View>,
    header: Header,
    /// That of its state when it was rung.
    sequence: u64,
    timeout: Duration,
}

/// Fills in `channels`, `inherited_from` and `ledger` of each process.
pub fn read(jobs: &mut [Job], has_sampled: bool) {
    for batch in jobs.chunks_mut(BATCH) {
        let all_rung = Vec::from_iter(batch.iter_mut().map(|job| job.ring(has_sampled)));
        let started = Instant::now();
        for (job, (rung, mut may_keep)) in batch.iter_mut().zip(all_rung) {
            for each in &rung {
                let answer = each.answer(started, has_sampled);
                may_keep &= each.channel.file.may_be_kept() && !answer.unanswered;
                job.process.channels.push(answer);
            }
            job.kept.channels.extend(rung.into_iter().filter(|_| may_keep).map(|each| each.channel));
        }
    }
    jobs.iter_mut().for_each(|job| job.read_ledger(has_sampled));
}

impl Job<'_> {
    /// Also returns whether those are all the channels that it has.
    fn ring(&mut self, should_last: bool) -> (Vec<Rung>, bool) {
        let kept = self.kept.channels.drain(..).map(|channel| Rung::new(channel, self.process).ok());
        // A channel that has been closed has lost its doorbell too.
        if let Some(rung) = kept.collect::<Option<Vec<_>>>().filter(|rung| !rung.is_empty()) {
            return (rung, true);
        }
        let (mut rung, mut are_all) = (Vec::new(), true);
        // Python's `mmap` keeps a second descriptor on the same channel.
        let mut seen = BTreeSet::new();
        for &descriptor in self.descriptors.channels.iter().take(2 * MOST_CHANNELS) {
            let opened = Channel::open(self.process, descriptor, OFlags::RDONLY).inspect_err(|error| {
                let pid = self.process.pid;
                log_once!("{pid}: channel {descriptor} cannot be opened: {error}");
            });
            are_all &= opened.is_ok();
            let Some(channel) = opened.ok().filter(|channel| seen.insert(channel.inode())) else { continue };
            match Rung::new(channel.into_view(should_last), self.process) {
                Ok(channel) => {
                    rung.push(channel);
                    continue;
                }
                Err(NotRung::Inherited(pid)) => {
                    self.process.files.get_or_insert_default().inherited_from.push(pid)
                }
                Err(NotRung::AsItIs(channel)) => self.process.channels.push(*channel),
            }
            are_all = false;
        }
        (rung, are_all)
    }

    fn read_ledger(&mut self, should_last: bool) {
        let open = || Ledger::among(self.process, &self.descriptors.ledgers, OFlags::RDONLY);
        let kept = self.kept.ledger.take().and_then(|ledger| ledger.reopened().ok());
        let ledger = kept.or_else(|| Some(open()?.into_view(should_last)));
        self.process.ledger = ledger.as_ref().and_then(|ledger| ledger.read().ok()).map(Box::new);
        self.kept.ledger = ledger.filter(Ledger::may_be_kept);
    }
}

enum NotRung {
    /// From the process that had this PID.
    Inherited(Pid),
    /// There is no point in waiting for it.
    AsItIs(Box<sample::Channel>),
}

impl Rung {
    fn new(channel: Channel<View>, process: &Process) -> Result<Self, NotRung> {
        let header = Header::read(&channel.file)
            .map_err(|damage| NotRung::AsItIs(channel.to_sample(None, Err(damage)).into()))?;
        if !is_written_by(&header, process) {
            return Err(NotRung::Inherited(header.pid));
        }
        let state = channel.state();
        let age_ms = state.as_ref().map_or(0, |state| unix_ms().saturating_sub(state.written_ms));
        match state {
            Ok(state) if age_ms < SILENT_MS && channel.ring(&header) => {
                let timeout = if age_ms < OVERDUE_MS { TIMEOUT } else { OVERDUE_TIMEOUT };
                Ok(Self { channel, header, sequence: state.sequence, timeout })
            }
            state => Err(NotRung::AsItIs(Box::new(sample::Channel {
                unanswered: header.doorbell.is_some() && age_ms >= OVERDUE_MS,
                ..channel.to_sample(Some(&header), state)
            }))),
        }
    }

    fn answer(&self, started: Instant, has_sampled: bool) -> sample::Channel {
        let deadline = started + self.timeout;
        let is_old =
            |state: &Result<State, _>| state.as_ref().is_ok_and(|state| state.sequence == self.sequence);
        let mut state = self.channel.state();
        while is_old(&state) && Instant::now() < deadline {
            let waited = started.elapsed();
            let pause = if has_sampled { POLL.max(waited) } else { FIRST_POLL.max(waited / 8) };
            std::thread::sleep(pause.min(deadline.saturating_duration_since(Instant::now())));
            state = self.channel.state();
        }
        sample::Channel { unanswered: is_old(&state), ..self.channel.to_sample(Some(&self.header), state) }
    }
}
