//! A caching allocator for CUDA that reports to the `vramscope` monitor.
//!
//! The default `monitor` feature builds the executable. A job that only needs the allocator
//! depends on this crate with `default-features = false`.

#[cfg(feature = "monitor")]
mod action;
#[cfg(feature = "monitor")]
mod agent;
pub mod allocator;
mod capi;
mod channel;
#[cfg(feature = "monitor")]
mod cli;
#[cfg(feature = "monitor")]
mod collect;
#[cfg(feature = "monitor")]
mod debug_log;
#[cfg(feature = "monitor")]
mod diagnose;
#[cfg(all(test, feature = "monitor"))]
mod fuzz;
#[cfg(feature = "monitor")]
mod hook;
#[cfg(feature = "monitor")]
mod model;
#[cfg(feature = "monitor")]
mod monitor;
#[cfg(feature = "monitor")]
mod nvml;
#[cfg(feature = "monitor")]
mod report;
#[cfg(feature = "monitor")]
mod sample;
#[cfg(all(test, feature = "monitor"))]
mod scene;
#[cfg(feature = "monitor")]
mod serve;
#[cfg(feature = "monitor")]
mod smi;
#[cfg(feature = "monitor")]
mod text;
#[cfg(feature = "monitor")]
mod tui;
#[cfg(feature = "monitor")]
mod units;

/// Runs the `vramscope` executable. Not part of the library's interface.
#[cfg(feature = "monitor")]
#[doc(hidden)]
pub fn main() -> std::process::ExitCode {
    if let Err(why) = debug_log::start() {
        eprintln!("vramscope: {why}");
    }
    smi::main(&std::env::args_os().collect::<Vec<_>>()).unwrap_or_else(cli::main)
}
