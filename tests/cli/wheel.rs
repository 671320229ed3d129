//! The wheel that `scripts/build-wheel` made, installed in a fresh environment.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;

use crate::job::Job;
use crate::plugged::build_and_run;
use crate::world::*;

const PYTHON: &str = "env/bin/python";
const INSTALLED: &str = "env/bin/vramscope";

fn wheel() -> String {
    let (version, machine) = (env!("CARGO_PKG_VERSION"), std::env::consts::ARCH);
    let tags = format!("py3-none-manylinux2014_{machine}.manylinux_2_17_{machine}");
    let path = format!("{ROOT}/target/wheels/vramscope-{version}-{tags}.whl");
    assert!(Path::new(&path).exists(), "there is no {path}; run scripts/build-wheel first");
    path
}

fn pip_install(options: &[&str]) {
    Ran::of(Command::new(python()).args(["-m", "venv", "env"])).ok();
    Ran::of(Command::new(PYTHON).args(["-m", "pip", "install", "--no-index", &wheel()]).args(options)).ok();
}

/// Returns the directory of the installed package.
fn install() -> PathBuf {
    pip_install(&[]);
    let asked = Ran::of(Command::new(PYTHON).args(["-c", "import vramscope; print(*vramscope.__path__)"]));
    asked.ok().trim().into()
}

#[test]
#[ignore = "needs the wheel"]
fn it_plays_the_demo_and_attaches_jobs_in_every_way() {
    within("two-gpus", |_| {
        assert!(install().join("py.typed").exists());
        let demo = Ran::of(Command::new(INSTALLED).args(["--demo", "--once"])).ok();
        assert!(demo.contains("recording") && demo.contains("RELEASABLE"), "{demo}");
        let as_module = [PYTHON, "-m", "vramscope", "--demo", "--once"];
        assert_eq!(Ran::of(Command::new(PYTHON).args(["-m", "vramscope", "run"]).args(as_module)).ok(), demo);

        let work = "kept = Tensor(128 * MIB); Tensor(256 * MIB)";
        let imported =
            Job::puppet(&mut Command::new(PYTHON), &format!("import vramscope; vramscope.attach(); {work}"));
        let under_run = Job::puppet(Command::new(INSTALLED).args(["run", PYTHON]), work);
        let plugged = Job::puppet(Command::new(INSTALLED).args(["run", "--allocator", PYTHON]), work);
        Ran::of(Command::new(INSTALLED).args(["hook", "install", "--python", PYTHON])).ok();
        let hooked = Job::puppet(&mut Command::new(PYTHON), work);

        for (job, source) in
            [(imported, "agent"), (under_run, "agent"), (plugged, "allocator"), (hooked, "agent")]
        {
            wait_until(|| {
                let document = Document(Ran::of(Command::new(INSTALLED).arg("--json")).json());
                let entry = document.entry(job.pid);
                json!([entry["source"], entry["memory"]["live"]]) == json!([source, 128 * MIB])
            });
            let holders = Ran::of(Command::new(INSTALLED).args(["holders", "--json", &job.pid.to_string()]));
            assert!(holders.json()["other"].is_array(), "{source} has no native part: {holders:?}");
            let emptied =
                Ran::of(Command::new(INSTALLED).args(["empty-cache", "--json", &job.pid.to_string()]));
            assert!(emptied.json()["results"][0]["returned"].as_u64() >= Some(256 * MIB), "{emptied:?}");
        }
    });
}

#[test]
#[ignore = "needs the wheel"]
fn it_runs_the_guide() {
    within("two-gpus", |world| {
        install();
        crate::manual::follow_the_guide(world, &world.directory.join(INSTALLED));
    });
}

/// This library is linked with an unwinder of its own, which no other build has.
#[test]
#[ignore = "needs the wheel"]
fn its_library_serves_c_and_throws_to_cxx() {
    within("two-gpus", |_| {
        let library = install().join("libvramscope.so");
        build_and_run("cc", "buffers.c", &library);
        build_and_run("c++", "hooks.cpp", &library);
    });
}

#[test]
#[ignore = "needs the wheel"]
fn installed_into_a_plain_directory_it_finds_its_parts() {
    within("two-gpus", |world| {
        pip_install(&["--target", "site"]);
        let arguments = "-m vramscope run --allocator printenv VRAMSCOPE_ALLOCATOR".split(' ');
        let found = Ran::of(Command::new(PYTHON).args(arguments).env("PYTHONPATH", "site")).ok();
        assert_eq!(Path::new(found.trim()), world.directory.join("site/vramscope/libvramscope.so"));
    });
}
