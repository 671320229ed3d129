//! Parts of a buffer reach the right elements, and follow the buffer's rules for streams.

use std::ops::Bound;
use std::panic::{AssertUnwindSafe, catch_unwind};

use cudarc::driver::DeviceSlice;

use crate::capture::capture;
use crate::standin::*;

#[test]
fn copies_and_launches_reach_only_their_part_on_any_stream() {
    with_gpus(|| {
        let (allocator, owner) = job(0);
        let [second, third] = [(); 2].map(|()| owner.context().new_stream().unwrap());
        let mut buffer = allocator.alloc_zeros::<u32>(&owner, 9).unwrap();
        let (mut low, mut high) = buffer.split_at_mut(3);
        second.memcpy_htod(&[10, 20], &mut low.slice_mut(1..)).unwrap();
        let from = low.slice(1..=2);
        for (turn, stream) in [&owner, &second, &third].into_iter().enumerate() {
            launch(stream, &mut high.slice_mut(2 * turn..).split_at_mut(2).0, &from);
        }
        third.memcpy_dtod(&high.slice(1..).slice(..1), &mut low.slice_mut(..1)).unwrap();
        assert_eq!(owner.clone_dtoh(&buffer).unwrap(), [41, 10, 20, 20, 41, 20, 41, 20, 41]);
    });
}

#[test]
fn a_view_is_ordered_and_delays_reuse_as_its_buffer_would() {
    with_gpus(|| {
        let (allocator, owner) = job(0);
        let [quick, slow] = [(); 2].map(|()| owner.context().new_stream().unwrap());
        let [mut out, from] = [(); 2].map(|()| allocator.alloc_zeros::<u32>(&owner, 8).unwrap());
        let (read, gate) = (from.slice(4..), Gate::on_stream(&slow));
        // The same view on two streams must leave a marker on each.
        launch(&quick, &mut out.slice_mut(..4), &read);
        launch(&slow, &mut out.slice_mut(4..), &read);
        owner.clone_dtoh(&read).unwrap();
        assert!(!is_busy(&owner));
        quick.clone_dtoh(&out.slice(6..)).unwrap();
        assert!(is_busy(&quick));

        let busy = address(&from);
        drop(from);
        assert_ne!(address(&bytes(&allocator, &owner, 32)), busy);
        drop((out, gate));
        assert_eq!(allocator.empty_cache().unwrap(), 2 * MIB);
    });
}

#[test]
fn a_view_in_a_capture_pins_its_buffer() {
    with_paging(|| {
        let (allocator, stream) = job(0);
        let mut buffer = allocator.alloc_zeros::<u32>(&stream, 8).unwrap();
        let (mut out, from) = buffer.split_at_mut(4);
        capture(&stream, || launch(&stream, &mut out, &from));
        drop(buffer);
        assert_eq!(allocator.empty_cache().unwrap(), 0);
    });
}

#[test]
fn a_range_out_of_bounds_panics_and_an_empty_one_does_not() {
    with_paging(|| {
        let (allocator, stream) = job(0);
        let (buffer, empty) = (bytes(&allocator, &stream, 8), bytes(&allocator, &stream, 0));
        let view = buffer.slice(2..6);
        std::thread::scope(|scope| scope.spawn(|| assert!(view.slice(4..).is_empty())).join().unwrap());
        assert!(empty.slice(..).is_empty());
        for range in [
            (Bound::Unbounded, Bound::Excluded(5)),
            (Bound::Included(3), Bound::Excluded(2)),
            (Bound::Unbounded, Bound::Included(usize::MAX)),
            (Bound::Excluded(usize::MAX), Bound::Unbounded),
        ] {
            let panic = catch_unwind(AssertUnwindSafe(|| view.slice(range).len())).unwrap_err();
            assert!(panic.downcast_ref::<String>().unwrap().ends_with("within 4 elements"));
        }
    });
}

#[test]
fn a_streams_own_handle_gives_buffers_that_work_and_are_counted_like_any_other() {
    with_gpus(|| {
        let (allocator, owner) = job(0);
        let (on_stream, other) = (allocator.on(&owner).unwrap(), owner.context().new_stream().unwrap());
        let [mut out, mut from] = [(); 2].map(|()| on_stream.alloc_zeros::<u32>(4).unwrap());
        other.memcpy_htod(&[10, 20], &mut from.slice_mut(..2)).unwrap();
        launch(&other, &mut out.slice_mut(2..), &from.slice(..2));
        assert_eq!(owner.clone_dtoh(&out).unwrap(), [0, 0, 20, 41]);
        assert_eq!((allocator.stats(0).live, allocator.stats(0).allocations), (1024, 2));
        drop((out, from));
        assert_eq!((allocator.stats(0).live, allocator.stats(0).peak_live), (0, 1024));
    });
}
