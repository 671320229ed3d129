//! Finds the names in a list of hosts that lead to a machine which another name already stands for.

use std::collections::BTreeSet;

use crate::monitor::sample::Sample;
use crate::monitor::text::Text;

/// What tells one machine from another: the UUIDs of its GPUs and MIG instances.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Machine(BTreeSet<Text>);

impl Machine {
    pub fn of(sample: &Sample) -> Self {
        let instances = sample.gpus.iter().flat_map(|gpu| &gpu.mig).map(|instance| &instance.uuid);
        Self(sample.gpus.iter().map(|gpu| &gpu.uuid).chain(instances).flatten().cloned().collect())
    }
}

/// For each host, the place of the one that stands for its GPUs, if that is another. It is the first that
/// sees the most of them, since a login may be confined to some. A host that gave no answer has no GPUs.
pub fn same_as(machines: &[&Machine]) -> Vec<Option<usize>> {
    let standing_for = |(place, Machine(own)): (usize, &Machine)| {
        let covering =
            machines.iter().enumerate().filter(|(_, other)| !own.is_empty() && own.is_subset(&other.0));
        let (first, _) = covering.min_by_key(|(_, other)| std::cmp::Reverse(other.0.len()))?;
        (first != place).then_some(first)
    };
    machines.iter().copied().enumerate().map(standing_for).collect()
}

pub fn sentence(other: &Text) -> String {
    format!("the same GPUs as {other}, and counted there")
}
