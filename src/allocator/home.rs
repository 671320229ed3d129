//! How a buffer reaches its stream and its cache: by counted references, or by borrowing them, which is quicker.

// One method is unsafe to call, and a safe one wraps it.
#![allow(unsafe_code)]

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use cudarc::driver::{CudaStream, DeviceRepr, ValidAsZeroBits};

use super::blocks::Block;
use super::devices::Device;
use super::handles::RawStream;
use super::shared::{Handle, Shared};
use super::{Buffer, Error};

/// What keeps a [`Buffer`]'s stream and allocator alive: [`Owned`] or [`OnStream`].
pub trait Home: sealed::Reach {}

pub(super) mod sealed {
    use super::*;

    pub trait Reach {
        fn is_inherited(&self) -> bool;
        fn device(&self) -> &Device;
        fn stream(&self) -> &Arc<CudaStream>;
    }
}

/// The home of a buffer that may outlive the allocator and the stream that it came from.
pub struct Owned {
    pub(super) allocator: Handle,
    /// Its place among the allocator's devices. A counted reference would cost two atomic steps a buffer.
    pub(super) device: usize,
    pub(super) stream: Arc<CudaStream>,
}

/// An allocator and one stream, from [`Allocator::on`](super::Allocator::on). Its buffers borrow the two,
/// and so count no references.
#[derive(Clone, Copy)]
pub struct OnStream<'a> {
    shared: &'a Shared,
    pub(super) device: &'a Arc<Device>,
    stream: &'a Arc<CudaStream>,
}

impl<'a> OnStream<'a> {
    #[inline]
    pub(super) fn new(shared: &'a Shared, stream: &'a Arc<CudaStream>) -> Result<Self, Error> {
        if RawStream::of(stream).is_per_thread() {
            return Err(Error::PerThreadStream);
        }
        Ok(Self { shared, device: shared.devices()?.get_or_add(stream.context())?, stream })
    }

    /// As [`Allocator::alloc`](super::Allocator::alloc).
    ///
    /// # Safety
    ///
    /// The contents are arbitrary, and may not be valid values of `T`. Write them before reading.
    #[inline]
    #[track_caller]
    pub unsafe fn alloc<T: DeviceRepr>(self, len: usize) -> Result<Buffer<T, Self>, Error> {
        self.shared.devices()?;
        Ok(Buffer::new(self, self.block::<T>(len)?, len))
    }

    /// As [`Allocator::alloc_zeros`](super::Allocator::alloc_zeros).
    #[track_caller]
    pub fn alloc_zeros<T: DeviceRepr + ValidAsZeroBits>(self, len: usize) -> Result<Buffer<T, Self>, Error> {
        // SAFETY: every later use is ordered after the zeroing, and zero is a valid `T`.
        unsafe { self.alloc(len) }?.zeroed()
    }

    /// `None` for no bytes.
    #[inline(always)]
    #[track_caller]
    pub(super) fn block<T>(self, len: usize) -> Result<Option<Block>, Error> {
        let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| isize::try_from(bytes).is_ok());
        if let Some(bytes @ 1..) = bytes
            && let Some(block) = self.device.cache.reuse(RawStream::of(self.stream).id.into(), bytes as u64)
        {
            return Ok(Some(block));
        }
        self.new_block(bytes, Location::caller())
    }

    #[cold]
    fn new_block(self, bytes: Option<usize>, caller: &Location) -> Result<Option<Block>, Error> {
        let bytes = bytes.ok_or(Error::TooLong)? as u64;
        let block = (bytes > 0).then(|| self.device.allocate(self.stream, bytes)).transpose();
        block.inspect_err(|error| self.shared.report(self.device, error, Some(caller)))
    }
}

impl Home for Owned {}
impl Home for OnStream<'_> {}

impl sealed::Reach for Owned {
    #[inline]
    fn is_inherited(&self) -> bool {
        self.allocator.is_inherited()
    }

    #[inline]
    fn device(&self) -> &Device {
        self.allocator.device(self.device)
    }

    fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }
}

impl sealed::Reach for OnStream<'_> {
    #[inline]
    fn is_inherited(&self) -> bool {
        self.shared.is_inherited()
    }

    #[inline]
    fn device(&self) -> &Device {
        self.device
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.stream
    }
}

impl fmt::Debug for OnStream<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("OnStream").finish_non_exhaustive()
    }
}
