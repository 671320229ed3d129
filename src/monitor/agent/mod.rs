//! The Python agent, and the ways to load it into a job.

pub mod attach;
pub mod bundle;
pub mod hook;
pub mod python_path;
pub mod seccomp;
