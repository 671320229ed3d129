//! A channel, every byte of which its job controls, checksums included.

use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use proptest::prelude::*;
use rustix::fs::OFlags;
use serde_json::json;
use uuid::Uuid;

use super::recording::{damaged_json, show};
use super::{config, damaged, is_plain, number, tokens};
use crate::channel::layout::{Header, STATE};
use crate::channel::mailbox::{Ask, Reply, Request};
use crate::channel::server::{create, seal};
use crate::channel::state::{History, Pool, State};
use crate::monitor::action::holders::Holdings;
use crate::monitor::channel::descriptor::Channel;
use crate::monitor::channel::replies::Report;
use crate::monitor::model::Watch;
use crate::monitor::output::holders;
use crate::monitor::sample::{Gpu, Listing, Process, Sample};
use crate::monitor::units::Bytes;

const DEVICE: Uuid = Uuid::from_bytes([7; 16]);

fn words() -> BoxedStrategy<Vec<u8>> {
    (number(), prop::sample::select(vec![4, 8]))
        .prop_map(|(word, length)| word.to_le_bytes()[..length].to_vec())
        .boxed()
}

fn state() -> Vec<u8> {
    let pool =
        Pool { device: DEVICE, live: 4 << 30, cached: 2 << 30, releasable: 1 << 20, ..Pool::default() };
    let history =
        History { device: DEVICE, period_ms: 10_000, floors_mib: (0..40).map(|step| step * 100).collect() };
    // A time in the future counts as fresh.
    State { written_ms: 1 << 60, pools: vec![pool; 2], history: vec![history], ..State::default() }.encode()
}

fn channel() -> Channel {
    let file = create(None).unwrap();
    seal(&file).unwrap();
    let owner =
        Process { pid: std::process::id(), uid: rustix::process::geteuid().as_raw(), ..Process::default() };
    Channel::open(&owner, file.as_raw_fd(), OFlags::RDWR).unwrap()
}

fn bytes_at(channel: &Channel, offset: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    channel.file.read_exact_at(&mut bytes, offset).unwrap();
    bytes
}

fn heartbeat() -> Vec<u8> {
    State { sequence: 1, ..State::default() }.encode()
}

fn frame() -> Vec<u8> {
    let channel = channel();
    STATE.write(&channel.file, &heartbeat()).unwrap();
    bytes_at(&channel, 4 << 10, 8 + heartbeat().len())
}

fn report() -> serde_json::Value {
    let note = json!({"cause": "garbage", "bytes": 1, "text": "is garbage"});
    let holder = json!({"paths": ["a", "b"], "more_paths": 1, "bytes": 9, "storages": 2, "by_kind": {"weights": 8},
                        "advice": ["Drop it."], "autograd": 1, "pinned_by_views": 1, "parts": [{"path": "a[0]", "bytes": 4}]});
    let report = json!({"live": 30, "named": 20, "by_kind": {}, "holders": [holder], "garbage": 1, "workspaces": 1,
                        "partial": "late", "opaque_graphs": false, "notes": [note], "held_ms": 5});
    serde_json::from_value::<Report>(report.clone()).expect("it is sound before it is damaged");
    report
}

proptest! {
    #![proptest_config(config(500))]

    #[test]
    fn any_state_with_a_right_checksum_can_be_shown(payload in damaged(state(), words())) {
        let channel = channel();
        STATE.write(&channel.file, &payload).unwrap();
        let channels = vec![channel.to_sample(None, channel.state())];
        let listing = Listing { pid: 7, used: Some(Bytes::mib(20_000)), compute: true, ..Listing::default() };
        let gpu = Gpu { uuid: Some(format!("GPU-{DEVICE}").into()), listings: Some(vec![listing]), ..Gpu::default() };
        let processes = [(7, Process { pid: 7, age_ms: 1 << 30, channels, ..Process::default() })].into();
        show(&mut Watch::default(), Sample { gpus: vec![gpu], processes, ..Sample::default() });
    }

    #[test]
    fn a_header_is_read_or_refused(mut header in damaged(bytes_at(&channel(), 0, 60), words())) {
        header.resize(60, 0);
        header.extend(crc32fast::hash(&header).to_le_bytes());
        let channel = channel();
        channel.file.write_all_at(&header, 0).unwrap();
        prop_assert_eq!(Header::read(&channel.file).is_ok(), header.starts_with(b"VRAMSCOP\x01\0\0\0"));
    }

    #[test]
    fn a_damaged_frame_never_yields_another_state(frame in damaged(frame(), words())) {
        let channel = channel();
        channel.file.write_all_at(&frame, 4 << 10).unwrap();
        prop_assert!(STATE.read(&channel.file).ok().is_none_or(|read| read == heartbeat() || State::decode(&read).is_err()));
    }

    #[test]
    fn a_request_is_read_or_refused(
        bytes in damaged(Request { id: 1, deadline_ms: 2, ask: Some(Ask::Holders), flags: 0 }.encode(), words()),
    ) {
        prop_assert_eq!(Request::decode(&bytes).is_ok(), bytes.len() >= 24);
    }

    #[test]
    fn any_reply_is_refused_or_can_be_shown(
        bytes in prop_oneof![
            damaged(Reply { id: 1, body: report() }.encode(), tokens()),
            damaged_json(report()).prop_map(|body| Reply { id: 1, body }.encode()),
        ],
    ) {
        let report = Reply::decode(&bytes).ok().and_then(|reply| serde_json::from_value::<Report>(reply.body).ok());
        let holdings = Holdings { live: report, other: None, over_ms: None, is_late: false, has_no_pool: false };
        prop_assert!(is_plain(&holders::render("7", &holdings, true)));
    }
}

#[test]
fn a_reply_nested_without_end_is_refused() {
    assert!(Reply::decode(&vec![b'['; 700_000]).is_err());
}

/// Four bytes of ones followed by any number of zeros have a CRC-32 of all ones.
#[test]
fn a_run_of_ones_that_passes_the_checksum_is_still_no_state() {
    let channel = channel();
    channel.file.write_all_at(&[&16u32.to_le_bytes()[..], &[0xff; 8]].concat(), 4 << 10).unwrap();
    assert!(STATE.read(&channel.file).is_ok() && channel.state().is_err());
}
