//! Where samples come from.

mod gunzip;
pub mod live;
pub mod local;
pub mod recording;
