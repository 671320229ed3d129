//! Times a warm allocate and free, and measures the share of a fragmented cache that is returned.

// Zeroing would time the driver instead.
#![allow(unsafe_code)]

mod support {
    pub mod outcome;
    pub mod random;
}

use std::process::ExitCode;
use std::time::Instant;

use cudarc::driver::CudaContext;
use serde_json::json;
use support::outcome::{Result, exit_code, say};
use support::random::Random;
use vramscope::allocator::Allocator;

const MIB: usize = 1 << 20;
const TURNS: usize = 200_000;
const ROUNDS: usize = 9;

fn main() -> ExitCode {
    exit_code(run())
}

fn run() -> Result<()> {
    let allocator = Allocator::new()?;
    let stream = CudaContext::new(0)?.new_stream()?;
    // SAFETY: nothing reads the buffers.
    let alloc = |bytes| unsafe { allocator.alloc::<u8>(&stream, bytes) };
    let mut random = Random(1);

    let mixed = (0..TURNS).map(|_| (random.below(256), random.log_uniform(512, 64 * MIB))).collect();
    for (case, turns) in [("repeated", vec![(0, MIB); TURNS]), ("mixed", mixed)] {
        let mut live = [const { None }; 256];
        let mut times = Vec::new();
        for _ in 0..ROUNDS {
            let start = Instant::now();
            for &(place, bytes) in &turns {
                live[place] = None;
                live[place] = Some(alloc(bytes)?);
            }
            times.push(start.elapsed().as_nanos() / TURNS as u128);
        }
        // The median leaves out the rounds that warm the cache.
        times.sort_unstable();
        say(json!({"case": case, "ns": times[ROUNDS / 2]}))?;
    }

    allocator.empty_cache()?;
    drop((0..4).map(|_| Ok(alloc(1000 * MIB)?)).collect::<Result<Vec<_>>>()?);
    let buffers = (0..200).map(|_| Ok(alloc(1 + random.below(30 * MIB))?)).collect::<Result<Vec<_>>>()?;
    let _kept: Vec<_> = buffers.into_iter().step_by(9).collect();
    let (cached, returned) = (allocator.stats(0).cached, allocator.empty_cache()?);
    let share = returned as f64 / cached as f64;
    say(json!({"case": "returned", "cached": cached, "returned": returned, "share": share}))
}
