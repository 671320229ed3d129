//! The ledger: where a job's native part counts GPU memory, for monitors to read.
//!
//! `native/` compiles this file too, so it uses nothing but `core`.

/// The name given to `memfd_create`.
pub const NAME: &core::ffi::CStr = c"vramscope-ledger";
pub const SIZE: usize = 1 << 20;
pub const MAGIC: u64 = u64::from_le_bytes(*b"VRAMLDG1");

/// The path of the executable that the job calls on, ended by a zero.
pub const PROGRAM_AT: usize = 4 << 10;
/// Why room could not be made for the last request that was refused, ended by a zero.
pub const NO_ROOM_AT: usize = 8 << 10;
pub const LONGEST_STRING: usize = 4 << 10;
pub const SITES_AT: usize = 64 << 10;
pub const MOST_SITES: usize = 4096;
/// Strings, each ended by a zero. A site names one by its offset from here, and 0 is the empty one.
pub const TEXT_AT: usize = 512 << 10;
pub const MOST_DEVICES: usize = 32;
/// The length of the periods of `Field::RecentWaitMs`.
pub const PERIOD_MS: u64 = 30_000;

/// The header's 64-bit fields, in order. Times are milliseconds of the Unix epoch.
#[derive(Clone, Copy)]
pub enum Field {
    Magic,
    /// In the job's own namespace.
    Pid,
    /// 1 if it has seen every request, because the driver loaded it.
    IsFromStart,
    /// 1 if it has missed a request, so that its counts may be too high.
    HasMissed,
    Sites,
    TextLength,

    Errors,
    /// 1 if nothing has been allocated since the last error.
    IsFailing,
    FailedMs,
    FailedBytes,
    FailedSite,

    /// 1 if the job lends and borrows. A monitor may write this and the next.
    IsSharing,
    LongestWaitMs,
    /// 0 unless it is waiting for room.
    WaitingSinceMs,
    WantedBytes,
    RoomsMade,
    RoomsRefused,
    WaitedMs,
    /// The number of the latest period in which it waited, how long in that, and how long in the one before.
    RecentPeriod,
    RecentWaitMs,
    EarlierWaitMs,
    /// When room was last refused, and the largest request that might have been served then.
    RefusedMs,
    MostToBeHad,

    /// Two fields for each device hold its UUID, which is zero if the driver would not say.
    Devices = 64,
}

pub const HEADER_FIELDS: usize = Field::Devices as usize + 2 * MOST_DEVICES;

/// What a block is for.
pub mod what {
    pub const CONTEXT: u32 = 0;
    pub const STACKS: u32 = 1;
    pub const CODE: u32 = 2;
    pub const GRAPHS: u32 = 3;
    pub const STREAMS: u32 = 4;
    pub const BUFFERS: u32 = 5;
}

/// The blocks that have one origin.
#[repr(C)]
pub struct Site {
    pub bytes: u64,
    pub blocks: u64,
    pub bytes_at_failure: u64,
    pub origin: Origin,
}

/// All but `device`, `what` and `line` are strings.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Origin {
    pub device: u32,
    pub what: u32,
    /// The driver's function.
    pub call: u32,
    /// The path of the first library or program outside the driver and the runtime.
    pub library: u32,
    /// The innermost Python package, other than CUDA's bindings.
    pub package: u32,
    /// A Python file, or with line 0 the path of a library or program.
    pub file: u32,
    pub line: u32,
    pub function: u32,
    /// For a native function that only allocates, the one that it does so for.
    pub caller: u32,
    /// For a context, the text of the Python line.
    pub source: u32,
}

/// Parts of the paths of libraries that have a caching allocator, each with the start of its backend's name.
pub const POOLS: [(&str, &str); 6] = [
    ("/libc10_cuda", "pytorch"),
    ("/cupy_backends/", "cupy"),
    ("/xla_cuda_plugin", "jax"),
    ("/jaxlib/xla_extension", "jax"),
    ("/pjrt_plugin", "jax"),
    ("/libvramscope.", "vramscope"),
];

/// The exit status with which `vramscope for-job` says that the request is worth sending again.
pub const HAS_ROOM: i32 = 0;
