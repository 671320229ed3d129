//! A ledger, every byte of which its job controls.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use proptest::prelude::*;
use rustix::fs::{MemfdFlags, OFlags};

use super::recording::show;
use super::{config, is_plain, number};
use crate::channel::ledger::{self as layout, Field};
use crate::channel::server::seal;
use crate::monitor::action::holders::Holdings;
use crate::monitor::channel::ledger::Ledger;
use crate::monitor::model::Watch;
use crate::monitor::model::breakdown::{compared, parts_of};
use crate::monitor::model::oom::{native, parse};
use crate::monitor::output::holders;
use crate::monitor::sample::Process;
use crate::monitor::scene::Scene;

const STRINGS: &[u8] = b"\0cuMemAlloc\0\x1b[2J/libnccl.so\0_ZN1aIS_S_E1bEv\0\xff\n-packages/\0";

proptest! {
    #![proptest_config(config(200))]

    #[test]
    fn any_ledger_is_shown_safely(
        header in prop::collection::vec(prop_oneof![number(), 0..4u64], 24),
        counts in prop::collection::vec(prop_oneof![number(), 0..1u64 << 30], 12),
        origins in prop::collection::vec(prop_oneof![Just(0), 0..64u32], 40),
    ) {
        let file = File::from(rustix::fs::memfd_create(layout::NAME, MemfdFlags::ALLOW_SEALING).unwrap());
        file.set_len(layout::SIZE as u64).unwrap();
        let write = |place: usize, bytes: Vec<u8>| file.write_all_at(&bytes, place as u64).unwrap();
        write(0, [layout::MAGIC, 0].iter().chain(&header).flat_map(|word| word.to_le_bytes()).collect());
        write(8 * Field::TextLength as usize, vec![STRINGS.len() as u8]);
        write(layout::TEXT_AT, STRINGS.into());
        for (place, (counts, origin)) in counts.chunks(3).zip(origins.chunks(10)).enumerate() {
            let bytes = counts.iter().flat_map(|it| it.to_le_bytes()).chain(origin.iter().flat_map(|it| it.to_le_bytes()));
            write(layout::SITES_AT + place * size_of::<layout::Site>(), bytes.collect());
        }
        seal(&file).unwrap();
        let owner = Process { pid: std::process::id(), uid: rustix::process::geteuid().as_raw(), ..Process::default() };
        let ledger = Ledger::open(&owner, file.as_raw_fd(), OFlags::RDONLY).unwrap().read().unwrap();

        let parts = parts_of(&ledger.sites);
        for parts in [compared(&parts[..parts.len() / 2], &parts), parts] {
            let holdings = Holdings { live: None, other: Some(Ok(parts)), over_ms: None, is_late: true, has_no_pool: false };
            prop_assert!(is_plain(&holders::render("7", &holdings, false)));
        }
        let mut scene = Scene::new(1);
        scene.process(100, 50, "decoder").uses(0, 4_000).with(|job| job.ledger = Some(ledger.into()));
        let sample = scene.look().model.sample;
        let report = native::facts(&sample, &sample.processes[&100], true).map(|facts| parse(facts.to_string().as_bytes()));
        prop_assert!(report.is_none_or(|report| report.is_ok()));
        show(&mut Watch::default(), sample);
    }
}
