//! What the name of a library, a function or a driver's call says about it.

use crate::layout::{POOLS, what};
use crate::maps::file_name;
use crate::sys::{after, number};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Library {
    /// The program, or a library that is none of the below.
    Other,
    Driver,
    /// It passes calls on to the driver, and so is never the one that wanted the memory.
    Runtime,
    /// Its own functions mean nothing to the program's author.
    Vendor,
    /// It has a caching allocator.
    Pool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Function {
    Unnamed,
    /// A statically linked runtime's, or a container's such as Thrust's.
    Plumbing,
    /// It allocates for others.
    Allocator,
    Other,
}

#[rustfmt::skip]
const VENDORS: [&str; 14] = [
    "libcublas", "libcudnn", "libcufft", "libcupti", "libcurand", "libcusolver", "libcusparse", "libcutensor", "libnccl",
    "libnpp", "libnv", "libc.so", "libpthread", "libstdc++",
];
/// These are followed by a capital, as in `cudaMalloc`.
const INTERFACES: [&str; 9] =
    ["cuda", "cublas", "cudnn", "cufft", "curand", "cusolver", "cusolverDn", "cusparse", "nccl"];
const NAMESPACES: [&str; 8] = ["std", "core", "alloc", "thrust", "cub", "cuda", "cudart", "cudarc"];
const INTERNALS: [&str; 6] = ["libcu", "__cuda", "__device_stub", "__wrapper__", "cublasLt", "__gnu_cxx"];

fn starts_with_any(name: &[u8], starts: &[&str]) -> bool {
    starts.iter().any(|start| name.starts_with(start.as_bytes()))
}

pub fn library(path: &[u8]) -> Library {
    match file_name(path) {
        name if name.starts_with(b"libcuda.so") => Library::Driver,
        name if starts_with_any(name, &["libcudart", "libnvidia-"]) => Library::Runtime,
        name if starts_with_any(name, &VENDORS) => Library::Vendor,
        _ if POOLS.iter().any(|(part, _)| after(path, part.as_bytes()).is_some()) => Library::Pool,
        _ => Library::Other,
    }
}

pub fn function(symbol: &[u8]) -> Function {
    let is_of_interface = |name: &[u8]| {
        let mut rests = INTERFACES.iter().filter_map(|start| name.strip_prefix(start.as_bytes()));
        rests.any(|rest| rest.first().is_some_and(u8::is_ascii_uppercase))
    };
    let is_namespace = |name: &[u8]| NAMESPACES.iter().any(|each| each.as_bytes() == name);
    let allocates = |name: &[u8]| after(name, b"alloc").or(after(name, b"Alloc")).is_some();
    match identifiers(symbol).next() {
        _ if symbol.is_empty() => Function::Unnamed,
        _ if starts_with_any(symbol, &["_ZSt", "_ZNSt", "_ZNKSt"]) => Function::Plumbing,
        Some(first)
            if is_of_interface(first) || is_namespace(first) || starts_with_any(first, &INTERNALS) =>
        {
            Function::Plumbing
        }
        _ if identifiers(symbol).any(allocates) => Function::Allocator,
        _ => Function::Other,
    }
}

/// The parts of a C++ or Rust function's qualified name, without its parameters. A C function has one.
fn identifiers(symbol: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mangled = symbol.strip_prefix(b"_Z");
    let marks = mangled.map_or(0, |rest| rest.iter().take_while(|byte| b"LNKZ".contains(byte)).count());
    let mut rest = mangled.and_then(|rest| rest.get(marks..)).unwrap_or_default();
    let parts = core::iter::from_fn(move || {
        let (length, text) = number(rest, 10);
        let (part, beyond) = text.split_at_checked(length as usize).filter(|_| length > 0)?;
        rest = beyond;
        Some(part)
    });
    let is_nested = mangled.is_some_and(|rest| rest.iter().take(marks).any(|&mark| mark == b'N'));
    parts.take(if is_nested { usize::MAX } else { 1 }).chain(mangled.is_none().then_some(symbol))
}

/// What a block is for, going by the driver's call alone.
pub fn purpose(call: &[u8]) -> u32 {
    if starts_with_any(call, &["cuDevicePrimaryCtx", "cuCtxCreate", "cuGreenCtx"]) {
        what::CONTEXT
    } else if starts_with_any(call, &["cuGraphics", "cuMem"]) {
        what::BUFFERS
    } else if call.starts_with(b"cuGraph") || after(call, b"Capture").is_some() {
        what::GRAPHS
    } else if starts_with_any(call, &["cuStream", "cuEvent"]) {
        what::STREAMS
    } else if starts_with_any(
        call,
        &["cuModule", "cuLibrary", "cuKernel", "cuFunc", "cuLaunch", "cuOccupancy"],
    ) {
        what::CODE
    } else {
        what::BUFFERS
    }
}

/// Whether this is PyTorch's search for a convolution's algorithm, which goes on to a smaller workspace if one is refused.
pub fn tries_workspaces(symbol: &[u8]) -> bool {
    identifiers(symbol)
        .any(|part| starts_with_any(part, &["raw_cudnn_", "run_single_conv", "generate_and_filter_plans"]))
}

/// Whether the driver may replace the block of kernels' stacks during this call.
pub fn may_resize_stacks(call: &[u8]) -> bool {
    starts_with_any(
        call,
        &["cuLaunch", "cuCtxSetLimit", "cuGraphLaunch", "cuGraphInstantiate", "cuGraphUpload"],
    ) || starts_with_any(call, &["cuKernel", "cuFunc", "cuModuleGetFunction", "cuOccupancy"])
}
