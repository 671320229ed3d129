//! Graph captures survive the allocator, and graphs keep their memory.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::CUstreamCaptureMode;
use cudarc::driver::{CudaContext, CudaStream, result};
use vramscope::allocator::Error;

use crate::monitor::{EMPTY_CACHE, Monitor, PATIENT};
use crate::standin::*;

pub fn capture<T>(stream: &Arc<CudaStream>, during: impl FnOnce() -> T) -> T {
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    let outcome = during();
    // SAFETY: the stream is borrowed.
    unsafe { result::stream::end_capture(stream.cu_stream()) }.expect("the capture was broken");
    outcome
}

#[test]
fn memory_used_in_a_capture_is_neither_reused_nor_freed_until_the_job_says() {
    with_gpus(|| {
        let (allocator, owner) = job(0);
        let capturing = owner.context().new_stream().unwrap();
        let from = allocator.alloc_zeros::<u32>(&owner, 8).unwrap();
        capture(&capturing, || {
            let mut out = allocator.alloc_zeros::<u32>(&capturing, 8).unwrap();
            launch(&capturing, &mut out, &from);
        });
        let pinned = address(&from);
        drop(from);
        assert_ne!(address(&bytes(&allocator, &owner, 32)), pinned);
        assert_eq!((allocator.stats(0).cached, allocator.empty_cache().unwrap()), (4 * MIB, 0));
        // SAFETY: the graph was never instantiated.
        unsafe { allocator.release_graph_memory() };
        assert_eq!(allocator.empty_cache().unwrap(), 4 * MIB);
    });
}

#[test]
fn finished_events_are_collected_without_breaking_a_capture() {
    with_gpus(|| {
        let (allocator, owner) = job(0);
        let buffer = bytes(&allocator, &owner, 8);
        owner.context().new_stream().unwrap().clone_dtoh(&buffer).unwrap();
        capture(&owner, || {
            drop(buffer);
            assert_eq!(allocator.stats(0).releasable, 2 * MIB);
        });
    });
}

#[test]
fn nothing_is_freed_during_a_capture_on_any_device() {
    with_gpus(|| {
        let (allocator, stream) = job(0);
        let other = CudaContext::new(1).unwrap().new_stream().unwrap();
        let _known = bytes(&allocator, &other, 1);
        drop(bytes(&allocator, &stream, 200 * MIB));
        let second = stream.context().new_stream().unwrap();
        let mut monitor = Monitor::find().unwrap();
        capture(&other, || {
            assert!(matches!(allocator.empty_cache(), Err(Error::Capturing)));
            assert!(matches!(
                allocator.alloc_zeros::<u8>(&second, 210 << 20),
                Err(Error::OutOfMemory { .. })
            ));
            monitor.send(EMPTY_CACHE, Duration::from_secs(2));
            assert!(monitor.outcome()["error"].as_str().unwrap().contains("capturing"));
            monitor.send(EMPTY_CACHE, PATIENT);
        });
        assert_eq!(monitor.outcome()["returned"], 200 * MIB);
        // The out-of-memory report asks NVML for the neighbours.
        assert_eq!(events(), ["context gpu=0", "context gpu=1", "nvml-init"]);
    });
}

#[test]
fn a_capture_that_the_allocator_cannot_see_survives_a_free() {
    with_gpus(|| {
        let (allocator, stream) = job(0);
        drop(bytes(&allocator, &stream, 30 * MIB));
        let unknown = stream.context().new_stream().unwrap();
        let outcome = capture(&unknown, || Monitor::find().unwrap().ask(EMPTY_CACHE));
        assert_eq!(outcome["returned"], 30 * MIB);
    });
}
