//! What each part of other memory is, in plain words, and what frees it.

use super::{Part, label};
use crate::monitor::sample::ledger::What;
use crate::monitor::units::Bytes;

/// The default limit takes about half of this on the largest GPUs.
const RAISED_STACKS: Bytes = Bytes::mib(1_024);

impl Part {
    /// `NCCL's communicators`.
    pub fn title(&self) -> String {
        let thing = match (self.what, self.library.as_deref()) {
            (What::Unknown, _) => return "unknown".into(),
            (What::Context, _) => return "CUDA's context".into(),
            (What::Stacks, _) => return "kernels' stacks".into(),
            (What::Code, _) => "kernels' code",
            (What::Graphs, _) => "CUDA graphs",
            (What::Streams, _) => "streams",
            (What::Buffers, Some("NCCL")) => "communicators",
            (What::Buffers, Some("cuFFT")) => "plans",
            (What::Buffers, Some("cuBLAS" | "cuDNN" | "cuSOLVER" | "cuSPARSE")) => "handles",
            (What::Buffers, Some("numba")) => "arrays",
            (What::Buffers, _) => "buffers",
        };
        self.library.as_ref().map_or(thing.into(), |library| format!("{library}'s {thing}"))
    }

    /// `NCCL's communicators, made at train.py:40`.
    pub fn description(&self) -> String {
        self.place.as_ref().map_or(self.title(), |place| format!("{}, made {place}", self.title()))
    }

    /// What frees it, in a sentence.
    pub fn remedy(&self) -> Option<&'static str> {
        let (package, is_growing) = (self.package.as_deref().unwrap_or_default(), self.grown > Some(0));
        let is_python = self.place.as_ref().is_some_and(|place| place.line.is_some());
        Some(match (self.what, label(self.library.as_deref()), package) {
            (What::Buffers, "NCCL", "torch") => {
                "Each process group has its own: make a group once, or free it with `torch.distributed.destroy_process_group(group)`."
            }
            (What::Buffers, "NCCL", _) => {
                "Each has its own buffers: make one once, or free it with `ncclCommDestroy`."
            }
            (What::Buffers, "cuFFT", "cupy") => {
                "Each new shape has one: cap them with `cupy.fft.config.get_plan_cache().set_size(4)`."
            }
            // PyTorch calls it straight from the user's line.
            (What::Buffers, "cuFFT", "torch" | "") if is_python => {
                "Each new shape has one: cap them with `torch.backends.cuda.cufft_plan_cache.max_size = 4`, or pad to a few lengths."
            }
            (What::Buffers, "cuFFT", _) if !is_python => {
                "Each keeps its tables: reuse a plan, or free it with `cufftDestroy`."
            }
            (What::Buffers, "cuBLAS", _) if !is_python => {
                "Each has a workspace: reuse one, or free it with `cublasDestroy`."
            }
            (What::Buffers, "cuBLAS", _) => {
                "Each has a workspace, and each thread takes one: use the GPU from fewer threads at once."
            }
            (What::Buffers, "cuDNN" | "cuSOLVER" | "cuSPARSE", _) if !is_python => {
                "Reuse one, or destroy it when it is done with."
            }
            (What::Buffers, "numba", _) if is_growing => {
                "Drop those that are done with. `numba.cuda.current_context().memory_manager.deallocations.clear()` then frees them at once."
            }
            (What::Buffers, "program", _) if is_growing && !is_python => {
                "Free those that are done with, or reuse one."
            }
            (What::Graphs, ..) => {
                "Delete those that are no longer replayed. The driver then reuses their memory."
            }
            (What::Streams, ..) if is_growing => "Reuse a few, or destroy those that are done with.",
            (What::Stacks, ..) if self.bytes > RAISED_STACKS => {
                "They stay as large as the hungriest kernel needed: after it, `cudaDeviceSetLimit(cudaLimitStackSize, 1024)` shrinks them."
            }
            (What::Code, ..) if self.bytes >= Bytes::mib(256) => {
                "If CUDA_MODULE_LOADING is EAGER, unset it, so that only the kernels that run are loaded."
            }
            _ => return None,
        })
    }
}
