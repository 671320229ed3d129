//! Allocating, using and dropping buffers.

use cudarc::driver::{CudaContext, DeviceSlice};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use vramscope::allocator::{Allocator, Error};

use crate::monitor::{EMPTY_CACHE, Monitor};
use crate::standin::*;

#[test]
fn copies_and_launches_take_buffers() {
    with_gpus(|| {
        let (allocator, stream) = job(0);
        let [mut a, mut b, mut c] = [(); 3].map(|()| allocator.alloc_zeros::<u32>(&stream, 3).unwrap());
        stream.memcpy_htod(&[10, 20, 30], &mut a).unwrap();
        launch(&stream, &mut b, &a);
        stream.memcpy_dtod(&b, &mut c).unwrap();
        assert_eq!(stream.clone_dtoh(&c).unwrap(), [20, 41, 62]);

        let reused = address(&a);
        drop(a);
        let zeros = allocator.alloc_zeros::<u32>(&stream, 3).unwrap();
        assert_eq!((address(&zeros), stream.clone_dtoh(&zeros).unwrap()), (reused, vec![0; 3]));
    });
}

#[test]
fn odd_requests_take_no_memory() {
    with_gpus(|| {
        let (allocator, stream) = job(0);
        let empty = allocator.alloc_zeros::<f32>(&stream, 0).unwrap();
        assert!(empty.is_empty() && stream.clone_dtoh(&empty).unwrap().is_empty());
        assert_eq!(allocator.alloc_zeros::<[u8; 0]>(&stream, 7).unwrap().len(), 7);
        assert!(matches!(allocator.alloc_zeros::<u64>(&stream, usize::MAX / 4), Err(Error::TooLong)));
        assert!(matches!(allocator.alloc_zeros::<u8>(&stream, usize::MAX), Err(Error::TooLong)));
        let largest = allocator.alloc_zeros::<u8>(&stream, isize::MAX as usize);
        assert!(matches!(largest, Err(Error::OutOfMemory { .. })));
        let per_thread = stream.context().per_thread_stream();
        assert!(matches!(allocator.alloc_zeros::<u8>(&per_thread, 1), Err(Error::PerThreadStream)));
        assert_eq!(held(0), 0);
    });
}

#[test]
fn a_full_device_gets_the_cache_back_before_an_allocation_fails() {
    with_segments(|| {
        let (allocator, stream) = job(0);
        drop(bytes(&allocator, &stream, 200 * MIB));
        let _large = bytes(&allocator, &stream, ROOM - 4 * MIB);
        // There is no room for a shared segment, but there is for the block alone.
        let _last = bytes(&allocator, &stream, 3 * MIB);
        let Err(Error::OutOfMemory { requested, stats, .. }) = allocator.alloc_zeros::<u8>(&stream, 9) else {
            panic!("the device should be full");
        };
        assert_eq!((requested, stats.live, stats.retries, stats.ooms), (9, ROOM - MIB, 3, 1));
    });
}

#[test]
fn threads_on_two_devices_never_share_memory_while_the_cache_is_emptied() {
    with_gpus(|| {
        let allocator = &Allocator::new().unwrap();
        let streams = [0, 1].map(|gpu| CudaContext::new(gpu).unwrap().new_stream().unwrap());
        std::thread::scope(|scope| {
            let workers = [0, 1, 2, 3].map(|worker| {
                let owner = &streams[worker % 2];
                scope.spawn(move || {
                    let side = owner.context().new_stream().unwrap();
                    let mut live = std::collections::VecDeque::new();
                    for turn in 0..200 {
                        let contents = vec![(turn * 4 + worker) as u8; 1 + turn * 7919 % 1_500_000];
                        let mut buffer = bytes(allocator, owner, contents.len() as u64);
                        [owner, &side][turn % 2].memcpy_htod(&contents, &mut buffer).unwrap();
                        live.push_back((buffer, contents));
                        if live.len() > 5 {
                            let (buffer, contents) = live.pop_front().unwrap();
                            assert!(owner.clone_dtoh(&buffer).unwrap() == contents);
                        }
                    }
                })
            });
            while !workers.iter().all(|worker| worker.is_finished()) {
                allocator.empty_cache().unwrap();
                std::thread::yield_now();
            }
        });
        for gpu in 0..2 {
            let stats = allocator.stats(gpu);
            assert_eq!((stats.live, stats.allocations), (0, 400));
            assert_eq!((stats.cached, stats.releasable), (held(gpu), held(gpu)));
        }
    });
}

#[test]
fn the_last_buffer_takes_the_cache_and_the_channel_with_it() {
    with_gpus(|| {
        let (allocator, stream) = job(0);
        let buffer = bytes(&allocator, &stream, 1);
        drop(allocator);
        assert!(held(0) > 0 && Monitor::find().is_some());
        drop(buffer);
        assert!(held(0) == 0 && Monitor::find().is_none());
    });
}

#[test]
fn a_forked_child_drops_its_copies_and_leaves_the_parent_alone() {
    unsafe extern "C" {
        fn fork() -> i32;
        safe fn _exit(status: i32) -> !;
    }
    /// Ends the child if the test gives up on it.
    struct Child(Option<Pid>);
    impl Drop for Child {
        fn drop(&mut self) {
            self.0.map(|pid| kill_process(pid, Signal::KILL));
        }
    }

    with_gpus(|| {
        let (allocator, stream) = job(0);
        let buffer = bytes(&allocator, &stream, MIB);
        drop(bytes(&allocator, &stream, 30 * MIB));
        // The fork comes while the channel's thread is inside a release, holding its lock.
        let (mut monitor, gate) = (Monitor::find().unwrap(), Gate::on_frees());
        monitor.send(EMPTY_CACHE, crate::monitor::PATIENT);
        eventually("the free", || (frees_begun() > 0).then_some(()));
        // SAFETY: the child only calls the allocator, which is what is being tested, and exits.
        let Some(pid) = Pid::from_raw(unsafe { fork() }) else {
            let refused = matches!(allocator.empty_cache(), Err(Error::Forked))
                && matches!(allocator.alloc_zeros::<u8>(&stream, 1), Err(Error::Forked));
            drop((buffer, allocator));
            _exit(i32::from(!refused));
        };
        let mut child = Child(Some(pid));
        let (_, status) = eventually("the child", || waitpid(Some(pid), WaitOptions::NOHANG).unwrap());
        child.0 = None;
        assert_eq!(status.exit_status(), Some(0));
        drop(gate);
        assert_eq!(monitor.outcome()["returned"], 30 * MIB);
        assert_eq!(monitor.pools(), [(0x11, [MIB, MIB, 0])]);
    });
}

#[test]
fn a_missing_driver_is_an_error() {
    let test = || assert!(matches!(Allocator::new(), Err(Error::NoDriver)));
    in_child(test, |directory| {
        // The loader stops at a file that it cannot load, so these hide a real driver too.
        for name in ["libcuda.so", "libcuda.so.1"] {
            std::fs::write(directory.join(name), "").unwrap();
        }
        directory.to_owned()
    });
}
