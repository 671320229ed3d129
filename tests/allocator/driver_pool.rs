//! A program that allocates through plain cudarc, and adds one call.

use cudarc::driver::CudaContext;
use serde_json::json;
use vramscope::allocator::{Error, attach_driver_pool};

use crate::capture::capture;
use crate::monitor::{EMPTY_CACHE, Monitor, PREDICT};
use crate::standin::*;

fn attached() -> Monitor {
    attach_driver_pool().unwrap();
    let mut monitor = Monitor::find().unwrap();
    monitor.backend = "driver pool\0";
    monitor
}

#[test]
fn the_pool_is_shown_and_trimmed_with_no_context_elsewhere() {
    with_gpus_of("pools=1", || {
        let mut monitor = attached();
        assert_eq!(monitor.ask(EMPTY_CACHE), json!({"predicted": 0, "returned": 0}));
        assert!(monitor.pools().is_empty() && events().is_empty());

        let stream = CudaContext::new(1).unwrap().new_stream().unwrap();
        let [_live, dropped] = [31, 65].map(|mib| stream.alloc_zeros::<u8>(mib << 20).unwrap());
        drop(dropped);
        assert_eq!(monitor.ask(PREDICT), json!({"predicted": 64 * MIB}));
        assert_eq!(monitor.pools(), [(0x22, [31 * MIB, 65 * MIB, 64 * MIB])]);
        let outcome = capture(&stream, || monitor.ask(EMPTY_CACHE));
        assert_eq!(outcome, json!({"predicted": 64 * MIB, "returned": 64 * MIB}));
        assert_eq!((monitor.pools(), held(1)), (vec![(0x22, [31 * MIB, MIB, 0])], 32 * MIB));
        assert_eq!(events(), ["context gpu=1", "free-during-capture"]);
    });
}

#[test]
fn a_device_without_pools_is_unknown_and_not_empty() {
    with_paging(|| {
        let _live = CudaContext::new(0).unwrap().default_stream().alloc_zeros::<u8>(8).unwrap();
        assert!(attached().pools().is_empty());
    });
}

#[test]
fn a_second_call_adds_nothing_and_a_forked_child_is_refused_and_can_exit() {
    with_gpus_of("pools=1", || {
        let files = || (attach_driver_pool().unwrap(), std::fs::read_dir("/proc/self/fd").unwrap().count()).1;
        assert_eq!(files(), files());
        let mut status = -1;
        // SAFETY: the child takes none of our locks, and the parent waits for its own child.
        unsafe {
            match libc::fork() {
                0 => libc::exit(i32::from(!matches!(attach_driver_pool(), Err(Error::Forked)))),
                child => libc::waitpid(child, &mut status, 0),
            };
        }
        assert_eq!(status, 0);
    });
}
