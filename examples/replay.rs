//! Replays an allocation trace: `cargo run --release --example replay -- [--gpu] TRACE`.
//!
//! A trace's lines are `a ID BYTES STREAM` and `f ID`. The result is one line of JSON.

mod support {
    pub mod outcome;
}

use std::collections::HashMap;
use std::process::ExitCode;

use serde_json::{Value, json};
use support::outcome::{Result, exit_code, say};
use vramscope::allocator::replay::{Allocation, Replay};

struct Player<'a> {
    replay: Replay,
    live: HashMap<&'a str, (u64, Option<Allocation>)>,
    streams: HashMap<&'a str, usize>,
    requested: u64,
    peak_requested: u64,
}

impl<'a> Player<'a> {
    fn play(&mut self, line: &'a str) -> Result<()> {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [] => {}
            [first, ..] if first.starts_with('#') => {}
            ["a", id, _, _] if self.live.contains_key(id) => {
                return Err(format!("{id} is already live").into());
            }
            ["a", id, bytes, stream] => {
                let bytes = bytes.parse().map_err(|_| format!("`{bytes}` is not a number of bytes"))?;
                let unused = self.streams.len();
                let stream = *self.streams.entry(stream).or_insert(unused);
                self.live.insert(id, (bytes, self.replay.alloc(bytes, stream)?));
                self.requested += bytes;
                self.peak_requested = self.peak_requested.max(self.requested);
            }
            ["f", id] => {
                let (bytes, allocation) = self.live.remove(id).ok_or_else(|| format!("{id} is not live"))?;
                self.requested -= bytes;
                if let Some(allocation) = allocation {
                    self.replay.free(allocation);
                }
            }
            _ => return Err("expected `a ID BYTES STREAM` or `f ID`".into()),
        }
        Ok(())
    }
}

fn run(path: &str, gpu: bool) -> Result<Value> {
    let text = std::fs::read_to_string(path).map_err(|error| match error.kind() {
        std::io::ErrorKind::InvalidData => format!("{path} is not text: decompress it first"),
        _ => format!("{path}: {error}"),
    })?;
    let replay = if gpu { Replay::gpu()? } else { Replay::simulated() };
    let (live, streams) = Default::default();
    let mut player = Player { replay, live, streams, requested: 0, peak_requested: 0 };
    let last_quarter = text.lines().count() * 3 / 4;
    let mut earlier_calls = 0;
    for (index, line) in text.lines().enumerate() {
        if index == last_quarter {
            earlier_calls = player.replay.figures().1.driver_calls;
        }
        player.play(line).map_err(|error| format!("{path}, line {}: {error}", index + 1))?;
    }
    let (stats, traffic) = player.replay.figures();
    Ok(json!({
        "peak_requested": player.peak_requested,
        "peak_reserved": stats.peak_held,
        "remapped": traffic.remapped,
        "driver_calls": traffic.driver_calls,
        "driver_calls_last_quarter": traffic.driver_calls - earlier_calls,
    }))
}

fn main() -> ExitCode {
    let (flags, paths): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|word| word.starts_with('-'));
    if paths.len() != 1 || flags.iter().any(|flag| flag != "--gpu") {
        eprintln!("usage: replay [--gpu] TRACE");
        return ExitCode::from(2);
    }
    exit_code(run(&paths[0], !flags.is_empty()).and_then(say))
}
