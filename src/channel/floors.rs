//! Keeps the lowest value of each period, at three scales.
//!
//! A leak shows in the floor of a job's memory, and the rise and fall of each step does not.

use std::collections::VecDeque;

/// Periods in milliseconds: with `LENGTH` floors each, two minutes, half an hour and ten hours.
const PERIODS: [u32; 3] = [1_000, 15_000, 300_000];
const LENGTH: usize = 120;

#[derive(Clone, Debug)]
pub struct Floors([Ring; PERIODS.len()]);

#[derive(Clone, Debug)]
struct Ring {
    period_ms: u32,
    /// The number of the period in progress, and its lowest value so far.
    open: Option<(u64, u32)>,
    closed: VecDeque<u32>,
}

impl Default for Floors {
    fn default() -> Self {
        Self(PERIODS.map(|period_ms| Ring { period_ms, open: None, closed: VecDeque::new() }))
    }
}

impl Floors {
    /// `now_ms` may be on any clock that does not go back.
    pub fn note(&mut self, now_ms: u64, bytes: u64) {
        let mib = u32::try_from(bytes >> 20).unwrap_or(u32::MAX);
        for ring in &mut self.0 {
            ring.note(now_ms / u64::from(ring.period_ms), mib);
        }
    }

    /// Each scale's period and its finished floors in MiB, oldest first.
    pub fn scales(&self) -> impl Iterator<Item = (u32, Vec<u32>)> {
        let finished = self.0.iter().filter(|ring| !ring.closed.is_empty());
        finished.map(|ring| (ring.period_ms, ring.closed.iter().copied().collect()))
    }
}

impl Ring {
    fn note(&mut self, period: u64, mib: u32) {
        self.open = Some(match self.open {
            Some((open, floor)) if period <= open => (open, floor.min(mib)),
            Some((open, floor)) => {
                // Periods with no reading repeat the floor before them, which keeps time linear.
                let elapsed = (period - open).min(LENGTH as u64) as usize;
                self.closed.extend(std::iter::repeat_n(floor, elapsed));
                self.closed.drain(..self.closed.len().saturating_sub(LENGTH));
                (period, mib)
            }
            None => (period, mib),
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_the_lowest_of_each_period_and_fills_gaps() {
        let mut floors = Floors::default();
        for (ms, mib) in [(0, 9), (500, 4), (1_000, 7), (3_200, 8), (4_000, 1)] {
            floors.note(ms, mib << 20);
        }
        assert_eq!(floors.scales().collect::<Vec<_>>(), [(1_000, vec![4, 7, 7, 8])]);
    }

    #[test]
    fn stays_bounded() {
        let mut floors = Floors::default();
        for hour in 0..100 {
            floors.note(hour * 3_600_000, 0);
        }
        assert!(floors.scales().all(|(_, floors)| floors.len() == LENGTH));
    }
}
