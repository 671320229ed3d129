//! A job's channel or ledger, for a monitor that only reads it.
//!
//! Opening one safely costs several times what reading it does, so a monitor that keeps watching maps it. It must not
//! keep a descriptor instead: to another monitor, that would make it look like one of the job's forks.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crate::channel::mapping::ReadOnlyMapping;

pub enum View {
    /// To be closed within the sample.
    Open(File),
    Mapped(ReadOnlyMapping),
}

impl View {
    pub(super) fn of(file: File, should_last: bool) -> Self {
        should_last.then(|| ReadOnlyMapping::new(&file).ok()).flatten().map_or(Self::Open(file), Self::Mapped)
    }

    pub fn may_be_kept(&self) -> bool {
        matches!(self, Self::Mapped(_))
    }
}

impl FileExt for View {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        match self {
            Self::Open(file) => file.read_at(buffer, offset),
            Self::Mapped(mapping) => mapping.read_at(buffer, offset),
        }
    }

    fn write_at(&self, _: &[u8], _: u64) -> io::Result<usize> {
        Err(io::ErrorKind::PermissionDenied.into())
    }
}
