//! Channels that release 0.1.0 wrote, which every later release must read.

use std::fs::File;

use serde_json::{Value, json};

use super::layout::{Doorbell, Header, REPLY, STATE, Writer};
use super::mailbox::Reply;
use super::state::{History, Pool, State};

const MIB: u64 = 1 << 20;

/// The header, the state, and the reply to an `empty-cache --dry-run`.
fn read(name: &str) -> (Header, State, Value) {
    let image = File::open(format!("{}/tests/data/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let mut file = tempfile::tempfile().unwrap();
    std::io::copy(&mut flate2::read::GzDecoder::new(image), &mut file).unwrap();
    let reply = Reply::decode(&REPLY.read(&file).unwrap()).unwrap();
    (Header::read(&file).unwrap(), State::decode(&STATE.read(&file).unwrap()).unwrap(), reply.body)
}

#[test]
fn a_version_1_channel_of_the_agent_is_read() {
    let (header, state, reply) = read("channel-v1-agent.gz");
    let doorbell = Some(Doorbell { descriptor: 5, inode: 23_940 });
    assert_eq!(
        header,
        Header { writer: Writer::Agent, pid: 9, start: 95_263, doorbell, scans_safely: false }
    );
    assert_eq!((state.sequence, state.written_ms), (36, 1_798_214_787_774));
    assert_eq!((state.rank, &*state.command, state.fault), (Some(3), "train.py", None));
    let device = "11111111-2222-3333-4444-000000000000".parse().unwrap();
    let expected = Pool {
        device,
        backend: "pytorch".into(),
        live: 100 * MIB,
        cached: 300 * MIB,
        releasable: 300 * MIB,
        releasable_exact: true,
        can_release: true,
        peak_live: 400 * MIB,
        peak_held: 400 * MIB,
        allocations: 2,
        idle_ms: 7_481,
        ..Pool::default()
    };
    assert_eq!((state.pools.len(), &state.pools[0]), (2, &expected));
    assert_eq!(state.history[1], History { device, period_ms: 15_000, floors_mib: vec![100] });
    assert_eq!(reply, json!({"predicted": 300 * MIB, "exact": true}));
}

#[test]
fn a_version_1_channel_of_the_allocator_is_read() {
    let (header, state, reply) = read("channel-v1-allocator.gz");
    let doorbell = Some(Doorbell { descriptor: 5, inode: 24_886 });
    assert_eq!(
        header,
        Header { writer: Writer::Allocator, pid: 11, start: 95_263, doorbell, scans_safely: false }
    );
    assert_eq!((state.rank, &*state.command), (Some(1), "./job --hold --device 1"));
    let device = "11111111-2222-3333-4444-000000000001".parse().unwrap();
    let expected = Pool {
        device,
        ordinal: 1,
        backend: "vramscope".into(),
        live: 12 * MIB,
        cached: 326 * MIB,
        releasable: 322 * MIB,
        releasable_exact: true,
        can_release: true,
        peak_live: 336 * MIB,
        peak_held: 338 * MIB,
        allocations: 19,
        idle_ms: 7_429,
        ..Pool::default()
    };
    assert_eq!(state.pools, [expected]);
    assert_eq!(state.history, [History { device, period_ms: 1_000, floors_mib: vec![12; 7] }]);
    assert_eq!(reply, json!({"predicted": 322 * MIB}));
}
