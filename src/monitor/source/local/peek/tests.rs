//! The search, on built layouts and on random and damaged memory.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const MIB: u64 = 1 << 20;
const BASE: u64 = 0x10_0000;
const CONTEXT: u64 = 600 * MIB;

/// Words at `BASE`.
#[derive(Clone, Debug)]
struct Built(Vec<u64>);

impl Memory for Built {
    fn read(&self, address: u64, bytes: &mut [u8]) -> usize {
        let start = usize::try_from(address.wrapping_sub(BASE)).unwrap_or(usize::MAX);
        let available = self.0.iter().skip(start / 8).flat_map(|word| word.to_le_bytes()).skip(start % 8);
        bytes.iter_mut().zip(available).map(|(to, from)| *to = from).count()
    }
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Allocate(u64),
    Free(usize),
    EmptyCache,
    ResetPeaks,
    ResetTotals,
}

/// Keeps PyTorch's nine groups for an allocator that gives every block a segment of its own.
#[derive(Clone, Default)]
struct Device {
    groups: [[[u64; 4]; 3]; 9],
    live: Vec<u64>,
    cached: Vec<u64>,
}

impl Device {
    fn change(&mut self, size: u64, rises: bool, (group, amount): (usize, u64)) {
        for pool in [0, 1 + usize::from(size > MIB)] {
            let [current, peak, total_in, total_out] = &mut self.groups[group][pool];
            *current = if rises { *current + amount } else { *current - amount };
            *if rises { total_in } else { total_out } += amount;
            *peak = (*peak).max(*current);
        }
    }

    fn block(&mut self, size: u64, rises: bool) {
        let (block, segment) = (size.next_multiple_of(512), size.next_multiple_of(2 * MIB));
        for amount in [
            (0, 1),
            (2, 1),
            (3, u64::from(block < segment)),
            (4, block),
            (6, block),
            (7, segment - block),
            (8, size),
        ] {
            self.change(size, rises, amount);
        }
    }

    fn segment(&mut self, size: u64, rises: bool) {
        self.change(size, rises, (1, 1));
        self.change(size, rises, (5, size.next_multiple_of(2 * MIB)));
    }

    fn after(steps: &[Step]) -> Self {
        let mut device = Self::default();
        for &step in steps {
            match step {
                Step::Allocate(size) => {
                    device.segment(size, true);
                    device.block(size, true);
                    device.live.push(size);
                }
                Step::Free(which) if !device.live.is_empty() => {
                    let size = device.live.remove(which % device.live.len());
                    device.block(size, false);
                    device.cached.push(size);
                }
                Step::Free(_) => {}
                Step::EmptyCache => std::mem::take(&mut device.cached)
                    .into_iter()
                    .for_each(|size| device.segment(size, false)),
                Step::ResetPeaks => {
                    device.groups.iter_mut().flatten().for_each(|counter| counter[1] = counter[0])
                }
                Step::ResetTotals => {
                    device.groups.iter_mut().flatten().for_each(|counter| counter[2..].fill(0))
                }
            }
        }
        device
    }

    fn truth(&self) -> (u64, u64) {
        (self.groups[4][0][0], self.groups[5][0][0])
    }
}

/// In words: the vector's place, the counters' place, the gap, and the place of `max_split_size` in the tail.
type Shape = (usize, usize, usize, usize);

const RELEASES: [Shape; 4] =
    [(0x50 / 8, 5, 0, 10), (0x57f0 / 8, 5, 0, 13), (0x5838 / 8, 5, 4, 14), (0x5838 / 8, 8, 4, 14)];
const ALLOCATOR: usize = 32;
const OBJECTS: usize = 3_200;

fn build(backend: &str, (vector, offset, gap, split_limit_at): Shape, devices: &[Device]) -> Built {
    let at = |place: usize| BASE + 8 * place as u64;
    let mut words = vec![0; OBJECTS + 400 * devices.len()];
    // The symbol, a type_info, the slot before a vtable, and the name.
    (words[0], words[2], words[3], words[ALLOCATOR]) = (at(ALLOCATOR), at(8), at(1), at(4));
    for (place, byte) in backend.bytes().enumerate() {
        words[8 + place / 8] |= u64::from(byte) << (8 * (place % 8));
    }
    words[ALLOCATOR + vector..][..3].copy_from_slice(&[
        at(20),
        at(20 + devices.len()),
        at(20 + devices.len()),
    ]);
    for (ordinal, device) in devices.iter().enumerate() {
        let object = OBJECTS + 400 * ordinal;
        words[20 + ordinal] = at(object);
        for (place, &word) in device.groups.as_flattened().as_flattened().iter().enumerate() {
            words[object + offset + place + if place < 72 { 0 } else { gap }] = word;
        }
        words[object + offset + 108 + gap + split_limit_at] = u64::MAX;
    }
    Built(words)
}

const NATIVE: &str = "N3c104cuda20CUDACachingAllocator6Native22NativeCachingAllocatorE";

fn figures(memory: &Built, devices: &[Device]) -> Result<Vec<(u64, u64)>, PeekFailure> {
    let used = CONTEXT + devices.iter().map(|device| device.truth().1).sum::<u64>();
    let layout = search::locate(memory, BASE, Some(used))?;
    Ok(read_counters(memory, &layout)?.iter().map(|counters| (counters.live, counters.held)).collect())
}

fn truth(devices: &[Device]) -> Vec<(u64, u64)> {
    devices.iter().map(Device::truth).collect()
}

#[test]
fn every_known_release_is_read_at_every_awkward_moment() {
    use Step::*;
    let small = Allocate(1);
    let histories: [&[Step]; 6] = [
        &[small, Allocate(300 * MIB)],
        &[small, Free(0), EmptyCache],
        &[Allocate(20 * MIB), Free(0), EmptyCache],
        &[small, ResetTotals],
        &[small, Allocate(9 * MIB), Free(1), ResetPeaks, ResetTotals, small],
        &[small, Free(0), ResetPeaks, ResetTotals],
    ];
    for (shape, history) in RELEASES.into_iter().flat_map(|shape| histories.map(|history| (shape, history))) {
        let devices = [Device::default(), Device::after(history)];
        assert_eq!(
            figures(&build(NATIVE, shape, &devices), &devices),
            Ok(truth(&devices)),
            "{shape:?} {history:?}"
        );
    }
}

#[test]
fn an_unknown_release_is_read_once_its_counters_or_the_driver_settle_the_place() {
    let read = |history: &[Step]| {
        let devices = [Device::after(history)];
        figures(&build(NATIVE, (999, 17, 8, 16), &devices), &devices).map(|found| found == truth(&devices))
    };
    assert_eq!(read(&[Step::Allocate(MIB)]), Err(PeekFailure::Ambiguous));
    assert_eq!(read(&[Step::Allocate(MIB), Step::Allocate(MIB), Step::Free(0)]), Ok(true));
    assert_eq!(read(&[Step::Allocate(9_000 * MIB)]), Ok(true));
}

#[test]
fn other_backends_and_blank_counters_give_their_reasons() {
    let failure = |backend, history: &[Step]| {
        figures(&build(backend, RELEASES[2], &[Device::after(history)]), &[]).unwrap_err()
    };
    assert_eq!(failure(NATIVE, &[]), PeekFailure::NothingYet);
    assert_eq!(
        failure("N15CudaMallocAsync24CudaMallocAsyncAllocatorE", &[Step::Allocate(1)]),
        PeekFailure::AsyncBackend
    );
    assert_eq!(failure("N22CUDAPluggableAllocatorE", &[Step::Allocate(1)]), PeekFailure::OtherBackend);
}

fn histories() -> impl Strategy<Value = Vec<Device>> {
    let step = prop_oneof![
        3 => prop_oneof![1..2 * MIB, (1..400u64).prop_map(|count| 2 * MIB * count)].prop_map(Step::Allocate),
        3 => any::<usize>().prop_map(Step::Free),
        2 => Just(Step::EmptyCache),
        1 => Just(Step::ResetPeaks),
        1 => Just(Step::ResetTotals),
    ];
    prop::collection::vec(prop::collection::vec(step, 0..8).prop_map(|steps| Device::after(&steps)), 1..3)
}

impl std::fmt::Debug for Device {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{:?}", self.groups)
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_known_release_is_always_read(devices in histories(), shape in prop::sample::select(&RELEASES[..])) {
        let is_blank = devices.iter().all(|device| device.groups[5][0][1] == 0 && device.groups[0][0][2] == 0);
        let found = figures(&build(NATIVE, shape, &devices), &devices);
        prop_assert_eq!(found.ok(), (!is_blank).then(|| truth(&devices)));
    }

    #[test]
    fn no_layout_gives_a_wrong_figure(devices in histories(), shape in (1..3_000usize, 0..12usize, 0..5usize, 2..20usize)) {
        let shape = (shape.0, shape.1, 4 * shape.2, shape.3);
        // A layout that is a known one word for word, only further along, cannot be told from it.
        let is_shifted_copy = |&(offset, gap, split_limit_at): &(usize, usize, usize)| offset != shape.1 && offset + gap + split_limit_at == shape.1 + shape.2 + shape.3;
        prop_assume!(!search::KNOWN.iter().any(is_shifted_copy));
        if let Ok(found) = figures(&build(NATIVE, shape, &devices), &devices) {
            prop_assert_eq!(found, truth(&devices));
        }
    }

    #[test]
    fn damage_never_gives_a_wrong_figure(devices in histories(), hits in prop::collection::vec((0..130usize, any::<u64>(), 0..64u32), 1..4)) {
        let mut memory = build(NATIVE, RELEASES[2], &devices);
        for (place, word, shift) in hits {
            memory.0[OBJECTS + place] = word >> shift;
        }
        if let Ok(found) = figures(&memory, &devices) {
            prop_assert_eq!(found, truth(&devices));
        }
    }

    #[test]
    fn random_memory_is_never_recognised(
        words in prop::collection::vec(prop_oneof![Just(0), any::<u64>(), 0..9u64, (0..600u64).prop_map(|place| BASE + 8 * place)], 600),
    ) {
        let mut memory = build(NATIVE, RELEASES[0], &[]);
        memory.0.splice(ALLOCATOR + 1.., words.clone());
        prop_assert!(figures(&memory, &[]).is_err());

        let mut image = Built(words);
        (image.0[0], image.0[4]) = (u64::from_le_bytes(*b"\x7fELF\x02\x01\x01\0"), 64);
        prop_assert_eq!(symbols::find(&image, BASE, SYMBOL), None);
    }
}
