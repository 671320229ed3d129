//! Turns errors and panics into a status code and this thread's message.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::allocator::Error;

/// The header gives these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Status {
    Ok = 0,
    OutOfMemory = 1,
    Invalid = 2,
    NoDriver = 3,
    Capturing = 4,
    Forked = 5,
    Failed = 6,
}

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error(transparent)]
    Allocator(#[from] Error),
    #[error("{0}")]
    Invalid(&'static str),
    #[error("the allocator has a bug, which it has described on standard error; please report it")]
    Panicked,
}

impl CallError {
    fn status(&self) -> Status {
        match self {
            Self::Allocator(Error::OutOfMemory { .. }) => Status::OutOfMemory,
            Self::Allocator(Error::TooLong | Error::PerThreadStream) | Self::Invalid(_) => Status::Invalid,
            Self::Allocator(Error::NoDriver) => Status::NoDriver,
            Self::Allocator(Error::Capturing) => Status::Capturing,
            Self::Allocator(Error::Forked) => Status::Forked,
            Self::Allocator(_) | Self::Panicked => Status::Failed,
        }
    }
}

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

/// Valid until this thread's next failure.
pub fn message() -> *const c_char {
    // A destructor of the caller's may run after this thread's locals have gone.
    MESSAGE.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"the allocator failed".as_ptr())
}

/// Runs `work`, and lets no panic out. `describe` words its failure.
pub fn guarded_with(
    work: impl FnOnce() -> Result<(), CallError>,
    describe: impl FnOnce(&CallError) -> String,
) -> Status {
    let Err(failure) = catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(CallError::Panicked)) else {
        return Status::Ok;
    };
    let _ = MESSAGE.try_with(|message| message.replace(CString::new(describe(&failure)).unwrap_or_default()));
    failure.status()
}

pub fn guarded(work: impl FnOnce() -> Result<(), CallError>) -> Status {
    guarded_with(work, CallError::to_string)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status() {
        assert_eq!(guarded(|| panic!("on purpose")), Status::Failed);
        assert!(MESSAGE.with_borrow(|message| message.to_string_lossy().contains("bug")));
    }
}
