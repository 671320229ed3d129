//! Reads the channels of many processes, asking them all for fresh figures before waiting for any.
//!
//! `processes` finds the descriptors, and `channel` opens and checks them. A job that does not answer in time
//! keeps its last figures, with their age.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use rustix::fs::OFlags;

use super::channel::{Channel, is_written_by};
use crate::channel::layout::Header;
use crate::channel::unix_ms;
use crate::debug_log;
use crate::sample::Process;

/// A busy Python hands over its lock within 5 ms. After this the last figures, with their age, do.
const TIMEOUT: Duration = Duration::from_millis(40);
const POLL: Duration = Duration::from_micros(500);
/// A writer that has been silent this long will not answer in time.
const SILENT_MS: u64 = 2_000;
/// Keeps the open descriptors well below the usual limit of 1,024.
const BATCH: usize = 128;
const MOST_CHANNELS: usize = 4;

/// Fills in `channels` and `inherited_from` of each process, given its likely descriptors.
pub fn read(jobs: &mut [(&mut Process, &[i32])]) {
    for batch in jobs.chunks_mut(BATCH) {
        let mut rung = Vec::new();
        for (place, (process, descriptors)) in batch.iter_mut().enumerate() {
            rung.extend(ring(process, descriptors).into_iter().map(|channel| (place, channel)));
        }
        let started = Instant::now();
        let deadline = started + TIMEOUT;
        for (place, (channel, header, sequence)) in rung {
            let mut state = channel.state();
            while state.as_ref().is_ok_and(|state| state.sequence == sequence) && Instant::now() < deadline {
                // Each wake-up costs us more than a late answer does.
                std::thread::sleep(
                    POLL.max(started.elapsed()).min(deadline.saturating_duration_since(Instant::now())),
                );
                state = channel.state();
            }
            batch[place].0.channels.push(channel.to_sample(Some(&header), state));
        }
    }
}

/// Records the channels that there is no point in waiting for, and returns the others with the
/// sequence number that each had when it was rung.
fn ring(process: &mut Process, descriptors: &[i32]) -> Vec<(Channel, Header, u64)> {
    let mut rung = Vec::new();
    // Python's `mmap` keeps a second descriptor on the same channel.
    let mut seen = BTreeSet::new();
    for &descriptor in descriptors.iter().take(2 * MOST_CHANNELS) {
        let opened = Channel::open(process, descriptor, OFlags::RDONLY).inspect_err(|error| {
            let pid = process.pid;
            debug_log::once(
                module_path!(),
                format_args!("{pid}: channel {descriptor} cannot be opened: {error}"),
            );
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
            Ok(header) => match channel.state() {
                Ok(state)
                    if unix_ms().saturating_sub(state.written_ms) < SILENT_MS && channel.ring(&header) =>
                {
                    rung.push((channel, header, state.sequence));
                }
                state => process.channels.push(channel.to_sample(Some(&header), state)),
            },
        }
    }
    rung
}
