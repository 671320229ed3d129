//! A plain cudarc program with the one call added. It obeys each line of input, then prints its pool's figures.

#![allow(unsafe_code)]

use cudarc::driver::sys::{self, CUmemPool_attribute as Attribute};
use cudarc::driver::{CudaContext, result};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    vramscope::allocator::attach_driver_pool()?;
    let mut stream = CudaContext::new(0)?.new_stream()?;
    // The puppet reads its pool during its own capture too. This does not affect our thread's mode.
    let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: `mode` is a valid place for the old mode.
    unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.result()?;
    let mut slices = Vec::new();
    for line in std::io::stdin().lines() {
        let mut pool = std::ptr::null_mut();
        for word in line?.split_whitespace() {
            // SAFETY: `pool` is a valid place for the answer.
            unsafe { sys::cuDeviceGetMemPool(&mut pool, 0) }.result()?;
            match word.split_once('=').unwrap_or((word, "")) {
                ("alloc", mib) => slices.push(stream.alloc_zeros::<u8>(mib.parse::<usize>()? << 20)?),
                ("free", place) => drop(slices.remove(place.parse()?)),
                ("sync", _) => stream.synchronize()?,
                ("check", _) => {
                    for slice in &mut slices {
                        let pattern = vec![0x5a; slice.len()];
                        stream.memcpy_htod(&pattern, slice)?;
                        assert!(stream.clone_dtoh(slice)? == pattern);
                    }
                }
                ("keep", _) => {
                    let (attribute, mut all) = (Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
                    // SAFETY: the threshold has 64 bits.
                    unsafe { sys::cuMemPoolSetAttribute(pool, attribute, (&raw mut all).cast()) }.result()?;
                }
                ("capture", _) => {
                    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?
                }
                // SAFETY: the stream is borrowed.
                ("end", _) => _ = unsafe { result::stream::end_capture(stream.cu_stream()) }?,
                ("restart", _) => {
                    slices.clear();
                    drop(stream);
                    stream = CudaContext::new(0)?.new_stream()?;
                }
                _ => return Err(format!("unknown word {word}").into()),
            }
        }
        let (mut live, mut held) = (0u64, 0u64);
        // SAFETY: the pointers are to locals, and both attributes have 64 bits.
        unsafe {
            sys::cuDeviceGetMemPool(&mut pool, 0).result()?;
            sys::cuMemPoolGetAttribute(
                pool,
                Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT,
                (&raw mut live).cast(),
            )
            .result()?;
            let reserved = Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT;
            sys::cuMemPoolGetAttribute(pool, reserved, (&raw mut held).cast()).result()?;
        }
        println!(r#"{{"live":{live},"cached":{}}}"#, held - live);
    }
    Ok(())
}
