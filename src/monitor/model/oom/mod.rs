//! Out-of-memory errors: what a report means, how many there have been, and who vanished from a full GPU.

mod errors;
mod explain;
pub mod native;
mod tally;

pub use self::errors::{Errors, Vanished};
pub use self::explain::{because, parse, parse_brief};
pub use self::tally::Tally;
