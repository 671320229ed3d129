//! The Python agent and the native part, and the ways to load them into a job.

pub mod attach;
pub mod bundle;
pub mod hook;
pub mod native;
pub mod python_path;
pub mod seccomp;
