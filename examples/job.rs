//! A job on the caching allocator: runs a kernel on two streams and checks the result.
//!
//! With `--hold` it stays, with live buffers and a fragmented cache, for `vramscope` to look at.
//! It prints its figures as JSON, and again after each line of input, checking its memory each time.

// Launching a kernel and allocating without zeroing are unsafe.
#![allow(unsafe_code)]

mod support {
    pub mod outcome;
}

use std::process::ExitCode;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaFunction, CudaStream, DeviceSlice, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use support::outcome::{Result, exit_code, say};
use vramscope::allocator::{Allocator, Buffer};

const USAGE: &str = "usage: job [--hold] [--device N] [--try-mib N | --need-mib N]";
const MIB: usize = 1 << 20;
/// Not a multiple of the block size, so that the kernel's bounds check matters.
const LENGTH: u32 = 100_000;

fn main() -> ExitCode {
    let Some(options) = arguments() else {
        eprintln!("{USAGE}");
        return ExitCode::from(2);
    };
    exit_code(run(options))
}

#[derive(Default)]
struct Options {
    hold: bool,
    device: usize,
    /// The MiB of one more buffer, and whether the job fails if there is no room for it.
    extra: Option<(usize, bool)>,
}

fn arguments() -> Option<Options> {
    let mut options = Options::default();
    let mut words = std::env::args().skip(1);
    while let Some(word) = words.next() {
        match word.as_str() {
            "--hold" => options.hold = true,
            "--device" => options.device = words.next()?.parse().ok()?,
            "--try-mib" => options.extra = Some((words.next()?.parse().ok()?, false)),
            "--need-mib" => options.extra = Some((words.next()?.parse().ok()?, true)),
            _ => return None,
        }
    }
    Some(options)
}

fn run(Options { hold, device, extra }: Options) -> Result<()> {
    let job = Job::new(device)?;
    job.compute()?;
    // Either way, a failure leaves a report for `vramscope oom`.
    if let Some((mib, is_needed)) = extra
        && let Err(error) = job.allocator.alloc_zeros::<u8>(&job.main, mib.saturating_mul(MIB))
        && is_needed
    {
        return Err(error.into());
    }
    if !hold {
        return say(format_args!("ok: {LENGTH} results are right, across two streams"));
    }
    let kept = job.fragment()?;
    job.report()?;
    for line in std::io::stdin().lines() {
        line?;
        job.verify(&kept)?;
        job.compute()?;
        job.report()?;
    }
    Ok(())
}

struct Job {
    allocator: Allocator,
    main: Arc<CudaStream>,
    side: Arc<CudaStream>,
    kernel: CudaFunction,
}

impl Job {
    fn new(device: usize) -> Result<Self> {
        // First, because it reports a missing driver where cudarc would panic.
        let allocator = Allocator::new()?;
        let context = CudaContext::new(device)?;
        let module = context.load_module(Ptx::from_src(include_str!("job.ptx")))?;
        let kernel = module.load_function("scale_add")?;
        Ok(Self { allocator, main: context.new_stream()?, side: context.new_stream()?, kernel })
    }

    /// Passes data from one stream to the other and back. The buffers do the ordering.
    fn compute(&self) -> Result<()> {
        let zeros = || self.allocator.alloc_zeros::<u32>(&self.main, LENGTH as usize);
        let (mut input, mut middle, mut output) = (zeros()?, zeros()?, zeros()?);
        self.main.memcpy_htod(&pattern(0, input.len()), &mut input)?;
        self.scale_add(&self.main, &mut middle, &input, 3)?;
        self.scale_add(&self.side, &mut output, &middle, 5)?;
        // The side stream may still be reading this, so its memory is not reused yet.
        drop(middle);
        let results = self.main.clone_dtoh(&output)?;
        self.main.synchronize()?;

        let step = |value: u32, factor, index| value.wrapping_mul(factor).wrapping_add(index);
        let inputs = pattern(0, input.len()).into_iter().zip(0..);
        let expected = inputs.map(|(value, index)| step(step(value, 3, index), 5, index));
        if expected.eq(results) { Ok(()) } else { Err("the kernel's results are wrong".into()) }
    }

    fn scale_add(
        &self,
        stream: &CudaStream,
        out: &mut Buffer<u32>,
        from: &Buffer<u32>,
        factor: u32,
    ) -> Result<()> {
        let mut launch = stream.launch_builder(&self.kernel);
        launch.arg(out).arg(from).arg(&factor).arg(&LENGTH);
        // SAFETY: the arguments match job.ptx, and both buffers have `LENGTH` elements.
        unsafe { launch.launch(LaunchConfig::for_num_elems(LENGTH)) }?;
        Ok(())
    }

    /// Leaves about 320 MiB of cache releasable, and 4 MiB stuck beside the buffers that it returns.
    fn fragment(&self) -> Result<Vec<Buffer<u32>>> {
        // SAFETY: any bits are a valid `u32`.
        let allocate = |mib: usize| unsafe { self.allocator.alloc::<u32>(&self.main, mib * MIB / 4) };
        let (mut kept, mut dropped) = (Vec::new(), Vec::new());
        for seed in 0..4 {
            // This one ends in mid-page, and so keeps the rest of that page from being released.
            let mut buffer = allocate(3)?;
            dropped.extend([allocate(9)?, allocate(8)?, allocate(64)?]);
            self.main.memcpy_htod(&pattern(seed, buffer.len()), &mut buffer)?;
            kept.push(buffer);
        }
        self.main.synchronize()?;
        Ok(kept)
    }

    fn verify(&self, kept: &[Buffer<u32>]) -> Result<()> {
        for (buffer, seed) in kept.iter().zip(0..) {
            let contents = self.main.clone_dtoh(buffer)?;
            self.main.synchronize()?;
            if contents != pattern(seed, buffer.len()) {
                return Err("a live buffer has changed".into());
            }
        }
        Ok(())
    }

    fn report(&self) -> Result<()> {
        let stats = self.allocator.stats(self.main.context().ordinal());
        let (pid, live, cached, releasable) =
            (std::process::id(), stats.live, stats.cached, stats.releasable);
        say(format_args!(r#"{{"pid":{pid},"live":{live},"cached":{cached},"releasable":{releasable}}}"#))
    }
}

fn pattern(seed: u32, length: usize) -> Vec<u32> {
    (0..length as u32).map(|index| index.wrapping_mul(2_654_435_761) ^ seed).collect()
}
