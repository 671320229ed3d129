//! Makes a test's namespaces, and shows the test as not run where the kernel refuses them.
//!
//! Rust's test runner decides at compile time what is ignored, and a test that returned early would
//! count as passed. So where namespaces are refused, another runner takes over before `main`. It runs
//! each test in a process of its own, and reports those that asked for namespaces as ignored.

#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::process::Command;

use libtest_mimic::{Arguments, Completion, Trial};

/// With this set, a test that cannot have its namespaces fails. `.ci/run` sets it.
const REQUIRED: &str = "VRAMSCOPE_REQUIRE_NAMESPACES";
/// Set for each test that the other runner starts.
const REFUSED: &str = "VRAMSCOPE_NAMESPACES_REFUSED";
const NOT_RUN: i32 = 77;

pub const REMEDY: &str = "Tests that need user namespaces cannot run here; enable those with \
    `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`, or in Docker with --privileged.";

/// Runs the command that is added to it as PID 1 of new PID, mount and network namespaces.
pub fn unshare() -> Command {
    if std::env::var_os(REFUSED).is_some() {
        std::process::exit(NOT_RUN);
    }
    let mut unshare = Command::new("unshare");
    if !rustix::process::geteuid().is_root() {
        unshare.args(["--user", "--map-root-user"]);
    }
    unshare.args(["--pid", "--fork", "--kill-child", "--mount-proc", "--net"]);
    // Under `nohup` or in a script's background, every job would inherit these as ignored.
    // SAFETY: `signal` is async-signal-safe, and no handler is installed.
    unsafe {
        unshare.pre_exec(|| {
            for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT] {
                libc::signal(signal, libc::SIG_DFL);
            }
            Ok(())
        });
    }
    unshare
}

// SAFETY: on Linux the standard library needs nothing from `main` to start threads and processes.
#[ctor::ctor(unsafe)]
fn take_over_if_refused() {
    let is_decided = [REQUIRED, REFUSED, "STANDIN_DIR"].iter().any(|name| std::env::var_os(name).is_some());
    if is_decided || unshare().arg("true").output().is_ok_and(|output| output.status.success()) {
        return;
    }
    let opt_in = list(&["--ignored"]);
    let trials = list(&[]).into_iter().map(|name| {
        let is_opt_in = opt_in.contains(&name);
        Trial::ignorable_test(name.clone(), move || {
            let output = this_program().args(["--exact", &name, "--include-ignored"]).output()?;
            match output.status.code() {
                Some(0) => Ok(Completion::Completed),
                Some(NOT_RUN) => Ok(Completion::ignored_with("needs user namespaces")),
                _ => Err(String::from_utf8_lossy(&output.stdout).into()),
            }
        })
        .with_ignored_flag(is_opt_in)
    });
    let conclusion = libtest_mimic::run(&Arguments::from_args(), trials.collect());
    eprintln!("{REMEDY}");
    conclusion.exit();
}

fn this_program() -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.env(REFUSED, "1");
    command
}

fn list(flags: &[&str]) -> Vec<String> {
    let listed =
        String::from_utf8(this_program().arg("--list").args(flags).output().unwrap().stdout).unwrap();
    listed.lines().filter_map(|line| Some(line.strip_suffix(": test")?.into())).collect()
}

#[test]
fn where_namespaces_are_refused_tests_are_shown_as_not_run_unless_they_are_required() {
    crate::world::within("two-gpus", |_| {
        // The limit belongs to a new user namespace, so the machine's own is untouched.
        let refuse = r#"echo 0 >/proc/sys/user/max_pid_namespaces && exec "$@""#;
        let tests = |filter: &str, variables: &[(&str, &str)]| {
            let mut command = Command::new("unshare");
            command
                .args(["--user", "--map-root-user", "sh", "-c", refuse, "sh"])
                .arg(std::env::current_exe().unwrap());
            command.arg(filter).env_remove("STANDIN_DIR");
            let output = command.envs(variables.iter().copied()).output().unwrap();
            (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
        };
        let (passed, said) = tests("clean::doctor_exits", &[]);
        assert!(passed && said.contains("0 passed; 0 failed; 1 ignored"), "{said}");
        assert_eq!(said.matches(REMEDY).count(), 1, "{said}");
        let (passed, said) = tests("manuals::", &[]);
        assert!(passed && said.contains("0 failed; 0 ignored") && !said.contains(" 0 passed"), "{said}");
        let (passed, said) = tests("clean::doctor_exits", &[(REQUIRED, "1")]);
        assert!(!passed && said.contains("1 failed"), "{said}");
    });
}
