//! Reads the channels of many processes, asking them all for fresh figures before waiting for any.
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
use crate::monitor::sample::{self, Process};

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

/// A channel whose writer has been asked for fresh figures.
struct Rung {
    channel: Channel,
    header: Header,
    /// That of its state when it was rung.
    sequence: u64,
    timeout: Duration,
}

/// Fills in `channels` and `inherited_from` of each process, given its likely descriptors.
pub fn read(jobs: &mut [(&mut Process, &[i32])], has_sampled: bool) {
    for batch in jobs.chunks_mut(BATCH) {
        let mut rung = Vec::new();
        for (place, (process, descriptors)) in batch.iter_mut().enumerate() {
            rung.extend(ring(process, descriptors).into_iter().map(|channel| (place, channel)));
        }
        let started = Instant::now();
        for (place, Rung { channel, header, sequence, timeout }) in rung {
            let deadline = started + timeout;
            let is_old =
                |state: &Result<State, _>| state.as_ref().is_ok_and(|state| state.sequence == sequence);
            let mut state = channel.state();
            while is_old(&state) && Instant::now() < deadline {
                let waited = started.elapsed();
                let pause = if has_sampled { POLL.max(waited) } else { FIRST_POLL.max(waited / 8) };
                std::thread::sleep(pause.min(deadline.saturating_duration_since(Instant::now())));
                state = channel.state();
            }
            let unanswered = is_old(&state);
            batch[place]
                .0
                .channels
                .push(sample::Channel { unanswered, ..channel.to_sample(Some(&header), state) });
        }
    }
}

/// Records the channels that there is no point in waiting for, and rings the others.
fn ring(process: &mut Process, descriptors: &[i32]) -> Vec<Rung> {
    let mut rung = Vec::new();
    // Python's `mmap` keeps a second descriptor on the same channel.
    let mut seen = BTreeSet::new();
    for &descriptor in descriptors.iter().take(2 * MOST_CHANNELS) {
        let opened = Channel::open(process, descriptor, OFlags::RDONLY).inspect_err(|error| {
            let pid = process.pid;
            log_once!("{pid}: channel {descriptor} cannot be opened: {error}");
        });
        let Ok(channel) = opened else { continue };
        if !seen.insert(channel.inode()) {
            continue;
        }
        match Header::read(&channel.file) {
            Err(damage) => process.channels.push(channel.to_sample(None, Err(damage))),
            Ok(header) if !is_written_by(&header, process) => {
                process.files.get_or_insert_default().inherited_from.push(header.pid);
            }
            Ok(header) => {
                let state = channel.state();
                let age_ms = state.as_ref().map_or(0, |state| unix_ms().saturating_sub(state.written_ms));
                match state {
                    Ok(state) if age_ms < SILENT_MS && channel.ring(&header) => {
                        let timeout = if age_ms < OVERDUE_MS { TIMEOUT } else { OVERDUE_TIMEOUT };
                        rung.push(Rung { channel, header, sequence: state.sequence, timeout });
                    }
                    state => process.channels.push(sample::Channel {
                        unanswered: header.doorbell.is_some() && age_ms >= OVERDUE_MS,
                        ..channel.to_sample(Some(&header), state)
                    }),
                }
            }
        }
    }
    rung
}
