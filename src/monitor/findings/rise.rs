//! Whether a floor is rising, and how fast.
//!
//! Noise only ever lifts a floor, so a fitted line would follow the noise. Instead the latest floors
//! are cut into equal parts and the lowest of each is taken. A leak lifts every one of those by a
//! like amount; warm-up, a single step and anything that is given back do not. Parts of every length
//! are tried, since a staircase shows only in parts as long as its steps.

use itertools::Itertools;

use crate::monitor::sample::Floors;

const PARTS: usize = 8;
/// In MiB. Workspaces and lazily loaded kernels add less.
const LEAST_RISE: f64 = 64.0;
/// A job may be loading its model for this long.
const WARM_UP_MS: u64 = 30_000;
/// A rise shorter than this may be one turn of a loop, such as a KV cache filling.
const TURN_MS: u64 = 240_000;

#[derive(Clone, Copy, Debug)]
pub struct Rise {
    pub mib_per_minute: f64,
    /// The span of time that shows it.
    pub over_ms: u64,
}

/// The rise over the shortest span that shows one, since that has the latest rate.
pub fn find(rings: &[Floors], now_mib: f64) -> Option<Rise> {
    let rings = || rings.iter().filter(|ring| ring.period_ms > 0);
    let in_ring = |ring: &Floors| {
        let period = u64::from(ring.period_ms);
        // The shorter a floor's period, the more of them it takes to catch a sawtooth at its lowest.
        let shortest = (30_000 / period).clamp(1, 5) as usize;
        (shortest..=ring.mib.len() / PARTS).find_map(|length| {
            let (before, window) = ring.mib.split_at(ring.mib.len() - length * PARTS);
            let over_ms = window.len() as u64 * period;
            let is_young = over_ms < TURN_MS && (before.len() as u64) * period < WARM_UP_MS;
            let step = step(window, is_young && length == shortest, now_mib)?;
            let may_be_a_turn = over_ms < TURN_MS && rings().any(|ring| recent_fall(ring) > step);
            let mib_per_minute = step * 60_000.0 / (length as u64 * period) as f64;
            (!may_be_a_turn).then_some(Rise { mib_per_minute, over_ms })
        })
    };
    rings().filter_map(in_ring).min_by_key(|rise| rise.over_ms)
}

/// The whole climb that a rise is the latest part of.
#[derive(Clone, Copy, Debug, Default)]
pub struct Climb {
    pub ms: u64,
    pub mib: f64,
    /// The floors show nothing of the time before it.
    pub fills_history: bool,
}

/// The longest span up to now over which the floor has gained at about this rise's rate.
pub fn climb(rings: &[Floors], rise: Rise) -> Climb {
    let history_ms = |ring: &Floors| ring.mib.len().saturating_sub(1) as u64 * u64::from(ring.period_ms);
    let longest_ms = rings.iter().map(history_ms).max().unwrap_or(0);
    let keeps_pace =
        |span: &Climb| (0.75..1.25).contains(&(span.mib * 60_000.0 / span.ms as f64 / rise.mib_per_minute));
    let in_ring = |ring: &Floors| {
        let last = ring.mib.last().copied().unwrap_or(0);
        let spans = ring.mib.iter().rev().zip(0..).map(|(&mib, periods)| {
            let ms = periods * u64::from(ring.period_ms);
            Climb { ms, mib: last.saturating_sub(mib).into(), fills_history: ms == longest_ms }
        });
        // Over a shorter span, the size of a step hides the pace.
        spans.skip_while(|span| span.ms < rise.over_ms / 2).take_while(keeps_pace).last()
    };
    rings.iter().filter_map(in_ring).max_by_key(|span| span.ms).unwrap_or_default()
}

/// The MiB gained from one part of the window to the next, if that is steady and goes on.
fn step(window: &[u32], may_be_loading: bool, now_mib: f64) -> Option<f64> {
    let length = window.len() / PARTS;
    let lows: Vec<f64> = window.chunks(length).map(lowest).collect();
    let steps: Vec<f64> = lows.windows(2).map(|pair| pair[1] - pair[0]).collect();
    let usual = sorted(steps.iter().copied())[steps.len() / 2];
    if usual <= 0.0 || steps.iter().any(|&step| step < usual / 3.0) {
        return None;
    }
    // One great step, such as loading the model, is no part of the rate.
    let ordinary: Vec<f64> = steps.iter().copied().filter(|&step| step <= 2.5 * usual).collect();
    let step = mean(&ordinary);
    let doubts: Vec<f64> = window.chunks(length).map(|part| doubt(part, step / length as f64)).collect();
    let is_clear =
        step * steps.len() as f64 >= LEAST_RISE && sorted(doubts.iter().copied())[PARTS / 2] <= step / 2.0;
    // Loading that has just given way to a sawtooth can pass for one more step, but not a clean one.
    let is_past_loading = !may_be_loading
        || (doubts[PARTS - 2..].iter().all(|&doubt| doubt <= step / 8.0) && steps[PARTS - 2] >= 0.7 * usual);
    let is_kept = now_mib >= lows[PARTS - 2];
    (is_clear && is_past_loading && is_kept && !has_stalled(window)).then_some(step)
}

/// How far a part's lowest floor is from being borne out by a second, once the slope is taken off.
fn doubt(part: &[u32], slope: f64) -> f64 {
    let level = sorted(part.iter().zip(0..).map(|(&mib, place)| f64::from(mib) - slope * f64::from(place)));
    level.get((part.len() / 4).max(1)).map_or(0.0, |next| next - level[0])
}

/// Whether the floor has now been level for much longer than it ever paused on its way up.
fn has_stalled(window: &[u32]) -> bool {
    let newest_first = window.iter().rev().scan(u32::MAX, |kept, &mib| {
        *kept = mib.min(*kept);
        Some(*kept)
    });
    let kept: Vec<u32> = newest_first.collect();
    let mut pauses = kept.chunk_by(|a, b| a == b).map(<[u32]>::len);
    pauses.next().unwrap_or(0) > 2 * pauses.max().unwrap_or(0) + 1
}

/// The most MiB that the floor has given back within the length of a turn.
fn recent_fall(ring: &Floors) -> f64 {
    let period = u64::from(ring.period_ms);
    let recent = &ring.mib[ring.mib.len().saturating_sub((TURN_MS / period) as usize)..];
    let lows = recent.rchunks_exact((5_000 / period).max(1) as usize).rev().map(lowest);
    lows.fold((0.0, 0.0), |(top, fall): (f64, f64), low| (top.max(low), fall.max(top - low))).1
}

fn lowest(floors: &[u32]) -> f64 {
    floors.iter().copied().min().unwrap_or(0).into()
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    values.sorted_by(f64::total_cmp).collect()
}
