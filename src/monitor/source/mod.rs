//! Where samples come from.

mod gunzip;
pub mod local;
pub mod monitor;
pub mod recording;
