//! Damages well-formed input, and passes it through everything that reads it.
//!
//! The seed is fixed, so a failure repeats. `PROPTEST_CASES` asks for a longer run.

mod channel;
mod ledger;
mod procfs;
mod recording;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};

pub fn config(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Mostly the values at which arithmetic goes wrong.
fn number() -> impl Strategy<Value = u64> {
    let edges = vec![0, 1, u64::from(u32::MAX), 1 << 31, (1 << 50) - 1, 1 << 63, u64::MAX];
    prop_oneof![4 => select(edges), 1 => 0..20u64, 1 => (any::<u64>(), 0..64).prop_map(|(bits, shift)| bits >> shift)]
}

#[derive(Clone, Debug)]
enum Edit {
    Overwrite(Vec<u8>),
    Insert(Vec<u8>),
    Remove(usize),
    Truncate,
}

/// `bytes` after a few edits, most of which write one of `pieces`.
fn damaged(bytes: Vec<u8>, pieces: BoxedStrategy<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let edit = prop_oneof![
        6 => pieces.clone().prop_map(Edit::Overwrite),
        2 => any::<u8>().prop_map(|byte| Edit::Overwrite(vec![byte])),
        2 => pieces.prop_map(Edit::Insert),
        1 => (1..16usize).prop_map(Edit::Remove),
        1 => Just(Edit::Truncate),
    ];
    prop::collection::vec((any::<Index>(), edit), 1..4).prop_map(move |edits| {
        let mut bytes = bytes.clone();
        for (place, edit) in edits {
            let start = place.index(bytes.len() + 1);
            let (length, new) = match edit {
                Edit::Overwrite(new) => (new.len(), new),
                Edit::Insert(new) => (0, new),
                Edit::Remove(length) => (length, Vec::new()),
                Edit::Truncate => (bytes.len(), Vec::new()),
            };
            bytes.splice(start..(start + length).min(bytes.len()), new);
        }
        bytes
    })
}

/// Pieces for damaging text: numbers, delimiters and what a terminal would obey.
fn tokens() -> BoxedStrategy<Vec<u8>> {
    let marks: Vec<&[u8]> = vec![
        b"(", b")", b" ", b"\n", b"\"", b"[", b"{", b",", b"-", b"\0", b"\xff", b"\x1b[2J", b"\\u001b",
        b"null",
    ];
    prop_oneof![
        select(marks).prop_map(Vec::from),
        number().prop_map(|number| number.to_string().into_bytes())
    ]
    .boxed()
}

fn is_plain(output: &str) -> bool {
    output.chars().all(|character| character == '\n' || !character.is_control())
}
