use super::*;
use crate::monitor::findings::diagnose;
use crate::monitor::model::{Severity, Watch};
use crate::monitor::scene::{Scene, uuid};

const C10: &str = "/env/lib/python3.12/site-packages/torch/lib/libc10_cuda.so";
const NCCL: &str = "/env/lib/python3.12/site-packages/nvidia/nccl/lib/libnccl.so.2";

fn site(library: &str, call: &str, mib: u64) -> Site {
    let what = if call.contains("Ctx") { What::Context } else { What::Buffers };
    Site {
        library: library.into(),
        call: call.into(),
        what,
        bytes: Bytes::mib(mib),
        blocks: 1,
        ..Site::default()
    }
}

fn context() -> Site {
    site(C10, "cuDevicePrimaryCtxRetain", 518)
}

fn rows(
    sites: Vec<Site>,
    is_from_start: bool,
    used: u64,
    pool: Option<(&str, u64)>,
) -> Result<Vec<String>, Withheld> {
    let pool = pool.map(|(backend, mib)| PoolStats {
        backend: backend.into(),
        live: Bytes::mib(mib),
        ..PoolStats::default()
    });
    let found = of(
        &Ledger { sites, is_from_start, ..Ledger::default() },
        &[0],
        Some(Bytes::mib(used)),
        pool.as_slice(),
    )?;
    Ok(found.parts.iter().map(|part| format!("{} {}", part.title(), part.bytes.0 >> 20)).collect())
}

#[test]
fn a_pool_comes_out_of_its_own_library_and_what_was_not_seen_is_unknown() {
    let sites = || vec![context(), site(C10, "cuMemAlloc_v2", 4000), site(NCCL, "cuMemCreate", 388)];
    assert_eq!(
        rows(sites(), true, 4906, Some(("pytorch", 4000))).unwrap(),
        ["CUDA's context 518", "NCCL's communicators 388"]
    );
    // Attached late: 6,000 MiB of the pool and the context are older.
    let late = rows(sites().split_off(1), false, 10_906, Some(("pytorch", 10_000)));
    assert_eq!(late.unwrap(), ["unknown 518", "NCCL's communicators 388"]);
    assert!(matches!(rows(sites(), true, 4900, None), Err(Withheld::Exceeds { .. })));
}

#[test]
fn our_allocator_in_a_program_leaves_the_programs_own_buffers() {
    let sites = vec![context(), site("/bin/job", "cuMemCreate", 900), site("/bin/job", "cuMemAlloc_v2", 64)];
    assert_eq!(
        rows(sites, true, 1482, Some(("vramscope", 900))).unwrap(),
        ["CUDA's context 518", "job's buffers 64"]
    );
}

#[test]
fn a_pool_that_does_not_report_is_not_called_live() {
    let ledger = Ledger { sites: vec![context(), site(C10, "cuMemAlloc_v2", 4000)], ..Ledger::default() };
    assert_eq!(of(&ledger, &[0], Some(Bytes::mib(4518)), &[]).unwrap().live, None);
}

#[test]
fn bindings_stand_for_their_python_caller_and_labels_are_bounded() {
    for (library, package, name, expected) in [
        (
            "/env/site-packages/cuda/bindings/driver.cpython-312-x86_64-linux-gnu.so",
            "numba_cuda",
            "numba",
            "numba",
        ),
        ("/usr/lib/libffi.so.8", "mylib", "mylib", "program"),
        (
            "/env/site-packages/onnxruntime/capi/libonnxruntime_providers_cuda.so",
            "",
            "onnxruntime",
            "program",
        ),
        ("/opt/llama/libggml-cuda.so.0.9.5", "", "libggml-cuda", "program"),
        ("/usr/local/cuda/lib64/libcublasLt.so.13", "torch", "cuBLAS", "cuBLAS"),
    ] {
        let found = libraries::name(&Site { package: package.into(), ..site(library, "cuMemAlloc_v2", 1) });
        assert_eq!((found.as_deref(), label(found.as_deref())), (Some(name), expected));
    }
}

#[test]
fn the_growing_finding_names_the_library_the_line_and_the_remedy() {
    let (mut watch, mut findings) = (Watch::default(), Vec::new());
    for second in 0..200 {
        let place = Location { file: "train.py".into(), line: Some(40), ..Location::default() };
        let groups =
            Site { place: Some(place), package: "torch".into(), ..site(NCCL, "cuMemCreate", 20 * second) };
        let sites = vec![context(), site(C10, "cuMemAlloc_v2", 4000), groups];
        let ledger =
            Ledger { sites, devices: vec![Some(uuid(0).into())], is_from_start: true, ..Ledger::default() };
        let mut scene = Scene::new(1);
        scene
            .process(100, 50, "python train.py")
            .pool(0, [4000, 0, 0])
            .with(|job| job.ledger = Some(ledger.into()));
        let mut sample = scene.look().model.sample;
        sample.gpus[0].listings.as_mut().unwrap()[0].used = Some(Bytes::mib(4518 + 20 * second));
        sample.uptime_ms += 1_000 * second;
        findings = diagnose(watch.observe(sample)).findings;
    }
    let [finding] = &findings[..] else { panic!("{findings:?}") };
    assert!(finding.evidence.contains("It is in NCCL's communicators, made at train.py:40."), "{finding:?}");
    assert!(
        finding.advice.to_string().contains("destroy_process_group") && finding.severity == Severity::Problem
    );
}
