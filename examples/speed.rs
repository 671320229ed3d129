//! Times a warm allocate and free on one thread and on eight, and measures the share of a fragmented cache that is returned.
//!
//! With `--in-turns` it times one case for each line of input, so that `benches/allocator.py` can put PyTorch's in between.

// Zeroing would time the driver instead.
#![allow(unsafe_code)]

mod support {
    pub mod outcome;
    pub mod random;
}

use std::process::ExitCode;
use std::sync::{Arc, Barrier};
use std::time::Instant;

use cudarc::driver::CudaContext;
use serde_json::json;
use support::outcome::{Result, exit_code, say};
use support::random::Random;
use vramscope::allocator::Allocator;

const MIB: usize = 1 << 20;
const TURNS: usize = 200_000;
const ROUNDS: usize = 15;
const THREADS: u64 = 8;

/// Each turn frees the buffer in one place, and allocates this many bytes there.
type Turns = Vec<(usize, usize)>;

fn main() -> ExitCode {
    exit_code(run())
}

fn mixed_turns(random: &mut Random) -> Turns {
    (0..TURNS).map(|_| (random.below(256), random.log_uniform(512, 64 * MIB))).collect()
}

/// Runs each script on a thread and stream of its own. Gives the nanoseconds per turn, from the start
/// of a round until its slowest thread has finished.
fn time(allocator: &Allocator, context: &Arc<CudaContext>, scripts: &[Turns], borrows: bool) -> Result<u64> {
    let barrier = Barrier::new(scripts.len());
    let work = |turns: &Turns| -> Result<u64> {
        let stream = context.new_stream();
        let (mut owned, mut borrowed) = ([const { None }; 256], [const { None }; 256]);
        let mut round = || -> Result<()> {
            let stream = stream.as_ref().map_err(|&error| error)?;
            let on_stream = allocator.on(stream)?;
            for &(place, bytes) in turns {
                if borrows {
                    borrowed[place] = None;
                    // SAFETY: nothing reads the buffers.
                    borrowed[place] = Some(unsafe { on_stream.alloc::<u8>(bytes) }?);
                } else {
                    owned[place] = None;
                    // SAFETY: as above.
                    owned[place] = Some(unsafe { allocator.alloc::<u8>(stream, bytes) }?);
                }
            }
            Ok(())
        };
        // A thread that has failed still meets the others at the barrier.
        let timed = |_| {
            let start = Instant::now();
            let outcome = round();
            barrier.wait();
            outcome.map(|()| start.elapsed().as_nanos() as u64 / TURNS as u64)
        };
        let outcomes: Vec<_> = (0..ROUNDS).map(timed).collect();
        let mut times = outcomes.into_iter().collect::<Result<Vec<_>>>()?;
        // The median leaves out the rounds that warm the cache.
        times.sort_unstable();
        Ok(times[ROUNDS / 2])
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = scripts.iter().map(|turns| scope.spawn(|| work(turns))).collect();
        threads
            .into_iter()
            .try_fold(0, |most, thread| Ok(thread.join().expect("a thread panicked")?.max(most)))
    })
}

fn run() -> Result<()> {
    let allocator = Allocator::new()?;
    let stream = CudaContext::new(0)?.new_stream()?;
    // SAFETY: nothing reads the buffers.
    let alloc = |bytes| unsafe { allocator.alloc::<u8>(&stream, bytes) };
    let mut random = Random(1);

    let mixed = [mixed_turns(&mut random)];
    if std::env::args().any(|argument| argument == "--in-turns") {
        say(json!("ready"))?;
        return std::io::stdin()
            .lines()
            .try_for_each(|_| say(json!(time(&allocator, stream.context(), &mixed, true)?)));
    }
    say(
        json!({"case": "repeated", "ns": time(&allocator, stream.context(), &[vec![(0, MIB); TURNS]], false)?}),
    )?;
    let alone = time(&allocator, stream.context(), &mixed, false)?;
    say(json!({"case": "mixed, borrowing", "ns": time(&allocator, stream.context(), &mixed, true)?}))?;
    say(json!({"case": "mixed", "ns": alone}))?;
    let scripts: Vec<_> = (0..THREADS).map(|seed| mixed_turns(&mut Random(seed + 2))).collect();
    let together = time(&allocator, stream.context(), &scripts, false)?;
    let throughput = (THREADS * alone) as f64 / together as f64;
    say(json!({"case": "eight threads", "ns": together, "times_one_thread": throughput}))?;

    allocator.empty_cache()?;
    drop((0..4).map(|_| Ok(alloc(1000 * MIB)?)).collect::<Result<Vec<_>>>()?);
    let buffers = (0..200).map(|_| Ok(alloc(1 + random.below(30 * MIB))?)).collect::<Result<Vec<_>>>()?;
    let _kept: Vec<_> = buffers.into_iter().step_by(9).collect();
    let (cached, returned) = (allocator.stats(0).cached, allocator.empty_cache()?);
    let share = returned as f64 / cached as f64;
    say(json!({"case": "returned", "cached": cached, "returned": returned, "share": share}))
}
