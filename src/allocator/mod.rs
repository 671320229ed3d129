//! A caching allocator for CUDA, whose figures and cache the `vramscope` monitor can reach.
//!
//! ```no_run
//! use cudarc::driver::CudaContext;
//! use vramscope::allocator::Allocator;
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let allocator = Allocator::new()?;
//! let stream = CudaContext::new(0)?.default_stream();
//! let mut buffer = allocator.alloc_zeros::<f32>(&stream, 1024)?;
//! stream.memcpy_htod(&[1.0; 1024], &mut buffer)?;
//! drop(buffer); // Cached for the next allocation on this stream.
//! allocator.empty_cache()?;
//! # Ok(()) }
//! ```
//!
//! A program that allocates through cudarc itself can call [`attach_driver_pool`] instead.
//! `docs/allocator.md` gives the rules for streams, graphs and forks.

// From the bottom up: `blocks` cuts address ranges into blocks; `accounting` shards and counts them; `cache` adds
// waiting and retrying over the `driver` trait; `cuda` implements that trait with `loader`, `handles`,
// `streams` and `vmm`; `devices` holds one cache per context; `publish` answers the monitor and `oom` writes
// reports; `shared` starts those; and `buffer`, `view`, `home`, `api` and `raw` are what the job calls. `driver_pool` uses
// no cache of ours.
mod accounting;
mod api;
mod bins;
mod blocks;
mod buffer;
mod cache;
mod cuda;
mod devices;
mod driver;
mod driver_pool;
mod error;
mod fork;
mod handles;
mod home;
pub(crate) mod loader;
pub(crate) mod oom;
mod peers;
pub(crate) mod publish;
pub(crate) mod raw;
#[doc(hidden)]
pub mod replay;
mod shared;
mod stats;
mod streams;
mod sync;
mod uses;
mod view;
mod vmm;

#[cfg(test)]
mod tests;

pub use api::Allocator;
pub use buffer::Buffer;
pub use driver_pool::attach_driver_pool;
pub use error::Error;
pub use home::{Home, OnStream, Owned};
pub use stats::Stats;
pub use view::{View, ViewMut};
