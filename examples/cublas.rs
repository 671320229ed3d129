//! Fits a linear model by gradient descent with cuBLAS, on views of the allocator's buffers.
//!
//! The samples and targets share one buffer, and each batch is a view of it. The weights and their
//! residuals share another. Two streams take the steps in turn, and the buffers order them.

// cuBLAS trusts the shapes that it is given.
#![allow(unsafe_code)]

mod support {
    pub mod outcome;
    #[allow(dead_code)]
    pub mod random;
}

use std::process::ExitCode;
use std::sync::Arc;

use cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use cudarc::driver::CudaContext;
use serde_json::json;
use support::outcome::{Result, exit_code, say};
use support::random::Random;
use vramscope::allocator::Allocator;

const FEATURES: usize = 64;
const BATCH: usize = 1024;
const SAMPLES: usize = 8 * BATCH;
const STEPS: usize = 200;

fn main() -> ExitCode {
    exit_code(run())
}

fn run() -> Result<()> {
    let allocator = Allocator::new()?;
    // SAFETY: this only loads the library, for lack of which cudarc would panic.
    if !unsafe { cudarc::cublas::sys::is_culib_present() } {
        return Err("cuBLAS was not found: put the directory of libcublas.so on LD_LIBRARY_PATH".into());
    }
    let context = CudaContext::new(0)?;
    let streams = [context.new_stream()?, context.new_stream()?];
    let handles = [CudaBlas::new(Arc::clone(&streams[0]))?, CudaBlas::new(Arc::clone(&streams[1]))?];

    let mut random = Random(1);
    let mut numbers = |count| (0..count).map(|_| random.below(2001) as f32 / 1000.0 - 1.0).collect();
    let (truth, samples): (Vec<f32>, Vec<f32>) = (numbers(FEATURES), numbers(SAMPLES * FEATURES));
    let target = |sample: &[f32]| sample.iter().zip(&truth).map(|(x, weight)| x * weight).sum();
    let targets: Vec<f32> = samples.chunks(FEATURES).map(target).collect();

    let mut data = allocator.alloc_zeros::<f32>(&streams[0], samples.len() + targets.len())?;
    streams[0].memcpy_htod(&samples, &mut data.slice_mut(..samples.len()))?;
    streams[1].memcpy_htod(&targets, &mut data.slice_mut(samples.len()..))?;
    let (samples, targets) = (data.slice(..samples.len()), data.slice(samples.len()..));
    let mut model = allocator.alloc_zeros::<f32>(&streams[0], BATCH + FEATURES)?;
    let (mut residuals, mut weights) = model.split_at_mut(BATCH);

    // A batch is a matrix with one column for each sample.
    let product = |transa, rows: usize, inner: usize, alpha, beta| {
        let (m, k, lda) = (rows as i32, inner as i32, FEATURES as i32);
        GemmConfig { transa, transb: CUBLAS_OP_N, m, n: 1, k, alpha, lda, ldb: k, beta, ldc: m }
    };
    for step in 0..STEPS {
        let (stream, blas, first) = (&streams[step % 2], &handles[step % 2], step * BATCH % SAMPLES);
        let batch = samples.slice(first * FEATURES..(first + BATCH) * FEATURES);
        stream.memcpy_dtod(&targets.slice(first..first + BATCH), &mut residuals)?;
        let rate = 1.0 / BATCH as f32;
        // SAFETY: the batch has `FEATURES` rows and `BATCH` columns, and the vectors have those lengths.
        unsafe {
            blas.gemm(product(CUBLAS_OP_T, BATCH, FEATURES, 1.0, -1.0), &batch, &weights, &mut residuals)?;
            blas.gemm(product(CUBLAS_OP_N, FEATURES, BATCH, -rate, 1.0), &batch, &residuals, &mut weights)?;
        }
    }

    let fitted = streams[0].clone_dtoh(&weights)?;
    streams[0].synchronize()?;
    let errors = fitted.iter().zip(&truth).map(|(fitted, truth)| (fitted - truth).abs());
    let error = errors.max_by(f32::total_cmp).unwrap_or_default();
    say(json!({"steps": STEPS, "largest_error": error}))?;
    if error < 1e-4 { Ok(()) } else { Err("the fitted weights are wrong".into()) }
}
