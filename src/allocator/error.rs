//! What can go wrong, each with its remedy.

use cudarc::driver::DriverError;

use super::Stats;

/// Why the allocator could not do what was asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The CUDA driver's library could not be loaded.
    #[error("libcuda.so.1 was not found: install the NVIDIA driver, or give this container a GPU")]
    NoDriver,
    /// The device has no room, even after the cache was returned to it.
    #[error(
        "out of GPU memory: asked for {requested} bytes, with {} live and {} cached",
        stats.live,
        stats.cached
    )]
    #[non_exhaustive]
    OutOfMemory {
        /// The size of the allocation that failed, in bytes.
        requested: u64,
        /// The figures of its context at that moment.
        stats: Stats,
    },
    /// The buffer's size in bytes would exceed `isize::MAX`.
    #[error("the buffer's size in bytes overflows")]
    TooLong,
    /// A buffer can move between threads, so the per-thread stream cannot own one.
    #[error("the per-thread stream cannot own a buffer: allocate on a stream from `new_stream`")]
    PerThreadStream,
    /// Nothing is freed while a stream is capturing a graph.
    #[error("a stream is capturing a CUDA graph: try again when the capture has ended")]
    Capturing,
    /// The allocator was made before this process was forked.
    #[error("the allocator belongs to the parent of this forked process: start workers with exec")]
    Forked,
    /// The channel to the monitor could not be opened.
    #[error("cannot open the channel to vramscope, which needs /proc and memfd_create: {0}")]
    Channel(std::io::Error),
    /// A CUDA call failed.
    #[error("CUDA failed: {0}")]
    Driver(#[from] DriverError),
}
