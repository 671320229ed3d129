//! The two variables that order a job's GPUs, as they are now.
//!
//! `/proc/PID/environ` shows only what a process started with, and jobs set these in code.

use crate::monitor::proc::memory::{Map, Memory};
use crate::monitor::proc::symbols;

pub const NAMES: [&str; 2] = ["CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"];
const MOST_VARIABLES: usize = 4096;
const LONGEST_VALUE: usize = 4096;

/// Those of `NAMES` that are set. Of any other variable, only its first five bytes are read.
pub fn read(memory: &impl Memory, map: &Map) -> Option<Vec<(String, String)>> {
    // An executable that mentions `environ` has the copy that libc uses too.
    let mut images = [map.executable, map.libc].into_iter().flatten();
    let symbol = images.find_map(|image| {
        ["environ", "__environ"].into_iter().find_map(|name| symbols::find(memory, image, name))
    })?;
    let entries = memory.words(memory.word(symbol)?, MOST_VARIABLES);
    let mut found = Vec::new();
    for &entry in &entries[..entries.iter().position(|&entry| entry == 0)?] {
        let start = memory.bytes(entry, 5);
        if start.is_empty() {
            return None;
        }
        let is_named = |name: &&str| memory.bytes(entry, name.len() + 1) == format!("{name}=").as_bytes();
        if let Some(name) = (start == b"CUDA_").then(|| NAMES.into_iter().find(is_named)).flatten() {
            found.push((name.to_owned(), memory.string(entry + name.len() as u64 + 1, LONGEST_VALUE)?));
        }
    }
    Some(found)
}
