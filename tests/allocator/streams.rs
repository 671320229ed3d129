//! Buffers used on streams other than the one that allocated them.

use cudarc::driver::CudaContext;

use crate::standin::*;

#[test]
fn a_launch_on_another_stream_follows_the_owner_and_delays_reuse() {
    with_gpus(|| {
        let (allocator, owner) = job(0);
        let side = owner.context().new_stream().unwrap();
        let [mut out, from] = [(); 2].map(|()| allocator.alloc_zeros::<u32>(&owner, 8).unwrap());
        let gate = Gate::on_stream(&owner);
        launch(&side, &mut out, &from);
        assert!(is_busy(&side));

        let busy = [address(&out), address(&from)];
        drop((out, from));
        assert!(!busy.contains(&address(&bytes(&allocator, &owner, 32))));
        assert_eq!((allocator.stats(0).releasable, allocator.empty_cache().unwrap()), (0, 0));
        drop(gate);
        assert_eq!(allocator.empty_cache().unwrap(), 2 * MIB);
    });
}

#[test]
fn reads_run_together_and_a_write_waits_for_them() {
    with_gpus(|| {
        let (allocator, owner) = job(0);
        let [slow, quick] = [(); 2].map(|()| owner.context().new_stream().unwrap());
        let mut buffer = bytes(&allocator, &owner, 8);
        let _gate = Gate::on_stream(&slow);
        for stream in [&slow, &quick, &owner] {
            stream.clone_dtoh(&buffer).unwrap();
        }
        assert!(!is_busy(&quick) && !is_busy(&owner));
        owner.memset_zeros(&mut buffer).unwrap();
        assert!(is_busy(&owner));
    });
}

#[test]
fn a_read_waits_for_a_write_on_another_stream() {
    with_gpus(|| {
        let (allocator, owner) = job(0);
        let writer = owner.context().default_stream();
        let [mut out, from] = [(); 2].map(|()| allocator.alloc_zeros::<u32>(&owner, 8).unwrap());
        let _gate = Gate::on_stream(&writer);
        launch(&writer, &mut out, &from);
        owner.clone_dtoh(&from).unwrap();
        assert!(!is_busy(&owner));
        owner.clone_dtoh(&out).unwrap();
        assert!(is_busy(&owner));
    });
}

#[test]
fn a_new_stream_with_an_old_handle_does_not_hide_unfinished_work() {
    with_gpus(|| {
        let (allocator, owner) = job(0);
        let buffer = bytes(&allocator, &owner, 8);
        let first = owner.context().new_stream().unwrap();
        let (handle, gate) = (first.cu_stream(), Gate::on_stream(&first));
        first.clone_dtoh(&buffer).unwrap();
        drop(first);
        let second = owner.context().new_stream().unwrap();
        assert_eq!(second.cu_stream(), handle);
        second.clone_dtoh(&buffer).unwrap();
        drop(buffer);
        assert_eq!(allocator.stats(0).releasable, 0);
        drop(gate);
        assert_eq!(allocator.stats(0).releasable, 2 * MIB);
    });
}

#[test]
fn dropped_streams_pass_on_no_blocks_and_leave_no_cache_behind() {
    with_gpus(|| {
        let (allocator, first) = job(0);
        // More streams than the stand-in can have at once.
        for _ in 0..300 {
            drop(bytes(&allocator, &first.context().new_stream().unwrap(), 20 * MIB));
        }
        assert_eq!((frees_begun(), allocator.stats(0).peak_held), (299 * paged_or(10, 1), 20 * MIB));
    });
}

#[test]
fn a_full_device_waits_for_other_streams() {
    with_gpus(|| {
        let (allocator, owner) = job(0);
        let side = owner.context().new_stream().unwrap();
        let (buffer, gate) = (bytes(&allocator, &owner, ROOM), Gate::on_stream(&side));
        drop(cudarc::driver::DevicePtr::device_ptr(&buffer, &side));
        drop(buffer);
        std::thread::scope(|scope| {
            scope.spawn(|| bytes(&allocator, &owner, ROOM));
            eventually("the retry", || (allocator.stats(0).retries == 1).then_some(()));
            drop(gate);
        });
        assert_eq!(allocator.stats(0).ooms, 0);
    });
}

#[test]
fn a_block_that_another_device_used_comes_back_at_the_next_miss() {
    with_gpus(|| {
        let (allocator, owner) = job(0);
        let peer = CudaContext::new(1).unwrap().new_stream().unwrap();
        let [mut out, from] = [&peer, &owner].map(|stream| allocator.alloc_zeros(stream, 8).unwrap());
        let gate = Gate::on_stream(&owner);
        launch(&peer, &mut out, &from);
        assert!(is_busy(&peer));
        drop((out, from, gate));
        assert_eq!([0, 1].map(|gpu| allocator.stats(gpu).releasable), [0, 2 * MIB]);
        for _ in 0..40 {
            let [mut out, from] =
                [&peer, &owner].map(|stream| allocator.alloc_zeros(stream, 3 << 20).unwrap());
            launch(&peer, &mut out.slice_mut(..8), &from);
        }
        allocator.empty_cache().unwrap();
        assert_eq!((held(0), allocator.stats(0).retries), (0, 0));
    });
}

#[test]
fn the_source_of_a_copy_to_another_device_is_neither_reused_nor_written_until_that_is_done() {
    with_gpus(|| {
        let (allocator, owner) = job(0);
        let peer = CudaContext::new(1).unwrap().new_stream().unwrap();
        let [mut to, mut written, dropped] =
            [&peer, &owner, &owner].map(|stream| bytes(&allocator, stream, 8));
        let gate = Gate::on_stream(&peer);
        peer.memcpy_dtod(&written, &mut to).unwrap();
        peer.memcpy_dtod(&dropped, &mut to).unwrap();
        owner.context().bind_to_thread().unwrap();
        let busy = address(&dropped);
        drop(dropped);
        assert_ne!(address(&bytes(&allocator, &owner, 8)), busy);
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                owner.memset_zeros(&mut written).unwrap();
                is_busy(&peer)
            });
            eventually("a wait, or the write", || {
                (context_waits() > 0 || writer.is_finished()).then_some(())
            });
            drop(gate);
            assert!(!writer.join().unwrap());
        });
    });
}
