//! The native part: other memory by library and place for any program, and its reports.

use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use serde_json::{Value, json};

use crate::job::{CACHING, Job};
use crate::world::*;

/// Compiles C into the world's directory.
fn compile(source: &str, name: &str, options: &[&str]) -> String {
    let driver = format!("-L{}", std::env::var("LD_LIBRARY_PATH").unwrap());
    if !std::path::Path::new(name).exists() {
        Ran::of(
            Command::new("cc")
                .args([source, "-pthread", &driver, "-lcuda", "-ldriver_threads", "-o", name])
                .args(options),
        )
        .ok();
    }
    format!("./{name}")
}

pub fn program() -> String {
    compile(&format!("{ROOT}/tests/jobs/native.c"), "decoder", &["-O1", "-fno-inline"])
}

pub fn tell(job: &mut Job, command: &str) {
    writeln!(job.child.stdin.as_mut().unwrap(), "{command}").unwrap();
}

/// Gives each of these commands, all of which must succeed.
#[track_caller]
pub fn ask(job: &mut Job, commands: &str) {
    commands.split("; ").for_each(|command| assert_eq!(value(job, command), 1, "{command}"));
}

#[track_caller]
pub fn value(job: &mut Job, command: &str) -> Value {
    tell(job, command);
    job.read()
}

fn started(command: &mut Command, commands: &str) -> Job {
    let mut job = Job::start(command.arg(program()));
    ask(&mut job, commands);
    job
}

fn attached(commands: &str) -> Job {
    started(&mut vramscope("run --"), commands)
}

fn holders(pid: u32) -> Value {
    run(&format!("holders {pid} --json")).json()
}

/// Each part as its library, purpose, MiB and function.
fn parts(pid: u32) -> Vec<String> {
    let document = holders(pid);
    let part = |part: &Value| {
        let mib = part["bytes"].as_u64().unwrap() / MIB;
        format!("{} {} {mib} {}", part["library"], part["what"], part["place"]["function"]).replace('"', "")
    };
    document["other"].as_array().unwrap_or_else(|| panic!("{document}")).iter().map(part).collect()
}

const A_CONTEXT: &str = "CUDA context 518 select_gpu";

#[test]
fn stacks_that_grow_as_a_kernel_is_loaded_are_not_its_code() {
    within("h100", |_| {
        let job = attached("gpu 0; kernel 0");
        let expected = ["CUDA stacks 828 main", "CUDA context 104 select_gpu", "decoder code 2 main"];
        assert_eq!(parts(job.pid), expected);
    });
}

#[test]
fn a_c_program_has_its_buffers_as_live_and_each_is_named_by_its_function() {
    within("h100", |world| {
        let mut job = attached("gpu 0; frame 32; frame 32; model 2000; limit 4096");
        let expected = [
            "decoder buffers 2000 allocate_slab",
            "CUDA stacks 1656 main",
            "CUDA context 104 select_gpu",
            "decoder buffers 64 keep_frame",
        ];
        assert_eq!(parts(job.pid), expected);
        let entry = look().entry(job.pid).clone();
        let figures =
            json!([entry["source"], entry["attached"], entry["memory"]["live"], entry["memory"]["cached"]]);
        assert_eq!(figures, json!(["native", true, 2064 * MIB, null]));
        assert_eq!(entry["memory"]["other"], 1760 * MIB);
        let text = run(&format!("holders {}", job.pid)).ok();
        assert!(text.contains("2.0 GiB  decoder's buffers, made in allocate_slab, for load_model"), "{text}");
        assert!(text.contains("cudaLimitStackSize"), "{text}");

        // A context's end frees all that is under it.
        ask(&mut job, "reset 0; gpu 0");
        assert_eq!(parts(job.pid), [A_CONTEXT]);
        assert!(!world.events(job.pid).contains(&"answer-changed".into()));
        run(&format!("empty-cache {}", job.pid)).fails(1, &["no allocator that can be asked"]);
    });
}

#[test]
fn a_library_is_named_even_where_another_has_since_taken_its_addresses() {
    within("h100", |world| {
        let mut job = attached("gpu 0");
        for (name, padding) in [("libcublas.so.13", ""), ("libcufft.so.12", "int more(void) { return 7; }")] {
            let source = "int cuMemAlloc_v2(void **, long); int create(void) { void *it; return cuMemAlloc_v2(&it, 64 << 20); }";
            world.write("library.c", &format!("{source} {padding}"));
            ask(&mut job, &format!("{} 0", compile("library.c", name, &["-shared", "-fPIC"])));
        }
        assert_eq!(
            parts(job.pid),
            [A_CONTEXT, "cuBLAS buffers 64 use_library", "cuFFT buffers 64 use_library"]
        );
        assert_eq!(look().entry(job.pid)["memory"]["live"], 0);
    });
}

#[test]
fn each_gpu_has_its_own_figures_and_a_stray_context_has_its_function() {
    within("two-gpus", |_| {
        let job = attached("gpu 0; gpu 1; pages 5000; free 2000");
        let document = look();
        let live =
            Vec::from_iter(document.entries(job.pid).iter().map(|entry| entry["memory"]["live"].clone()));
        assert_eq!(live, [0, 6000 * MIB]);
        let finding = finding_of("stray_context");
        assert_eq!(json!([finding["gpus"], finding["made_at"][0]["call"]]), json!([[0], "select_gpu"]));
        says(&finding["advice"], "cudaSetDevice");
    });
}

#[test]
fn growth_names_the_function() {
    within("h100", |_| {
        let mut job = attached("gpu 0; model 500");
        let mut holders = Job::start(&mut vramscope(&format!("holders {} --growth 1", job.pid)));
        wait_until(|| {
            ask(&mut job, "frame 2");
            holders.child.try_wait().unwrap().is_some()
        });
        let text = holders.line() + &holders.line();
        assert!(
            text.contains("memory grew by") && text.contains("made in keep_frame") && !text.contains("slab"),
            "{text}"
        );
    });
}

#[test]
fn older_drivers_requests_are_read_and_unknown_ones_are_never_guessed_at() {
    within("h100", |world| {
        let with = |requests: &str, commands| {
            started(vramscope("run --").env("STANDIN_REQUESTS", requests), commands)
        };
        for requests in ["heap", "no-uuid"] {
            assert_eq!(
                parts(with(requests, "gpu 0; frame 32; frame 8; free 1").pid),
                [A_CONTEXT, "decoder buffers 32 keep_frame"]
            );
        }
        // A request of 32 bytes can be read only if the release is known, which is from the library's name.
        for requests in ["unknown", "525"] {
            let job = with(requests, "gpu 0; frame 32");
            assert_eq!(parts(job.pid), ["null unknown 550 null"]);
            assert_eq!(look().entry(job.pid)["memory"]["live"], Value::Null);
        }
        let standins = std::env::var("LD_LIBRARY_PATH").unwrap();
        std::fs::copy(format!("{standins}/libcuda.so.1"), "libcuda.so.525.60.13").unwrap();
        std::os::unix::fs::symlink("libcuda.so.525.60.13", "libcuda.so").unwrap();
        let mut older = vramscope("run -- env STANDIN_REQUESTS=525");
        older.arg(format!("LD_LIBRARY_PATH={}:{standins}", world.directory.display()));
        assert_eq!(
            parts(started(&mut older, "gpu 0; frame 32").pid),
            [A_CONTEXT, "decoder buffers 32 keep_frame"]
        );

        let job = with("unseen-frees", "gpu 0; frame 32; free 1");
        let report = holders(job.pid);
        assert_eq!(json!([report["other"], look().entry(job.pid)["memory"]["live"]]), json!([null, null]));
        says(&report["other_unknown_reason"], "550 MiB was counted and the driver charges 518 MiB");
    });
}

#[test]
fn holders_waits_for_figures_that_disagree_for_a_while() {
    within("h100", |world| {
        let job = attached("gpu 0; frame 32");
        let charge = world.directory.join(format!("ledger/{}-0", job.pid));
        let set = |mib: u64| {
            let mut file = std::fs::File::options().write(true).open(&charge).unwrap();
            write!(file, "{:020}", mib * MIB).unwrap()
        };
        set(100);
        let mut asking = Job::start(&mut vramscope(&format!("holders {} --json", job.pid)));
        // Each look reads the stand-in's files several times, so by then it has had many more than eight.
        let reads = || {
            let counts = std::fs::read_to_string(format!("/proc/{}/io", asking.pid)).unwrap();
            counts.split_once("syscr:").unwrap().1.split_whitespace().next().unwrap().parse::<u32>().unwrap()
        };
        wait_until(|| reads() > 500);
        set(550);
        assert_eq!(asking.read()["other"][1]["bytes"], 32 * MIB);
    });
}

#[test]
fn a_pythons_other_leaves_out_its_allocators_pool_and_has_the_line() {
    within("h100", |world| {
        let source = "import ctypes\n\ndef größer(cuda):\n    return [\n        cuda.cuCtxSetLimit(0, ctypes.c_size_t(2048))]\n";
        let file = world.write("größe.py", source);
        let job = Job::attached(&format!(
            "{CACHING}; sys.path.append(os.getcwd()); import größe; größe.größer(torch.cuda._driver)"
        ));
        let other = holders(job.pid)["other"].clone();
        assert_eq!(other[0]["place"], json!({"file": file, "line": 5, "function": "größer"}));
        assert_eq!(
            json!([other[0]["bytes"], other[1]["bytes"], other[2]]),
            json!([828 * MIB, 104 * MIB, null])
        );
        assert!(run(&format!("holders {}", job.pid)).ok().contains("Its other memory is 932 MiB:"));
    });
}

#[test]
fn a_running_program_is_attached_while_it_allocates_and_what_came_before_is_unknown() {
    within("h100", |world| {
        let mut job = started(&mut Command::new("env"), "gpu 0; threads 0; model 100; churn -1");
        run(&format!("holders {}", job.pid)).fails(1, &["vramscope attach"]);
        for already in [false, true] {
            let result = &run(&format!("attach {} --yes --json", job.pid)).json()["results"][0];
            assert_eq!(
                json!([result["native"], result["already"], result["error"]]),
                json!([true, already, null])
            );
        }
        ask(&mut job, "frame 32");
        wait_until(|| parts(job.pid)[..2] == ["null unknown 618 null", "decoder buffers 32 keep_frame"]);
        assert_eq!(look().entry(job.pid)["memory"]["live"], Value::Null);
        assert!(!world.events(job.pid).contains(&"answer-changed".into()));
    });
}

#[test]
fn it_cannot_deadlock_with_the_loader_a_fork_or_a_signal() {
    within("h100", |world| {
        let job = attached("gpu 0; locked 32; storm 2000");
        assert_eq!(parts(job.pid), [A_CONTEXT, "decoder buffers 32 keep_frame"]);
        assert!(!world.events(job.pid).contains(&"answer-changed".into()));
    });
}

#[test]
fn another_hook_on_the_slot_works_before_it_and_after_it() {
    within("h100", |_| {
        for commands in ["hook 0; gpu 0; frame 32", "gpu 0; hook 0; frame 32"] {
            let mut job = attached(commands);
            assert_ne!(value(&mut job, "hooked 0"), 0);
            assert_eq!(parts(job.pid), [A_CONTEXT, "decoder buffers 32 keep_frame"]);
        }
    });
}

#[test]
fn it_stays_out_when_switched_off_beside_a_profiler_and_of_a_program_with_no_cuda() {
    within("h100", |_| {
        for (name, value) in [
            ("VRAMSCOPE_NATIVE", "0"),
            ("CUDA_INJECTION64_PATH", "/opt/nsight.so"),
            ("KINETO_USE_DAEMON", "1"),
        ] {
            let job = started(vramscope("run --").env(name, value), "gpu 0; threads 0");
            assert_eq!(look().entry(job.pid)["attached"], false);
            Ran::of(vramscope("run --share -- true").env(name, value))
                .fails(1, &["--share needs the native part"]);
            if name == "VRAMSCOPE_NATIVE" {
                run(&format!("attach {} --yes", job.pid)).fails(1, &["VRAMSCOPE_NATIVE=0"]);
            }
        }
        // Nsight Compute refuses to start if the variable is set.
        std::fs::write("profile.sh", "printenv CUDA_INJECTION64_PATH || /opt/ncu --version").unwrap();
        assert_eq!(run("run -- sh profile.sh").out, "");
        assert!(!run("run -- cat /proc/self/maps").ok().contains("vramscope"));
    });
}

/// Any glibc serves an import with no version. With no `abort` there is no way to a panic, and with no `malloc` to its lock.
#[test]
fn its_imports_have_no_versions_and_neither_abort_nor_allocate() {
    within("h100", |_| {
        let library = format!("{}/vramscope/libvramscope_native.so", run("python-path").ok().trim());
        let imports = Ran::of(Command::new("nm").args(["--dynamic", "--undefined-only", &library])).ok();
        assert!(imports.contains("ioctl"), "{imports}");
        assert!(
            ["@", "abort", "alloc", "dl_iterate", "pthread"].iter().all(|word| !imports.contains(word)),
            "{imports}"
        );
    });
}

#[test]
fn a_program_that_dies_of_a_refusal_leaves_a_report_and_ends_as_it_would_have() {
    within("h100", |_| {
        for (ending, code, signal) in [("exit 3", Some(3), None), ("abort 0", None, Some(6))] {
            let mut job = attached("gpu 0; model 60000");
            assert_eq!(value(&mut job, "frame 30000"), 0);
            // As when its destructors run.
            ask(&mut job, "free 1");
            tell(&mut job, ending);
            let status = job.child.wait().unwrap();
            assert_eq!((status.code(), status.signal()), (code, signal));
            let report = &run(&format!("oom {} --json", job.pid)).json()["reports"][0];
            let facts = json!([
                report["fatal"],
                report["errors"],
                report["requested"],
                report["memory"]["live"],
                report["cause"]
            ]);
            assert_eq!(facts, json!([true, 1, 30_000 * MIB, 60_000 * MIB, "live"]));
            let text = run(&format!("oom {}", job.pid)).ok();
            assert!(
                text.contains("58.6 GiB is in decoder's buffers, made in allocate_slab, for load_model"),
                "{text}"
            );
            assert!(text.contains("Asked for: 29.3 GiB in keep_frame") && !text.contains("cached"), "{text}");
        }
    });
}

#[test]
fn a_refusal_that_it_gets_over_is_not_fatal() {
    within("h100", |_| {
        let mut job = attached("gpu 0");
        assert_eq!(value(&mut job, "frame 900000"), 0);
        says(&finding_of("oom")["evidence"], "one request takes 878.9 GiB");
        assert_eq!(run(&format!("oom {} --json", job.pid)).json()["reports"][0]["fatal"], false);
        ask(&mut job, "frame 32");
        assert_eq!(value(&mut job, "handles-abort 0"), 0);
        let mut content = attached("gpu 0");
        assert_eq!(value(&mut content, "frame 900000"), 0);
        for (mut job, ending) in [(job, "exit 1"), (content, "exit 0")] {
            tell(&mut job, ending);
            job.child.wait().unwrap();
        }
        assert_eq!(run("oom --json").json()["reports"], json!([]));
    });
}
