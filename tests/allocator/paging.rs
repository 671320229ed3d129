//! What mapping pages on demand adds, and the care that unmapping them needs.

use vramscope::allocator::Error;

use crate::standin::*;

#[test]
fn scattered_free_pages_serve_a_large_block() {
    with_paging(|| {
        let (allocator, stream) = job(0);
        let blocks = [60, 2, 60, 2].map(|mib| bytes(&allocator, &stream, mib * MIB));
        let [first, _kept, second, _also_kept] = blocks;
        drop((first, second));
        let mut large = bytes(&allocator, &stream, 120 * MIB);
        stream.memset_zeros(&mut large).unwrap();
        let stats = allocator.stats(0);
        assert_eq!((stats.peak_held, stats.retries, held(0)), (156 * MIB, 0, 156 * MIB));
    });
}

#[test]
fn pages_stay_mapped_until_the_work_on_them_is_over() {
    with_paging(|| {
        let (allocator, stream) = job(0);
        let _live = bytes(&allocator, &stream, 1);
        drop(bytes(&allocator, &stream, 30 * MIB));
        let gate = Gate::on_stream(&stream);
        std::thread::scope(|scope| {
            let release = scope.spawn(|| allocator.empty_cache().unwrap());
            eventually("the release", || (allocator.stats(0).releasable == 0).then_some(()));
            drop(bytes(&allocator, &stream, 1));
            assert_eq!((frees_begun(), held(0)), (0, 32 * MIB));
            drop(gate);
            assert_eq!(release.join().unwrap(), 30 * MIB);
        });
    });
}

#[test]
fn a_failed_allocation_keeps_no_pages() {
    with_paging(|| {
        let (allocator, stream) = job(0);
        let _large = bytes(&allocator, &stream, ROOM - 10 * MIB);
        for size in [20 << 20, 1 << 30] {
            assert!(matches!(allocator.alloc_zeros::<u8>(&stream, size), Err(Error::OutOfMemory { .. })));
            assert_eq!(held(0), ROOM - 10 * MIB);
        }
        let _rest = bytes(&allocator, &stream, 10 * MIB);
    });
}

/// The stand-in refuses a page whose mark does not match the device, so the other tests cover one without.
#[test]
fn pages_are_marked_for_rdma_where_the_device_has_it() {
    with_gpus_of("rdma=1", || {
        let (allocator, stream) = job(0);
        let _buffer = bytes(&allocator, &stream, 3 * MIB);
        assert_eq!(held(0), 4 * MIB);
    });
}
