//! A descriptor of ours inside a job.
//!
//! A job may close descriptors that it did not open, as `os.closerange` does, or `dup2` over them.
//! The number then names one of the job's own files, so it is checked before each use.

use std::fs::File;
use std::io;
use std::os::fd::IntoRawFd;
use std::os::unix::fs::MetadataExt;

#[derive(Debug)]
pub struct Descriptor {
    /// `None` only while it is being dropped.
    file: Option<File>,
    device: u64,
    pub inode: u64,
}

impl Descriptor {
    pub fn new(file: File) -> io::Result<Self> {
        let found = file.metadata()?;
        Ok(Self { file: Some(file), device: found.dev(), inode: found.ino() })
    }

    /// The file, unless its number has been closed or now names another.
    pub fn get(&self) -> Option<&File> {
        self.file.as_ref().filter(|file| {
            file.metadata().is_ok_and(|found| (found.dev(), found.ino()) == (self.device, self.inode))
        })
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if self.get().is_none() {
            // The number is forgotten without being closed.
            let _ = self.file.take().map(File::into_raw_fd);
        }
    }
}
