//! Breaks a process's other memory down by library and purpose, from what its native part has counted.
//!
//! The ledger has all that the driver took, so the allocators' pools come out first. What it did not see is one
//! unknown part. If it claims more than the driver charges, there is no breakdown. `words` says what each part is.

mod libraries;
#[cfg(test)]
mod tests;
mod words;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use self::libraries::label;
use crate::monitor::sample::PoolStats;
use crate::monitor::sample::ledger::{Ledger, Location, Site, What};
use crate::monitor::text::Text;
use crate::monitor::units::Bytes;

/// The driver charges a process a little that it never asks for by name.
const TOLERANCE: Bytes = Bytes::mib(4);

/// Its serialised form is part of the JSON contract.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub library: Option<Text>,
    pub what: What,
    pub bytes: Bytes,
    /// How many blocks the driver took for it.
    pub count: Option<u64>,
    pub place: Option<Location>,
    /// The innermost Python package that was on the stack.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub package: Option<Text>,
    /// Between two looks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grown: Option<i64>,
}

#[derive(Clone, Debug, Default)]
pub struct Breakdown {
    /// Largest first. They add up to other, or to used where no allocator reports.
    pub parts: Vec<Part>,
    /// The program's own buffers, if it has no caching allocator and all of them have been seen.
    pub live: Option<Bytes>,
    /// It has a caching allocator that does not report.
    pub has_silent_pool: bool,
}

/// Why a process that has a ledger has no breakdown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Withheld {
    #[error("the driver gives no figure to check it against")]
    NoFigure,
    #[error("a request went uncounted while one of its threads was stopped; a restart counts afresh")]
    Missed,
    #[error(
        "{counted} was counted and the driver charges {used}; look again, and if that stays, this driver's requests are \
         not understood"
    )]
    Exceeds { counted: Bytes, used: Bytes },
    #[error("its allocator's figures are not as new as the driver's; look again")]
    Unsettled,
}

/// `devices` are those of the ledger that are the row's GPU, and `pools` its allocators there.
pub fn of(
    ledger: &Ledger,
    devices: &[usize],
    used: Option<Bytes>,
    pools: &[PoolStats],
) -> Result<Breakdown, Withheld> {
    let used = used.ok_or(Withheld::NoFigure)?;
    let mut sites =
        Vec::from_iter(ledger.sites.iter().filter(|site| devices.contains(&site.device)).cloned());
    let counted: Bytes = sites.iter().map(|site| site.bytes).sum();
    if ledger.has_missed {
        return Err(Withheld::Missed);
    } else if counted > used + TOLERANCE {
        return Err(Withheld::Exceeds { counted, used });
    }
    let whole = used - pools.iter().map(|pool| pool.live + pool.cached).sum();
    // After a late start, the rest of a pool may simply be older than the ledger.
    let is_all_counted = ledger.is_from_start || counted + TOLERANCE >= used;
    pools.iter().for_each(|pool| take_out(&mut sites, pool, is_all_counted));
    let named: Bytes = sites.iter().map(|site| site.bytes).sum();
    if named > whole + TOLERANCE {
        return Err(Withheld::Unsettled);
    }
    let (mut parts, unknown) = (parts_of(&sites), whole - named);
    parts.extend((unknown > Bytes::ZERO).then(|| Part { bytes: unknown, ..Part::default() }));
    parts.sort_by_key(|part| Reverse(part.bytes));
    let has_silent_pool = pools.is_empty() && sites.iter().any(|site| libraries::pool_of(site).is_some());
    let is_all_seen = pools.is_empty() && !has_silent_pool && unknown <= TOLERANCE;
    Ok(Breakdown { parts, live: is_all_seen.then(|| own_buffers(&sites)), has_silent_pool })
}

/// What the program allocated itself, and not through one of NVIDIA's libraries.
pub fn own_buffers(sites: &[Site]) -> Bytes {
    sites.iter().filter(|site| libraries::is_own_buffer(site)).map(|site| site.bytes).sum()
}

/// Takes what an allocator holds out of the sites through which it may have come, the likeliest first.
fn take_out(sites: &mut Vec<Site>, pool: &PoolStats, is_all_counted: bool) {
    let is_of_pool =
        |site: &Site| libraries::pool_of(site).is_some_and(|backend| pool.backend.starts_with(backend));
    let is_paged = |site: &Site| {
        libraries::is_own_buffer(site) && !matches!(&*site.call, "cuMemAlloc" | "cuMemAlloc_v2")
    };
    // A graph's own allocations count in the driver's pool, and NCCL can supply a pool of PyTorch's.
    let guesses: [&dyn Fn(&Site) -> bool; 4] =
        [&is_paged, &libraries::is_own_buffer, &|site| site.what == What::Graphs, &|site| {
            site.what == What::Buffers
        }];
    // A framework's library is known by name.
    let may_guess = is_all_counted || !libraries::is_framework(&pool.backend);
    let mut left = pool.live + pool.cached;
    for is_candidate in
        [&is_of_pool as &dyn Fn(&Site) -> bool].into_iter().chain(guesses.into_iter().filter(|_| may_guess))
    {
        if left == Bytes::ZERO {
            break;
        }
        let taken = Vec::from_iter(sites.extract_if(.., |site| is_candidate(site)));
        let held: Bytes = taken.iter().map(|site| site.bytes).sum();
        // Which of their blocks are left cannot be told, so that keeps only what they have in common.
        if let Some(first) = taken.first().filter(|_| held > left) {
            let library =
                if taken.iter().all(|site| site.library == first.library) { &*first.library } else { "" };
            sites.push(Site {
                what: first.what,
                library: library.into(),
                bytes: held - left,
                ..Site::default()
            });
        }
        left = left - held;
    }
}

/// One for each library, purpose and place, largest first.
pub fn parts_of(sites: &[Site]) -> Vec<Part> {
    let mut parts = BTreeMap::<_, Part>::new();
    for site in sites {
        let package = Some(site.package.clone()).filter(|package| !package.is_empty());
        let part = Part {
            library: libraries::name(site),
            what: site.what,
            place: site.place.clone(),
            package,
            ..Part::default()
        };
        let sum = parts.entry(part.key()).or_insert(Part { count: Some(0), ..part });
        sum.bytes = sum.bytes + site.bytes;
        sum.count = sum.count.filter(|_| site.blocks > 0).map(|count| count.saturating_add(site.blocks));
    }
    let mut parts = Vec::from_iter(parts.into_values());
    parts.sort_by_key(|part| Reverse(part.bytes));
    parts
}

/// Adds up those that have the same key, such as a process's on its several GPUs. Largest first.
pub fn merged<K: Ord>(parts: impl IntoIterator<Item = Part>, key: impl Fn(&Part) -> K) -> Vec<Part> {
    let mut sums = BTreeMap::<K, Part>::new();
    for part in parts {
        let add = |sum: &mut Part| {
            (sum.bytes, sum.count) =
                (sum.bytes + part.bytes, sum.count.zip(part.count).map(|(a, b)| a.saturating_add(b)));
            sum.grown = sum.grown.zip(part.grown).map(|(a, b)| a.saturating_add(b));
        };
        sums.entry(key(&part)).and_modify(add).or_insert(part);
    }
    let mut parts = Vec::from_iter(sums.into_values());
    parts.sort_by_key(|part| Reverse((part.grown, part.bytes)));
    parts
}

/// The parts of `after` and those that have gone, each with its growth, the largest first.
pub fn compared(before: &[Part], after: &[Part]) -> Vec<Part> {
    let now = after.iter().map(|part| Part { grown: Some(part.bytes.0 as i64), ..part.clone() });
    let then = before.iter().map(|part| Part {
        bytes: Bytes::ZERO,
        count: Some(0),
        grown: Some((part.bytes.0 as i64).wrapping_neg()),
        ..part.clone()
    });
    merged(now.chain(then), Part::key)
}

impl Part {
    pub fn key(&self) -> (Option<Text>, What, Option<Location>) {
        (self.library.clone(), self.what, self.place.clone())
    }
}
