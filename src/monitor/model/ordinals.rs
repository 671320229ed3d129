//! Works out which of a process's CUDA ordinals is which GPU, for counters that were peeked at.
//!
//! The evidence is where the driver lists the process and for how much, which device files it
//! holds, and the variables that order its GPUs. Where that leaves a choice, there is no answer.

use std::collections::BTreeMap;

use super::Row;
use crate::monitor::sample::{Gpu, PoolStats, Process, Sample};
use crate::monitor::text::Text;
use crate::monitor::units::Bytes;

type Variables = BTreeMap<Text, Text>;

/// Bounds the search for assignments by size, which many look-alike GPUs would make endless.
const MOST_STEPS: u32 = 10_000;

/// The pool behind each of `rows`, which are all the process's, or `None` where it cannot be told.
pub fn pools_of(
    sample: &Sample,
    process: &Process,
    pools: &[PoolStats],
    now: Option<&Variables>,
    rows: &[&Row],
) -> Vec<Option<PoolStats>> {
    let is_busy = |pool: &&PoolStats| pool.live + pool.cached > Bytes::ZERO;
    let fits = |pool: &PoolStats, row: &Row| row.used.is_none_or(|used| pool.live + pool.cached <= used);

    // The variables may have been changed in code, before CUDA read them or after.
    let orders = now.into_iter().flat_map(|now| [now, &process.environment]);
    let mut readings: Vec<Vec<Option<&PoolStats>>> = orders
        .filter_map(|variables| order(sample, process, variables, pools.len()))
        .map(|order| {
            rows.iter().map(|row| Some(&pools[order.iter().position(|&gpu| gpu == row.gpu)?])).collect()
        })
        .filter(|reading: &Vec<_>| {
            reading.iter().flatten().copied().filter(is_busy).count() == pools.iter().filter(is_busy).count()
        })
        .collect();
    readings.dedup();
    let had_readings = !readings.is_empty();
    readings.retain(|reading| {
        reading.iter().zip(rows).all(|(pool, row)| pool.is_none_or(|pool| fits(pool, row)))
    });
    // Either the variables mislead or the sizes were read at a bad moment, and we cannot tell which.
    if had_readings && readings.is_empty() && rows.len() > 1 {
        return vec![None; rows.len()];
    }
    if let [reading] = &readings[..] {
        return reading.iter().map(|pool| pool.cloned()).collect();
    }

    // A GPU that does not list its processes could be where any of the memory is.
    let is_unlisted = |gpu: &Gpu| !gpu.has_sound_listings() && process.holds(gpu.minor) == Some(true);
    let (busy, idle): (Vec<&PoolStats>, Vec<&PoolStats>) = pools.iter().partition(is_busy);
    let places = match rows {
        _ if pools.len() > 1 && sample.gpus.iter().any(is_unlisted) => None,
        // Whether the size fits is then the row's own check, with its own message.
        [_] if busy.len() == 1 => Some(vec![0]),
        _ => only_assignment(&busy, rows, &fits),
    };
    let Some(places) = places else { return vec![None; rows.len()] };
    // Every other row has an empty pool. Only its peaks may be in doubt.
    let empty = match idle.iter().filter(|pool| pool.peak_held > Bytes::ZERO).collect::<Vec<_>>()[..] {
        [] => idle.first().copied(),
        [&only] if rows.len() == busy.len() + 1 => Some(only),
        _ => None,
    };
    (0..rows.len())
        .map(|row| places.iter().position(|&place| place == row).map(|which| busy[which]).or(empty).cloned())
        .collect()
}

/// The row of each pool, if the sizes allow just one way to give each a row of its own.
fn only_assignment(
    pools: &[&PoolStats],
    rows: &[&Row],
    fits: &dyn Fn(&PoolStats, &Row) -> bool,
) -> Option<Vec<usize>> {
    let (mut partial, mut complete) = (vec![Vec::new()], Vec::new());
    for _ in 0..MOST_STEPS {
        let Some(places) = partial.pop().filter(|_| complete.len() < 2) else {
            return complete.pop().filter(|_| complete.is_empty());
        };
        match pools.get(places.len()) {
            None => complete.push(places),
            Some(pool) => {
                let free =
                    (0..rows.len()).filter(|place| !places.contains(place) && fits(pool, rows[*place]));
                partial.extend(free.map(|place| [&places[..], &[place]].concat()));
            }
        }
    }
    None
}

/// The GPU of each of `count` ordinals, as CUDA would number them under these variables.
fn order(sample: &Sample, process: &Process, variables: &Variables, count: usize) -> Option<Vec<u32>> {
    let variable = |name: &str| variables.get(&Text::from(name)).map(|value| value.trim());
    // Its device files, unlike the host's list, are what a container or a cgroup lets it see.
    let opened: Vec<&Gpu> = sample
        .gpus
        .iter()
        .filter(|gpu| gpu.minor.is_some() && process.holds(gpu.minor) == Some(true))
        .collect();
    // By default CUDA puts the fastest first, which is the bus order only among equals.
    let is_in_bus_order = variable("CUDA_DEVICE_ORDER") == Some("PCI_BUS_ID")
        || opened.iter().all(|gpu| gpu.name == opened[0].name);
    let is_whole =
        process.files.as_ref()?.devices.len() == opened.len() && opened.iter().all(|gpu| gpu.mig.is_empty());

    let entries: Vec<&str> = variable("CUDA_VISIBLE_DEVICES")
        .into_iter()
        .flat_map(|list| list.split(','))
        .map(str::trim)
        .filter(|entry| !entry.is_empty())
        .collect();
    let by_uuid = |entry: &&str| {
        let mut named =
            sample.gpus.iter().filter(|gpu| gpu.uuid.as_ref().is_some_and(|uuid| uuid.starts_with(entry)));
        named.next().filter(|_| named.next().is_none()).map(|gpu| gpu.index)
    };
    let order: Vec<u32> = match entries.iter().map(|entry| entry.parse().ok()).collect::<Option<Vec<usize>>>()
    {
        None => entries.iter().map(by_uuid).collect::<Option<_>>()?,
        Some(_) if !is_in_bus_order || !is_whole => return None,
        Some(indices) if indices.is_empty() => opened.iter().map(|gpu| gpu.index).collect(),
        // It has opened either its visible GPUs alone, or all that it may.
        Some(indices) if indices.len() == opened.len() => indices
            .iter()
            .map(|index| opened[indices.iter().filter(|&other| other < index).count()].index)
            .collect(),
        Some(indices) => {
            indices.iter().map(|&index| Some(opened.get(index)?.index)).collect::<Option<_>>()?
        }
    };
    (order.len() == count).then_some(order)
}

#[cfg(test)]
mod tests {
    use crate::monitor::sample::{Peek, PoolStats};
    use crate::monitor::scene::{Scene, uuid};
    use crate::monitor::units::Bytes;

    struct Case<'a> {
        /// Each ordinal's live MiB.
        live: &'a [u64],
        /// The GPUs that list it, with their MiB.
        listed: &'a [(u32, u64)],
        opened: &'a [u32],
        at_start: &'a str,
        /// `None` if its present variables could not be read.
        now: Option<&'a str>,
    }

    const PAIR: Case = Case {
        live: &[100, 200],
        listed: &[(1, 900), (3, 900)],
        opened: &[1, 3],
        at_start: "",
        now: Some(""),
    };

    impl Case<'_> {
        fn shown_on(&self, mut scene: Scene) -> Vec<Option<u64>> {
            let variables = |text: &str| {
                text.split(' ')
                    .filter_map(|pair| pair.split_once('='))
                    .map(|(name, value)| (format!("CUDA_{name}").into(), value.into()))
                    .collect()
            };
            let pools = self
                .live
                .iter()
                .map(|&mib| PoolStats { live: Bytes::mib(mib), ..PoolStats::default() })
                .collect();
            let job = scene.process(100, 50, "python train.py").with(|process| {
                process.environment = variables(self.at_start);
                process.peek = Some(Peek::Counters { pools, variables: self.now.map(variables) });
            });
            let job = self.opened.iter().fold(job, |job, &gpu| job.holds(gpu));
            self.listed.iter().fold(job, |job, &(gpu, mib)| job.uses(gpu, mib));
            scene.look().model.rows.iter().map(|row| row.split().map(|split| split.live.0 >> 20)).collect()
        }

        fn shown(&self) -> Vec<Option<u64>> {
            self.shown_on(Scene::new(4))
        }
    }

    fn under(variables: &str) -> Case<'_> {
        Case { at_start: variables, now: Some(variables), ..PAIR }
    }

    #[test]
    fn indices_uuids_and_containers_give_the_order() {
        let uuids = format!("VISIBLE_DEVICES=GPU-{},GPU-{}", uuid(3), uuid(1));
        for reversed in ["VISIBLE_DEVICES=3,1", "VISIBLE_DEVICES=1,0", &uuids] {
            assert_eq!(under(reversed).shown(), [Some(200), Some(100)], "{reversed}");
        }
        assert_eq!(PAIR.shown(), [Some(100), Some(200)]);
        assert_eq!(
            Case { opened: &[0, 1, 2, 3], ..under("VISIBLE_DEVICES=3,1") }.shown(),
            [Some(200), Some(100)]
        );
    }

    #[test]
    fn a_variable_set_in_code_counts_unless_both_readings_fit() {
        let changed = Case { now: Some("VISIBLE_DEVICES=3,1"), ..PAIR };
        assert_eq!(Case { opened: &[0, 1, 2, 3], ..changed }.shown(), [Some(200), Some(100)]);
        assert_eq!(changed.shown(), [None, None]);
        assert_eq!(
            Case { live: &[100, 2_000], listed: &[(1, 2_600), (3, 700)], ..changed }.shown(),
            [Some(2_000), Some(100)]
        );
    }

    #[test]
    fn an_order_that_one_gpu_contradicts_is_used_for_none() {
        assert_eq!(
            Case { live: &[3_000, 100], listed: &[(1, 700), (3, 3_600)], ..PAIR }.shown(),
            [None, None]
        );
    }

    #[test]
    fn unlike_gpus_need_the_bus_order_or_telling_sizes() {
        let mut mixed = Scene::new(4);
        mixed.0.gpus[1].name = Some("NVIDIA T4".into());
        assert_eq!(PAIR.shown_on(mixed.clone()), [None, None]);
        assert_eq!(under("DEVICE_ORDER=PCI_BUS_ID").shown_on(mixed.clone()), [Some(100), Some(200)]);
        assert_eq!(
            Case { live: &[5_000, 0], listed: &[(1, 500), (3, 5_600)], ..PAIR }.shown_on(mixed),
            [Some(0), Some(5_000)]
        );
    }

    #[test]
    fn one_gpu_needs_no_variables_and_is_checked_against_the_driver() {
        let lone = Case { live: &[0, 0, 700, 0], listed: &[(3, 1_300)], opened: &[], now: None, ..PAIR };
        assert_eq!(lone.shown(), [Some(700)]);
        assert_eq!(Case { listed: &[(3, 600)], ..lone }.shown(), [None]);
        assert_eq!(Case { live: &[100, 200], ..lone }.shown(), [None]);
    }
}
