//! Runs each test in a process of its own, with the stand-in driver on its library path.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUresult, CUstream};
use cudarc::driver::{
    CudaContext, CudaStream, DevicePtr, DeviceSlice, LaunchArgs, LaunchConfig, PushKernelArg,
};
use vramscope::allocator::{Allocator, Buffer};

pub const MIB: u64 = 1 << 20;
/// What each GPU has left once it has a context.
pub const ROOM: u64 = 256 * MIB;
const CONTEXT: u64 = 518 * MIB;
const CHILD: &str = "ALLOCATOR_TEST_CHILD";

/// Runs `test` over two GPUs, whose UUIDs are all ones and all twos: with paging, then without.
pub fn with_gpus(test: impl Fn()) {
    if std::env::var_os(CHILD).is_none() {
        with_gpus_of("vmm=1", &test);
    }
    with_gpus_of("vmm=0", test);
}

pub fn with_paging(test: impl FnOnce()) {
    with_gpus_of("vmm=1", test);
}

pub fn with_segments(test: impl FnOnce()) {
    with_gpus_of("vmm=0", test);
}

/// One figure or the other, by the kind of GPU that this run has.
pub fn paged_or<T>(paged: T, segments: T) -> T {
    let scenario = std::fs::read_to_string(directory().join("scenario")).unwrap();
    if scenario.contains("vmm=1") { paged } else { segments }
}

pub fn with_gpus_of(kind: &str, test: impl FnOnce()) {
    in_child(test, |directory| {
        let gpu = |digit: &str| {
            let uuid = [8, 4, 4, 4, 12].map(|length| digit.repeat(length)).join("-");
            // No machine has this device file, so a real GPU is left alone.
            format!("gpu uuid=GPU-{uuid} minor=999 {kind} total={}\n", CONTEXT + ROOM)
        };
        std::fs::write(directory.join("scenario"), gpu("1") + &gpu("2")).unwrap();
        crate::standins::libraries(&[])
    });
}

/// Runs the calling test again in a child. `prepare` fills its directory and gives its library path.
pub fn in_child(test: impl FnOnce(), prepare: impl FnOnce(&Path) -> PathBuf) {
    if std::env::var_os(CHILD).is_some() {
        test();
        return std::fs::write(directory().join("passed"), "").unwrap();
    }
    let directory = tempfile::tempdir().unwrap();
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap(), "--nocapture"])
        .env(CHILD, "1")
        .env("STANDIN_DIR", directory.path())
        .env("XDG_STATE_HOME", directory.path())
        .env("LD_LIBRARY_PATH", prepare(directory.path()))
        .env_remove("CUDA_VISIBLE_DEVICES")
        .output()
        .unwrap();
    let passed = output.status.success() && directory.path().join("passed").exists();
    assert!(passed, "{}\n{}", output.status, String::from_utf8_lossy(&output.stderr));
}

fn directory() -> PathBuf {
    std::env::var_os("STANDIN_DIR").unwrap().into()
}

/// What the driver has logged, less the PIDs: `context gpu=1`, `free-during-capture` and so on.
pub fn events() -> Vec<String> {
    let log = std::fs::read_to_string(directory().join("events")).unwrap_or_default();
    log.lines().map(|line| line.replace(&format!(" pid={}", std::process::id()), "")).collect()
}

/// The bytes that the driver has given this process on a GPU, beyond its context.
pub fn held(gpu: usize) -> u64 {
    let ledger = directory().join(format!("ledger/{}-{gpu}", std::process::id()));
    std::fs::read_to_string(ledger).unwrap().parse::<u64>().unwrap() - CONTEXT
}

/// An allocator and a stream on one GPU.
pub fn job(gpu: usize) -> (Allocator, Arc<CudaStream>) {
    (Allocator::new().unwrap(), CudaContext::new(gpu).unwrap().new_stream().unwrap())
}

pub fn bytes(allocator: &Allocator, stream: &Arc<CudaStream>, count: u64) -> Buffer<u8> {
    // SAFETY: any bits are a valid `u8`.
    unsafe { allocator.alloc(stream, count as usize) }.unwrap()
}

pub fn address<T>(buffer: &Buffer<T>) -> u64 {
    buffer.device_ptr(buffer.stream()).0
}

pub fn is_busy(stream: &CudaStream) -> bool {
    // SAFETY: the stream is borrowed.
    unsafe { sys::cuStreamQuery(stream.cu_stream()) == CUresult::CUDA_ERROR_NOT_READY }
}

pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn hook<F: Copy>(name: &str) -> F {
    // SAFETY: each caller gives the type that cuda.c declares, and the library is never unloaded.
    unsafe { *sys::culib().get::<F>(name.as_bytes()).unwrap() }
}

pub fn frees_begun() -> i32 {
    hook::<extern "C" fn() -> i32>("standinFreesBegun")()
}

pub fn context_waits() -> i32 {
    hook::<extern "C" fn() -> i32>("standinContextWaits")()
}

/// Keeps work unfinished until it is dropped.
pub struct Gate(u64);

impl Gate {
    pub fn on_stream(stream: &CudaStream) -> Self {
        Self(hook::<extern "C" fn(CUstream) -> u64>("standinHoldStream")(stream.cu_stream()))
    }

    pub fn on_frees() -> Self {
        Self(hook::<extern "C" fn() -> u64>("standinHoldFrees")())
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        hook::<extern "C" fn(u64)>("standinOpen")(self.0);
    }
}

/// Launches the stand-in's kernel: `out[i] = from[i] * 2 + i`.
pub fn launch<Out: DeviceSlice<u32>, From: DeviceSlice<u32>>(stream: &CudaStream, out: &mut Out, from: &From)
where
    for<'a> LaunchArgs<'a>: PushKernelArg<&'a mut Out> + PushKernelArg<&'a From> + PushKernelArg<&'a u32>,
{
    let ptx = cudarc::nvrtc::Ptx::from_src(include_str!("../../examples/job.ptx"));
    let kernel = stream.context().load_module(ptx).unwrap().load_function("scale_add").unwrap();
    let length = out.len().min(from.len()) as u32;
    let mut launch = stream.launch_builder(&kernel);
    launch.arg(out).arg(from).arg(&2u32).arg(&length);
    // SAFETY: the arguments match the kernel, and neither buffer is shorter than `length`.
    unsafe { launch.launch(LaunchConfig::for_num_elems(length)) }.unwrap();
}
