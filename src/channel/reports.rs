//! The directory of out-of-memory reports.
//!
//! `store` writes them there, and the monitor reads them. `docs/oom.md` specifies the files.

use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

pub const PREFIX: &str = "oom-";
pub const MOST_FILES: usize = 4096;

pub fn directory() -> Option<PathBuf> {
    let variable = |name: &str| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let state = variable("XDG_STATE_HOME").or_else(|| Some(variable("HOME")?.join(".local/state")));
    Some(state?.join("vramscope"))
}

/// The reports and their drafts, each with the time at which it was written, newest first.
pub fn files(directory: &Path) -> io::Result<Vec<(PathBuf, SystemTime)>> {
    let entries = directory.read_dir()?.flatten();
    let ours = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes()));
    let mut files: Vec<_> =
        ours.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?.modified().ok()?))).collect();
    files.sort_by_key(|&(_, written)| std::cmp::Reverse(written));
    Ok(files)
}

/// This process's name in `squeue`, if it is a task of an array.
pub fn slurm_task() -> Option<String> {
    let [array, task] = ["SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID"].map(|name| std::env::var(name).ok());
    Some(format!("{}_{}", array?, task?))
}
