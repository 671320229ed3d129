//! Threads fill buffers with patterns on many streams and check them, while the cache is emptied.
//!
//! An overlap spoils a pattern, and an early unmap faults.

mod support {
    pub mod outcome;
    pub mod random;
}

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{CudaContext, CudaStream};
use serde_json::json;
use support::outcome::{Result, exit_code, say};
use support::random::Random;
use vramscope::allocator::Allocator;

const THREADS: u64 = 6;
const TURNS: u64 = 300;

fn work(allocator: &Allocator, shared: &Arc<CudaStream>, thread: u64) -> Result<()> {
    let streams = [Arc::clone(shared), shared.context().new_stream()?, shared.context().new_stream()?];
    let mut random = Random(thread);
    let mut live = Vec::new();
    for turn in 0..TURNS {
        let [owner, writer, reader] = [(); 3].map(|()| &streams[random.below(streams.len())]);
        let pattern = vec![(thread + 1) << 32 | turn; random.log_uniform(1, 2 << 20)];
        // Dropped with its zeroing still queued, which must neither fault nor reach a later buffer.
        drop(allocator.alloc_zeros::<u8>(writer, random.log_uniform(1, 16 << 20))?);
        let mut buffer = allocator.alloc_zeros::<u64>(owner, pattern.len())?;
        writer.memcpy_htod(&pattern, &mut buffer)?;
        live.push((buffer, pattern));
        let most_live = if turn + 1 < TURNS { 8 } else { 0 };
        while live.len() > most_live {
            let (buffer, pattern) = live.swap_remove(random.below(live.len()));
            let found = reader.clone_dtoh(&buffer)?;
            reader.synchronize()?;
            if found != pattern {
                return Err(format!("{buffer:?} lost its pattern {:#x}", pattern[0]).into());
            }
        }
    }
    Ok(())
}

fn main() -> ExitCode {
    exit_code(run())
}

fn run() -> Result<()> {
    let allocator = &Allocator::new()?;
    let shared = &CudaContext::new(0)?.new_stream()?;
    let mut returned = 0;
    std::thread::scope(|scope| -> Result<()> {
        let workers: Vec<_> =
            (0..THREADS).map(|id| scope.spawn(move || work(allocator, shared, id))).collect();
        while !workers.iter().all(|worker| worker.is_finished()) {
            returned += allocator.empty_cache()?;
            std::thread::sleep(Duration::from_millis(5));
        }
        workers.into_iter().try_for_each(|worker| worker.join().expect("a worker panicked"))
    })?;
    shared.context().synchronize()?;
    allocator.empty_cache()?;
    let stats = allocator.stats(0);
    let held = stats.live + stats.cached;
    say(json!({"verified": THREADS * TURNS, "returned": returned, "held_at_end": held}))
}
