//! `vramscope hook`, on environments that each test makes.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::job::{Job, THREADS};
use crate::world::*;

const PYTHON: &str = "env/bin/python";

fn venv() {
    Ran::of(Command::new(python()).args(["-m", "venv", "--without-pip", "env"])).ok();
}

fn hook(verb: &str) -> Ran {
    run(&format!("hook {verb} --python {PYTHON}"))
}

/// Makes a venv with the hook, and returns its site.
fn hooked() -> PathBuf {
    venv();
    hook("install --json").json()["site"].as_str().unwrap().into()
}

fn shell(line: &str) -> String {
    Ran::of(Command::new("sh").args(["-ec", line])).ok()
}

fn make_read_only(directory: &str) {
    shell(&format!("mount --bind {directory} {directory}; mount -o remount,bind,ro {directory}"));
}

fn state() -> Value {
    let status = hook("status --json").json();
    json!([status["installed"], status["current"]])
}

#[test]
fn a_hooked_job_is_attached_once_it_uses_cuda_and_once_only() {
    within("two-gpus", |_| {
        hooked();
        for command in [&mut Command::new(PYTHON), vramscope("run --").arg(PYTHON)] {
            let mut job = Job::puppet(command, "");
            assert_eq!(job.run(THREADS), 1);
            job.run("kept = Tensor(8 * MIB)");
            entry_when(job.pid, |entry| entry["attached"] == true && entry["memory"]["live"] == 8 * MIB);
            assert_eq!(job.run(&format!("import vramscope; vramscope.attach(); {THREADS}")), 2);
        }
    });
}

#[test]
fn every_framework_sets_off_the_hook_and_a_script_of_the_same_name_is_not_run() {
    within("two-gpus", |world| {
        hooked();
        world.write("vramscope.py", "print('ran')");
        for code in
            ["import torch; torch.Tensor(8)", "import cupy; cupy.empty(8)", "import jax; jax.allocate(8)"]
        {
            assert_eq!(shell(&format!("{PYTHON} -c \"import os; {code}; print({THREADS})\"")), "2\n");
        }
    });
}

#[test]
fn the_switch_turns_off_the_hook_and_run_but_not_a_call() {
    within("two-gpus", |_| {
        hooked();
        for command in [&mut Command::new(PYTHON), vramscope("run --").arg(PYTHON)] {
            let mut job = Job::puppet(command.env("VRAMSCOPE_ATTACH", "0"), "kept = Tensor(8 * MIB)");
            assert_eq!(job.run(THREADS), 1);
            assert_eq!(job.run(&format!("import vramscope; vramscope.attach(); {THREADS}")), 2);
        }
    });
}

#[test]
fn installing_again_upgrades_and_removing_leaves_nothing() {
    within("two-gpus", |_| {
        venv();
        let before = shell("find env | sort");
        assert_eq!(state(), json!([false, false]));
        let site = PathBuf::from(hook("install --json").json()["site"].as_str().unwrap());
        let package = site.join("_vramscope_hook/vramscope");
        assert!(package.join("__pycache__").exists());
        fs::write(package.join("agent/service.py"), "").unwrap();
        fs::write(package.join("agent/retired.py"), "").unwrap();
        assert_eq!(state(), json!([true, false]));
        hook("install").ok();
        assert_eq!((state(), package.join("agent/retired.py").exists()), (json!([true, true]), false));
        assert!(hook("remove").ok().contains("Removed"));
        assert_eq!(shell("find env | sort"), before);
        assert!(hook("remove").ok().contains("no hook"));
    });
}

#[test]
fn upgrading_the_first_releases_hook_leaves_nothing_stale() {
    within("two-gpus", |_| {
        let site = hooked();
        let listing = || shell("find env | sort; find env -type f ! -name '*.pyc' | sort | xargs cksum");
        let fresh = listing();
        hook("remove").ok();
        // The archive holds what that release's `hook install` wrote, apart from the bytecode.
        shell(&format!("tar -xzf {ROOT}/tests/data/hook-v1.tar.gz -C {}", site.display()));
        shell(&format!("{PYTHON} -I -m compileall -q {}", site.display()));
        assert!(listing().contains("vramscope/__pycache__/_torch_calm."));
        assert_eq!(state(), json!([true, false]));
        hook("install").ok();
        assert_eq!((state(), listing()), (json!([true, true]), fresh));
        let job = Job::puppet(&mut Command::new(PYTHON), "kept = Tensor(8 * MIB)");
        entry_when(job.pid, |entry| entry["memory"]["live"] == 8 * MIB);
    });
}

#[test]
fn the_entry_point_for_newer_pythons_sets_off_the_hook_without_the_import_line() {
    within("two-gpus", |_| {
        let site = hooked();
        fs::remove_file(site.join("vramscope-hook.pth")).unwrap();
        let entry_point = fs::read_to_string(site.join("vramscope-hook.start")).unwrap();
        let (module, function) = entry_point.trim().split_once(':').unwrap();
        let code = format!("import os, {module}; {module}.{function}(); import torch; torch.Tensor(8)");
        assert_eq!(shell(&format!("{PYTHON} -c \"{code}; print({THREADS})\"")), "2\n");
    });
}

#[test]
fn python_starts_silently_when_the_hooks_files_are_gone() {
    within("two-gpus", |_| {
        let copy = hooked().join("_vramscope_hook");
        for gone in [copy.join("vramscope/frameworks/watch.py"), copy] {
            Ran::of(Command::new("rm").arg("-r").arg(gone)).ok();
            let ran = Ran::of(Command::new(PYTHON).args(["-c", "import torch; print(1)"]));
            assert_eq!((ran.code, &*ran.out, &*ran.err), (0, "1\n", ""));
        }
    });
}

#[test]
fn a_package_from_pip_is_preferred_and_never_removed() {
    within("two-gpus", |world| {
        let own = hooked().join("vramscope/__init__.py");
        world.write(own.to_str().unwrap(), "def attach(): print('from pip')");
        assert!(shell(&format!("{PYTHON} -c 'import torch'")).contains("from pip"));
        hook("install").ok();
        hook("remove").ok();
        assert!(own.exists());
    });
}

#[test]
fn what_cannot_be_hooked_gets_a_reason() {
    within("two-gpus", |_| {
        venv();
        hook("install --user").fails(1, &["ignores the user site"]);
        hook("install --readonly").fails(1, &["--readonly"]);
        make_read_only("env");
        hook("install").fails(1, &["read-only", "vramscope run"]);
        run("hook status --python no-such-python").fails(1, &["no-such-python", "--python"]);
        run("hook status --python true").fails(1, &["did not answer"]);
        Ran::of(vramscope("hook status").env("PATH", "/nowhere")).fails(1, &["no python3 or python"]);
    });
}

/// Makes `home`, a prefix with the standard library and no packages.
const MAKE_HOME: &str = "
import os
library = os.path.dirname(os.__file__)
copy = os.path.join('home', *library.split('/')[-2:])
os.makedirs(copy)
for name in set(os.listdir(library)) - {'site-packages', 'dist-packages'}:
    os.symlink(os.path.join(library, name), os.path.join(copy, name))
";

#[test]
fn a_read_only_system_python_uses_the_user_site_but_conda_does_not() {
    within("two-gpus", |world| {
        Ran::of(Command::new(python()).args(["-c", MAKE_HOME])).ok();
        shell("cp -a home conda; mkdir conda/conda-meta");
        let base = shell(&format!("realpath {}", python()));
        std::os::unix::fs::symlink(base.trim(), "python").unwrap();
        let hook = |home: &str, verb: &str| {
            let mut command = vramscope(&format!("hook {verb}"));
            Ran::of(command.env("PATH", &world.directory).env("PYTHONHOME", world.directory.join(home)))
        };
        make_read_only("conda");
        hook("conda", "install").fails(1, &["read-only", "--user"]);
        make_read_only("home");
        for _ in 0..2 {
            says(&hook("home", "install --json").json()["site"], "/.local/");
        }
        let job = Job::puppet(&mut Command::new(base.trim()), "kept = Tensor(8 * MIB)");
        entry_when(job.pid, |entry| entry["attached"] == true);
        assert!(hook("conda", "remove").ok().contains("add --user"));
        hook("home", "remove").ok();
        assert!(!Path::new(".local").exists());
    });
}
