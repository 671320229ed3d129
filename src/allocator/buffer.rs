//! A typed allocation that cudarc's copies and launches accept.

// `PushKernelArg` is an unsafe trait.
#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use cudarc::driver::sys::{CUdeviceptr, CUresult};
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, DeviceSlice, DriverError, LaunchArgs, PushKernelArg,
    SyncOnDrop, ValidAsZeroBits,
};

use super::Error;
use super::blocks::Block;
use super::devices::Device;
use super::handles::{Marker, RawStream};
use super::home::{Home, Owned};
use super::uses::{Access, Afterwards, Uses};

/// Device memory from an [`Allocator`](super::Allocator). Dropping it returns the memory to the
/// cache, without waiting.
///
/// Pass it to cudarc's copies and launches as you would a `CudaSlice`: `&buffer` to read it, and
/// `&mut buffer` to write it. Any stream may use it. Each use is ordered after the earlier uses
/// that it conflicts with, and the memory is not reused until every stream has finished with it.
/// [`slice`](Self::slice) and [`slice_mut`](Self::slice_mut) give parts of it, under the same rules.
pub struct Buffer<T, H: Home = Owned> {
    /// Zero for an empty buffer, which has no block. A launch points at this field.
    address: CUdeviceptr,
    len: usize,
    block: Option<Block>,
    /// `drop` takes it if it holds anything, and so spares most buffers its destructor.
    uses: ManuallyDrop<Uses>,
    home: H,
    element: PhantomData<fn() -> T>,
}

impl<T, H: Home> Buffer<T, H> {
    #[inline]
    pub(super) fn new(home: H, block: Option<Block>, len: usize) -> Self {
        let address = block.as_ref().map_or(0, Block::address);
        Self { address, len, block, uses: ManuallyDrop::default(), home, element: PhantomData }
    }

    /// Queues its zeroing on its stream.
    pub(super) fn zeroed(mut self) -> Result<Self, Error>
    where
        T: DeviceRepr + ValidAsZeroBits,
    {
        if self.block.is_some() {
            Arc::clone(self.home.stream()).memset_zeros(&mut self)?;
        }
        Ok(self)
    }

    pub(super) fn address(&self) -> CUdeviceptr {
        self.address
    }

    /// `user` is `None` when the stream could not be identified.
    fn begin_use(&self, user: Option<RawStream>, access: Access) -> Afterwards<'_> {
        let Some(block) = self.block.as_ref().filter(|_| !self.home.is_inherited()) else {
            return Afterwards::Nothing;
        };
        let cuda = self.home.device().cache.driver();
        user.ok_or(DriverError(CUresult::CUDA_ERROR_NOT_SUPPORTED))
            .and_then(|user| self.uses.begin(cuda, block.range(), self.home.stream(), user, access))
            .unwrap_or_else(|error| {
                self.lose_track(error);
                Afterwards::Nothing
            })
    }

    /// cudarc's traits cannot fail, so its next call reports the error. The use went untracked, which
    /// leaves no safe moment to reuse the block.
    fn lose_track(&self, error: DriverError) {
        self.home.stream().context().record_err::<()>(Err(error));
        self.uses.pin();
    }

    /// Orders a use on `stream`. Dropping the result marks its end.
    pub(super) fn use_on<'a>(&'a self, stream: &'a CudaStream, access: Access) -> SyncOnDrop<'a> {
        let afterwards = self.begin_use(Some(RawStream::of(stream)), access);
        let may_be_a_copy = access == Access::Read && std::ptr::eq(stream, &**self.home.stream());
        if may_be_a_copy && self.block.is_some() && !self.home.is_inherited() {
            self.uses
                .note_copy_to_peer(self.home.device().cache.driver())
                .unwrap_or_else(|error| self.lose_track(error));
        }
        match afterwards {
            Afterwards::Nothing => SyncOnDrop::Sync(None),
            Afterwards::Record(marker) if stream.context().is_managing_stream_synchronization() => {
                marker.slice().device_ptr(stream).1
            }
            Afterwards::Record(_) | Afterwards::Untracked => SyncOnDrop::sync_stream(stream),
        }
    }

    /// Orders a use by this launch. If there is a marker, the launch must take it in place of the address.
    pub(super) fn begin_launch(&self, launch: &LaunchArgs<'_>, access: Access) -> Option<&Marker> {
        let user = RawStream::of_launch(launch);
        match self.begin_use(user, access) {
            Afterwards::Nothing => None,
            Afterwards::Record(marker) => Some(marker),
            Afterwards::Untracked => {
                self.uses
                    .note_peer(user?.context, user, access)
                    .unwrap_or_else(|error| self.lose_track(error));
                None
            }
        }
    }

    fn push<'a>(&'a self, launch: &mut LaunchArgs<'a>, access: Access) {
        match self.begin_launch(launch, access) {
            Some(marker) => launch.arg(marker.slice()),
            None => launch.arg(&self.address),
        };
    }
}

impl<T, H: Home> Drop for Buffer<T, H> {
    #[inline]
    fn drop(&mut self) {
        // The locks may belong to threads that a forked child lacks, and the events are the parent's.
        let Some(block) = self.block.take().filter(|_| !self.home.is_inherited()) else { return };
        if self.uses.hold_nothing() {
            self.home.device().cache.free_now(block);
        } else {
            free_after_uses(self.home.device(), block, &mut self.uses);
        }
    }
}

#[cold]
fn free_after_uses(device: &Device, block: Block, uses: &mut Uses) {
    device.cache.free(block, std::mem::take(uses).finish());
}

impl<T, H: Home> DeviceSlice<T> for Buffer<T, H> {
    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.home.stream()
    }
}

impl<T, H: Home> DevicePtr<T> for Buffer<T, H> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        (self.address, self.use_on(stream, Access::Read))
    }
}

impl<T, H: Home> DevicePtrMut<T> for Buffer<T, H> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        (self.address, self.use_on(stream, Access::Write))
    }
}

// SAFETY: this pushes one device address, whose storage is borrowed for as long as the launch.
unsafe impl<'a, 'b: 'a, T, H: Home> PushKernelArg<&'b Buffer<T, H>> for LaunchArgs<'a> {
    fn arg(&mut self, buffer: &'b Buffer<T, H>) -> &mut Self {
        buffer.push(self, Access::Read);
        self
    }
}

// SAFETY: as for the shared reference.
unsafe impl<'a, 'b: 'a, T, H: Home> PushKernelArg<&'b mut Buffer<T, H>> for LaunchArgs<'a> {
    fn arg(&mut self, buffer: &'b mut Buffer<T, H>) -> &mut Self {
        Buffer::push(buffer, self, Access::Write);
        self
    }
}

impl<T, H: Home> fmt::Debug for Buffer<T, H> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let address = format_args!("{:#x}", self.address);
        formatter
            .debug_struct("Buffer")
            .field("address", &address)
            .field("len", &self.len)
            .finish_non_exhaustive()
    }
}
