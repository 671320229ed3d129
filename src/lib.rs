//! A caching allocator for CUDA that reports to the `vramscope` monitor.
//!
//! The default `monitor` feature builds the executable. A job that only needs the allocator
//! depends on this crate with `default-features = false`.

pub mod allocator;
mod capi;
mod channel;
#[cfg(feature = "monitor")]
mod monitor;

#[cfg(feature = "monitor")]
#[doc(hidden)]
pub use monitor::main;
