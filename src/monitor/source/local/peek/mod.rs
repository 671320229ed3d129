//! Reads PyTorch's allocator counters from outside a job: no stopping, no injection, no writes.
//!
//! A wrong figure is the one unacceptable outcome, so every doubt ends in a `PeekError`. Any call may
//! block on the job's memory lock. Of the crate it uses only `proc::memory` and `proc::symbols`, so that
//! the benchmark can include it.

mod counters;
mod environment;
mod search;
#[cfg(test)]
mod tests;

use std::io;
use std::time::Duration;

pub use self::counters::Counters;
use self::search::Layout;
pub use self::search::PeekError;
use crate::monitor::proc::memory::{Map, Memory, ProcessMemory, mappings};
use crate::monitor::proc::symbols;

const SYMBOL: &str = "_ZN3c104cuda20CUDACachingAllocator9allocatorE";
/// About one read in a hundred of a training job is torn. The longer pauses are for a job that
/// lost the CPU in the middle of an update.
const RETRY_PAUSES_US: [u64; 8] = [0, 0, 0, 0, 20, 100, 500, 2_000];

/// Where one process keeps its counters.
#[derive(Debug)]
pub struct Located {
    directory: String,
    map: Map,
    layout: Layout,
}

fn refusal(error: io::Error) -> PeekError {
    if error.kind() == io::ErrorKind::PermissionDenied { PeekError::Refused } else { PeekError::NoPytorch }
}

/// Tries again for as long as the counters may only be in the middle of an update.
fn with_retries<T>(mut attempt: impl FnMut() -> Result<T, PeekError>) -> Result<T, PeekError> {
    let mut outcome = Err(PeekError::Torn);
    for pause in RETRY_PAUSES_US {
        std::thread::sleep(Duration::from_micros(pause));
        outcome = attempt();
        if !matches!(outcome, Err(PeekError::Torn | PeekError::Unrecognised | PeekError::NothingYet)) {
            break;
        }
    }
    outcome
}

fn read_counters(memory: &impl Memory, layout: &Layout) -> Result<Vec<Counters>, PeekError> {
    let read = |&address: &u64| {
        with_retries(|| {
            Counters::parse(&memory.words(address, counters::LENGTH), layout.gap).ok_or(PeekError::Torn)
        })
    };
    layout.devices.iter().map(read).collect()
}

impl Located {
    /// `directory` is the process's, in `/proc`. `used` is all that the driver charges the process, if it says.
    pub fn find(directory: String, used: Option<u64>) -> Result<Self, PeekError> {
        let map = Map::new(&mappings(&directory).map_err(refusal)?);
        let library = match map.allocators[..] {
            [] => return Err(PeekError::NoPytorch),
            [library] => library,
            _ => return Err(PeekError::Ambiguous),
        };
        let memory = ProcessMemory::open(&directory, &map).map_err(refusal)?;
        let symbol = symbols::find(&memory, library, SYMBOL).ok_or(PeekError::Unrecognised)?;
        let layout = with_retries(|| search::locate(&memory, symbol, used))?;
        Ok(Self { directory, map, layout })
    }

    /// The counters of each CUDA ordinal.
    pub fn read(&self) -> Result<Vec<Counters>, PeekError> {
        read_counters(&ProcessMemory::open(&self.directory, &self.map).map_err(refusal)?, &self.layout)
    }

    /// Those of the variables that order its GPUs which are set now.
    pub fn device_variables(&self) -> Option<Vec<(String, String)>> {
        environment::read(&ProcessMemory::open(&self.directory, &self.map).ok()?, &self.map)
    }
}
