//! The examples, on the stand-in driver, and the recorded traces through them.

use std::path::Path;
use std::process::{Command, Output, Stdio};

use serde_json::Value;

fn run(name: &str, arguments: &[&str], trace: &[u8]) -> Output {
    run_into(Stdio::piped(), name, arguments, trace)
}

fn run_into(stdout: Stdio, name: &str, arguments: &[&str], trace: &[u8]) -> Output {
    let path = std::env::current_exe().unwrap().parent().unwrap().with_file_name("examples").join(name);
    assert!(path.exists(), "plain `cargo test` builds the examples, and so does `cargo build --examples`");
    let directory = tempfile::tempdir().unwrap();
    let gpu = "gpu uuid=GPU-11111111-1111-1111-1111-111111111111 minor=999\n";
    std::fs::write(directory.path().join("scenario"), gpu).unwrap();
    std::fs::write(directory.path().join("trace"), trace).unwrap();
    Command::new(path)
        .args(arguments)
        .current_dir(directory.path())
        .env("STANDIN_DIR", directory.path())
        .env("LD_LIBRARY_PATH", crate::standins::libraries(&[]))
        .env_remove("CUDA_VISIBLE_DEVICES")
        .stdout(stdout)
        .output()
        .unwrap()
}

fn figures(output: Output) -> Value {
    assert!(output.status.success(), "{}\n{}", output.status, String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn recorded_training_stays_within_three_percent_of_what_it_asked_for() {
    for (name, per_mille) in [("resnet50", 1012), ("gpt2-varlen", 1030), ("bert-growing", 1030)] {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/traces/{name}-train.txt.xz"));
        let mut trace = Vec::new();
        lzma_rs::xz_decompress(&mut &std::fs::read(path).unwrap()[..], &mut trace).unwrap();
        let simulated = figures(run("replay", &["trace"], &trace));
        let [requested, reserved] =
            ["peak_requested", "peak_reserved"].map(|key| simulated[key].as_u64().unwrap());
        assert!(requested > 0 && reserved * 1000 <= requested * per_mille, "{name}: {simulated}");
        assert!(name != "resnet50" || simulated["driver_calls_last_quarter"] == 0, "{simulated}");
        assert_eq!(figures(run("replay", &["--gpu", "trace"], &trace)), simulated);
    }
}

#[test]
fn a_bad_trace_is_refused_by_line() {
    for line in
        ["f 2", "a 1 8 0", "a 2 -8 0", "a 2 8", "a 2 18446744073709551615 0", "a 2 9223372036854775807 0"]
    {
        let output = run("replay", &["trace"], format!("a 1 8 0\n{line}\n").as_bytes());
        assert_eq!(output.status.code(), Some(1), "{line}");
        assert!(String::from_utf8_lossy(&output.stderr).contains("trace, line 2: "), "{line}");
    }
}

#[test]
fn patterns_survive_threads_streams_and_emptying() {
    let result = figures(run("stress", &[], b""));
    assert!(result["returned"] != 0 && result["held_at_end"] == 0, "{result}");
}

#[test]
fn a_closed_pipe_is_success() {
    for line in ["job", "job --hold", "replay trace", "speed", "stress"] {
        let words: Vec<_> = line.split(' ').collect();
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = run_into(writer.into(), words[0], &words[1..], b"a 1 8 0\n");
        let said = String::from_utf8_lossy(&output.stderr);
        assert_eq!((output.status.code(), &*said), (Some(0), ""), "{line}");
    }
}
