//! The hook on the oldest, the newest and the free-threaded Python.

use std::path::PathBuf;
use std::process::Command;

use crate::job::Job;
use crate::world::*;

const PYTHON: &str = "env/bin/python";

/// Makes a venv of one of the Pythons with the hook, and returns its site.
fn hooked(name: &str) -> PathBuf {
    let base = PathBuf::from(format!("{ROOT}/target/pythons/{name}/bin/python"));
    assert!(base.exists(), "{} is missing; run scripts/make-pythons", base.display());
    Ran::of(Command::new(base).args(["-m", "venv", "--clear", "--without-pip", "env"])).ok();
    run(&format!("hook install --json --python {PYTHON}")).json()["site"].as_str().unwrap().into()
}

fn attaches() {
    let job = Job::puppet(&mut Command::new(PYTHON), "kept = Tensor(8 * MIB)");
    entry_when(job.pid, |entry| entry["attached"] == true && entry["memory"]["live"] == 8 * MIB);
}

fn starts_silently() {
    let ran = Ran::of(Command::new(PYTHON).args(["-W", "error", "-c", "import torch"]));
    assert_eq!((ran.code, &*ran.out, &*ran.err), (0, "", ""));
}

#[test]
#[ignore = "needs scripts/make-pythons"]
fn python_3_15_attaches_without_the_import_line() {
    within("two-gpus", |_| {
        let site = hooked("newest");
        let traced = Ran::of(Command::new(PYTHON).args(["-v", "-c", ""])).err;
        assert!(traced.contains("Executing entry point: _vramscope_start:start"), "{traced}");
        // Python 3.18 ignores import lines.
        std::fs::write(site.join("vramscope-hook.pth"), "").unwrap();
        attaches();
    });
}

#[test]
#[ignore = "needs scripts/make-pythons"]
fn each_python_attaches_and_stays_silent_when_the_hook_is_damaged_or_removed() {
    within("two-gpus", |_| {
        for name in ["oldest", "newest", "free-threaded"] {
            let site = hooked(name);
            attaches();
            starts_silently();
            std::fs::remove_dir_all(site.join("_vramscope_hook")).unwrap();
            starts_silently();
            run(&format!("hook remove --python {PYTHON}")).ok();
            starts_silently();
            assert_eq!(site.read_dir().unwrap().count(), 0);
        }
    });
}
