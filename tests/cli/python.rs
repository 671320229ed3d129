//! Runs the tests of `tests/python/portable`, which need no pytest, so that `cargo test` covers the agent.

use std::process::Command;

use crate::world::*;

const DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/python");

fn run_file(name: &str) {
    within("two-gpus", |_| {
        let mut command = Command::new(python());
        command.args([format!("{DIRECTORY}/world.py"), format!("{DIRECTORY}/portable/{name}.py")]);
        let ran = Ran::of(command.env("VRAMSCOPE_EXECUTABLE", VRAMSCOPE));
        assert!(ran.code == 0, "{}", ran.err);
    });
}

macro_rules! files {
    ($($name:ident)*) => {
        $(#[test] fn $name() { run_file(stringify!($name)) })*

        #[test]
        fn every_file_is_run() {
            for entry in std::fs::read_dir(format!("{DIRECTORY}/portable")).unwrap() {
                let name = entry.unwrap().file_name().into_string().unwrap();
                let is_listed = [$(concat!(stringify!($name), ".py")),*].contains(&&*name);
                assert!(is_listed || !name.starts_with("test_"), "add {name} to {}", file!());
            }
        }
    };
}

files! {
    test_agent
    test_atomic
    test_bytecode
    test_empty_cache
    test_frameworks
    test_harmless
    test_holders
    test_hook
    test_native
    test_oom
    test_peak
    test_peak_files
    test_safe_release
    test_tidy
}
