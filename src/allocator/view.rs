//! Parts of a [`Buffer`], which cudarc's copies, launches and libraries accept as they do the whole.
//!
//! A view has no ordering of its own: `buffer` counts each use of it as a use of the whole buffer.

// `PushKernelArg` is an unsafe trait.
#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaStream, CudaView, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg, SyncOnDrop,
};

use super::buffer::Buffer;
use super::handles::Marker;
use super::home::{Home, Owned};
use super::uses::Access;

/// Part of a [`Buffer`], to read. Pass `&view` wherever you would pass `&buffer`.
pub struct View<'a, T, H: Home = Owned> {
    buffer: &'a Buffer<T, H>,
    /// A launch points at this field.
    address: CUdeviceptr,
    len: usize,
    aliases: OnceLock<Box<Alias>>,
}

/// Part of a [`Buffer`], to read or write. Pass `&mut view` wherever you would pass `&mut buffer`.
///
/// It borrows the buffer exclusively:
///
/// ```compile_fail,E0502
/// # fn both(buffer: &mut vramscope::allocator::Buffer<u8>) {
/// let (written, read) = (buffer.slice_mut(..4), buffer.slice(2..));
/// # }
/// ```
pub struct ViewMut<'a, T, H: Home = Owned>(View<'a, T, H>, PhantomData<&'a mut Buffer<T, H>>);

/// An extra stream's marker, moved to the view's address. A launch borrows its arguments, so the view
/// keeps these in a list that only grows, one for each stream that has launched on it.
struct Alias {
    marker: usize,
    view: CudaView<'static, u8>,
    next: OnceLock<Box<Alias>>,
}

impl<T, H: Home> Buffer<T, H> {
    /// These elements, to read. Like a slice's index, it panics if they are out of bounds.
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> View<'_, T, H> {
        self.whole().slice(range)
    }

    /// These elements, to write. It panics if they are out of bounds.
    #[track_caller]
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> ViewMut<'_, T, H> {
        self.slice(range).into_mut()
    }

    /// The elements before `middle` and the rest, to write. It panics if `middle` is past the end.
    #[track_caller]
    pub fn split_at_mut(&mut self, middle: usize) -> (ViewMut<'_, T, H>, ViewMut<'_, T, H>) {
        (self.slice(..middle).into_mut(), self.slice(middle..).into_mut())
    }

    fn whole(&self) -> View<'_, T, H> {
        View { buffer: self, address: self.address(), len: self.len(), aliases: OnceLock::new() }
    }
}

impl<'a, T, H: Home> View<'a, T, H> {
    /// As [`Buffer::slice`], counting from the start of this view.
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> View<'a, T, H> {
        let bounds = (range.start_bound().cloned(), range.end_bound().cloned());
        // As many elements of no size, so that a real slice checks the bounds and measures them.
        let elements = &[(); usize::MAX][..self.len];
        let Some(part) = elements.get(bounds) else {
            panic!("the range {bounds:?} does not lie within {} elements", self.len)
        };
        let start = self.len - elements[(bounds.0, Bound::Unbounded)].len();
        let address = self.address + (start * size_of::<T>()) as u64;
        View { buffer: self.buffer, address, len: part.len(), aliases: OnceLock::new() }
    }

    /// The caller has borrowed these elements exclusively.
    fn into_mut(self) -> ViewMut<'a, T, H> {
        ViewMut(self, PhantomData)
    }

    fn push<'b>(&'b self, launch: &mut LaunchArgs<'b>, access: Access) {
        match self.buffer.begin_launch(launch, access) {
            Some(marker) => launch.arg(self.alias(marker)),
            None => launch.arg(&self.address),
        };
    }

    fn alias(&self, marker: &'a Marker) -> &CudaView<'a, u8> {
        let (key, offset) =
            (std::ptr::from_ref(marker).addr(), (self.address - self.buffer.address()) as usize);
        let mut link = &self.aliases;
        loop {
            let alias = link.get_or_init(|| {
                let view = marker.slice().slice(offset..offset);
                // SAFETY: the marker lives for `'a`, the alias is borrowed for no longer, and dropping
                // it reads nothing. Storing `'a` itself would make views invariant in their lifetime.
                let view = unsafe { std::mem::transmute::<CudaView<'a, u8>, CudaView<'static, u8>>(view) };
                Box::new(Alias { marker: key, view, next: OnceLock::new() })
            });
            if alias.marker == key {
                return &alias.view;
            }
            link = &alias.next;
        }
    }
}

impl<T, H: Home> ViewMut<'_, T, H> {
    /// As [`Buffer::slice`], counting from the start of this view.
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> View<'_, T, H> {
        self.0.slice(range)
    }

    /// As [`Buffer::slice_mut`], counting from the start of this view.
    #[track_caller]
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> ViewMut<'_, T, H> {
        self.slice(range).into_mut()
    }

    /// As [`Buffer::split_at_mut`], counting from the start of this view.
    #[track_caller]
    pub fn split_at_mut(&mut self, middle: usize) -> (ViewMut<'_, T, H>, ViewMut<'_, T, H>) {
        (self.slice(..middle).into_mut(), self.slice(middle..).into_mut())
    }
}

impl<T, H: Home> DeviceSlice<T> for View<'_, T, H> {
    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.buffer.stream()
    }
}

impl<T, H: Home> DeviceSlice<T> for ViewMut<'_, T, H> {
    fn len(&self) -> usize {
        self.0.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.0.stream()
    }
}

impl<T, H: Home> DevicePtr<T> for View<'_, T, H> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        (self.address, self.buffer.use_on(stream, Access::Read))
    }
}

impl<T, H: Home> DevicePtr<T> for ViewMut<'_, T, H> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.0.device_ptr(stream)
    }
}

impl<T, H: Home> DevicePtrMut<T> for ViewMut<'_, T, H> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        (self.0.address, self.0.buffer.use_on(stream, Access::Write))
    }
}

// SAFETY: this pushes one device address, whose storage is borrowed for as long as the launch.
unsafe impl<'a, 'b: 'a, T, H: Home> PushKernelArg<&'b View<'_, T, H>> for LaunchArgs<'a> {
    fn arg(&mut self, view: &'b View<'_, T, H>) -> &mut Self {
        view.push(self, Access::Read);
        self
    }
}

// SAFETY: as for a `View`.
unsafe impl<'a, 'b: 'a, T, H: Home> PushKernelArg<&'b ViewMut<'_, T, H>> for LaunchArgs<'a> {
    fn arg(&mut self, view: &'b ViewMut<'_, T, H>) -> &mut Self {
        self.arg(&view.0)
    }
}

// SAFETY: as for a `View`.
unsafe impl<'a, 'b: 'a, T, H: Home> PushKernelArg<&'b mut ViewMut<'_, T, H>> for LaunchArgs<'a> {
    fn arg(&mut self, view: &'b mut ViewMut<'_, T, H>) -> &mut Self {
        view.0.push(self, Access::Write);
        self
    }
}

impl<T, H: Home> fmt::Debug for View<'_, T, H> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let address = format_args!("{:#x}", self.address);
        formatter.debug_struct("View").field("address", &address).field("len", &self.len).finish()
    }
}

impl<T, H: Home> fmt::Debug for ViewMut<'_, T, H> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("ViewMut").field(&self.0).finish()
    }
}
