//! The only code that reads `/proc`. Each reader is a method of `Proc`, which is the path of its root.
//!
//! It keeps nothing between calls and draws no conclusions. `source::local` decides what to read and when,
//! and nothing above the source uses this, since a PID there may be another host's.

mod descriptors;
mod ends;
mod files;
pub mod memory;
pub mod own_pages;
pub mod symbols;

pub use self::descriptors::{Descriptors, own_devices};
pub use self::ends::own_link;
pub use self::files::*;
