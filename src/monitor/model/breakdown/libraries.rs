//! Whose a site's memory is, from the path of the library that asked for it.

use crate::channel::ledger::POOLS;
use crate::monitor::sample::ledger::{Site, What};
use crate::monitor::text::Text;

/// The starts of the names of NVIDIA's libraries' files.
const VENDORS: [(&str, &str); 12] = [
    ("libnccl", "NCCL"),
    ("libcufft", "cuFFT"),
    ("libcublas", "cuBLAS"),
    ("libcudnn", "cuDNN"),
    ("libcusolver", "cuSOLVER"),
    ("libcusparse", "cuSPARSE"),
    ("libcurand", "cuRAND"),
    ("libcutensor", "cuTENSOR"),
    ("libcupti", "CUPTI"),
    ("libnvshmem", "NVSHMEM"),
    ("libnvinfer", "TensorRT"),
    ("libnpp", "NPP"),
];
/// The starts of the names of frameworks' packages and files.
const FRAMEWORKS: [(&str, &str); 8] = [
    ("torch/", "PyTorch"),
    ("libtorch", "PyTorch"),
    ("libc10", "PyTorch"),
    ("cupy", "CuPy"),
    ("jax", "JAX"),
    ("numba", "numba"),
    ("triton/", "Triton"),
    ("tensorflow/", "TensorFlow"),
];
/// These call the driver for whichever Python code calls them.
const BINDINGS: [&str; 4] = ["cuda/", "libffi", "_ctypes", "_cffi_backend"];
const DRIVER: &str = "CUDA";

fn file_name(site: &Site) -> &str {
    site.library.rsplit('/').next().unwrap_or_default()
}

fn among(table: &[(&str, &'static str)], name: &str) -> Option<&'static str> {
    table.iter().find(|(start, _)| name.starts_with(start)).map(|(_, title)| *title)
}

/// The start of the backend's name, if the site's library has a caching allocator.
pub(super) fn pool_of(site: &Site) -> Option<&'static str> {
    let found = POOLS.iter().find(|(part, _)| site.library.contains(part));
    found.filter(|_| site.what == What::Buffers).map(|(_, backend)| *backend)
}

/// Ours can also be linked into a program, and so cannot be known by its library.
pub(super) fn is_framework(backend: &str) -> bool {
    POOLS.iter().any(|(_, start)| backend.starts_with(start)) && !backend.starts_with("vramscope")
}

/// Allocated by a call that is for just that, and not by one of NVIDIA's libraries.
pub(super) fn is_own_buffer(site: &Site) -> bool {
    let is_allocation =
        site.call.starts_with("cuMem") || site.call.contains("ArrayCreate") || site.call.contains("3DCreate");
    site.what == What::Buffers && is_allocation && among(&VENDORS, file_name(site)).is_none()
}

pub(super) fn name(site: &Site) -> Option<Text> {
    if site.what <= What::Stacks {
        // They are charged to whichever call came first, and serve all.
        return Some(DRIVER.into());
    }
    let file = file_name(site);
    let in_package = site.library.rsplit_once("-packages/").map(|(_, rest)| rest);
    let is_binding = BINDINGS
        .iter()
        .any(|start| file.starts_with(start) || in_package.is_some_and(|it| it.starts_with(start)));
    let package = format!("{}/", site.package);
    let owner = match in_package {
        _ if is_binding && site.package.is_empty() => "Python",
        _ if is_binding => &package,
        found => found.unwrap_or(file),
    };
    let known = among(&VENDORS, file).or_else(|| among(&FRAMEWORKS, owner));
    let plain = owner.split('/').next().and_then(|name| name.split(".so").next()?.split(".cpython-").next());
    known.or(plain).filter(|name| !name.is_empty()).map(Into::into)
}

/// A part's library as one of a fixed set of names, for a metric's label.
pub fn label(library: Option<&str>) -> &'static str {
    let mut known = VENDORS.iter().chain(&FRAMEWORKS).map(|(_, title)| *title).chain([DRIVER]);
    library.map_or("unknown", |library| known.find(|&title| title == library).unwrap_or("program"))
}
