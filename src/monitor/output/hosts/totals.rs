//! Adds rows up for the overview of several hosts: by host, by user, and by job.
//!
//! A sum says when it is only a bound, and is a dash when none of its parts is known.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};

use itertools::Itertools;

use crate::monitor::findings::reclaim::reclaimable;
use crate::monitor::model::{Look, Row};
use crate::monitor::output::columns::UNKNOWN;
use crate::monitor::output::selection::Selection;
use crate::monitor::sample::Process;
use crate::monitor::text::Text;
use crate::monitor::units::Bytes;

#[derive(Clone, Copy, Debug, Default)]
pub struct Sum {
    known: Option<Bytes>,
    /// A part is unknown, so the truth may be more.
    may_be_more: bool,
    /// A part is an upper bound.
    may_be_less: bool,
}

impl Sum {
    pub fn add(&mut self, size: Option<Bytes>) {
        self.join(Self { known: size, may_be_more: size.is_none(), may_be_less: false });
    }

    pub fn join(&mut self, other: Self) {
        self.known = self.known.into_iter().chain(other.known).reduce(|a, b| a + b);
        self.may_be_more |= other.may_be_more;
        self.may_be_less |= other.may_be_less;
    }

    pub fn bytes(self) -> Bytes {
        self.known.unwrap_or_default()
    }
}

impl Display for Sum {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mark = match (self.may_be_more, self.may_be_less) {
            (true, _) if self.bytes() == Bytes::ZERO => return formatter.pad(UNKNOWN),
            (true, true) => "~",
            (true, false) => "≥",
            (false, true) => "≤",
            (false, false) => "",
        };
        formatter.pad(&format!("{mark}{}", self.bytes().short()))
    }
}

/// What some rows come to, on any number of hosts. A host is its place in the list.
#[derive(Debug, Default)]
pub struct Totals {
    pub hosts: BTreeSet<usize>,
    pub gpus: BTreeSet<(usize, u32)>,
    pub ranks: BTreeSet<u32>,
    pub used: Sum,
    pub live: Sum,
    pub reclaimable: Sum,
    /// That of the first row.
    pub command: Option<Text>,
}

impl Totals {
    pub fn add(&mut self, host: usize, look: &Look, row: &Row) {
        let is_fresh = look.model.gpu(row.gpu).is_some_and(|gpu| gpu.error.is_none());
        let process = look.model.named_process(row);
        self.hosts.insert(host);
        self.gpus.insert((host, row.gpu));
        self.ranks.extend(process.and_then(Process::rank));
        self.command = self.command.take().or_else(|| Some(process?.title().clone()));
        self.used.add(row.used.filter(|_| is_fresh));
        // What a dead process left holds no live tensor.
        let live =
            row.fresh_split().map(|split| split.live).or((!row.held_by.is_empty()).then_some(Bytes::ZERO));
        self.live.add(live.filter(|_| is_fresh));
        let share = reclaimable(look, row).filter(|_| is_fresh);
        self.reclaimable.add(share.map(|(_, size, _)| size));
        self.reclaimable.may_be_less |=
            share.is_some_and(|(_, size, is_exact)| !is_exact && size > Bytes::ZERO);
    }
}

/// A job: its user, and the name by which its ranks are known on every host.
pub type Job = (Text, String);

/// The looks of the hosts that have one, each with its place.
pub type Looks<'a> = [(usize, &'a Look)];

/// The largest first. Rows whose owner is unknown are under a dash.
pub fn by_user(looks: &Looks, selection: &Selection) -> Vec<(Text, Totals)> {
    group(looks, selection, |process| Some(process.map_or(UNKNOWN.into(), Process::user_name)))
}

/// The largest first. A process that is part of no known job is left out.
pub fn by_job(looks: &Looks, selection: &Selection) -> Vec<(Job, Totals)> {
    group(looks, selection, |process| Some((process?.user_name(), job_name(process?)?)))
}

fn group<K: Ord>(
    looks: &Looks,
    selection: &Selection,
    key: impl Fn(Option<&Process>) -> Option<K>,
) -> Vec<(K, Totals)> {
    let mut groups: BTreeMap<K, Totals> = BTreeMap::new();
    for &(host, look) in looks {
        for row in selection.rows(look) {
            let Some(key) = key(look.model.named_process(row)) else { continue };
            groups.entry(key).or_default().add(host, look, row);
        }
    }
    // Whole GiB, so that the order does not flicker.
    groups.into_iter().sorted_by_key(|(_, totals)| std::cmp::Reverse(totals.used.bytes().0 >> 30)).collect()
}

/// Slurm's number, or else the address at which the ranks meet. A loopback address is another on each host.
fn job_name(process: &Process) -> Option<String> {
    let is_shared =
        |host: &&Text| !["localhost", "127.", "::1", "0.0.0.0"].iter().any(|own| host.starts_with(own));
    let store = process.variable("MASTER_ADDR").filter(is_shared).zip(process.variable("MASTER_PORT"));
    let slurm = process.slurm_job.as_ref().map(|job| format!("slurm {job}"));
    slurm.or(store.map(|(host, port)| format!("{host}:{port}")))
}
