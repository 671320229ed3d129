//! The Python agent, and the ways to load it into a job.

pub mod bundle;
pub mod hook;
