//! `vramscope run`: becomes the command, with the agent on its Python path and the native part for its driver.
//! For --max-peak, `gate` waits for it instead.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use super::args::Run;
use super::output::complain;
use super::{Done, Failure, gate, peak, signals};
use crate::monitor::agent::python_path::{self, IfUnset};
use crate::monitor::agent::{bundle, native, seccomp};
use crate::monitor::text::Text;

const LIBRARY: &str = "libvramscope.so";

pub fn run(Run { allocator, profile, max_peak, share, command: words }: &Run) -> Done {
    let (mut command, share) = (std::process::Command::new(&words[0]), share.longest_wait());
    let flags = [
        (*allocator, "--allocator"),
        (profile.is_some(), "--profile"),
        (max_peak.is_some(), "--max-peak"),
        (share.is_some(), "--share"),
    ];
    let needing = flags.into_iter().find_map(|(is_given, flag)| is_given.then_some(flag));
    let is_off = std::env::var_os("VRAMSCOPE_ATTACH").is_some_and(|value| value == "0");
    if let Some(flag) = needing.filter(|_| is_off) {
        return Err(Failure::Usage(format!(
            "{flag} needs the agent, which VRAMSCOPE_ATTACH=0 turns off; drop one of the two"
        )));
    }
    let text = python_path::text_of(words);
    let injectable = native::check_injectable(&text);
    if let Some(why) = share.and(injectable.as_ref().err()) {
        return Err(Failure::Failed(format!("--share needs the native part, but {why}")));
    }
    if *allocator {
        command.env("VRAMSCOPE_ALLOCATOR", find_library().map_err(Failure::Failed)?);
    }
    let reachable = check_reachable(words).and_then(|()| check_seccomp());
    let directory = reachable.is_ok().then(bundle::bootstrap).transpose().map_err(Failure::Failed)?;
    command.envs(
        directory
            .iter()
            .filter(|_| !is_off)
            .flat_map(|directory| native::variables(directory, injectable.is_ok(), share)),
    );
    match reachable.and_then(|()| own_path(&text)) {
        Ok(own) => _ = command.envs(directory.map(|directory| ("PYTHONPATH", with_agent(directory, own)))),
        Err(why) if let Some(flag) = needing => {
            return Err(Failure::Failed(format!("{flag} needs the agent, but {why}")));
        }
        Err(why) => complain(&format!("running it without the agent, because {why}")),
    }
    if let Some(path) = profile {
        command.env("VRAMSCOPE_PROFILE", make_way(path)?);
    }
    signals::pass_on(command.args(&words[1..]));
    let error = match *max_peak {
        None => command.exec(),
        Some(limit) => match gate::run(command, limit) {
            Ok(done) => return done,
            Err(error) => error,
        },
    };
    let (code, remedy) = match error.kind() {
        ErrorKind::NotFound => (127, "check its name and PATH"),
        _ => (126, "name its interpreter, as in `vramscope run -- python train.py`"),
    };
    let name = Text::from_os(&words[0]);
    Err(Failure::NotStarted { message: format!("cannot run {name}: {error}; {remedy}"), code })
}

/// Moves an earlier run's profiles aside, so that none passes for this run's. The path holds in any directory.
fn make_way(path: &Path) -> Result<PathBuf, Failure> {
    let failed = |error| Failure::Failed(format!("{} cannot be written: {error}", Text::from_os(path)));
    let whole = std::path::absolute(path).map_err(failed)?;
    peak::check_replaceable(path, "profile", peak::is_profile)?;
    if whole.exists() && !whole.is_file() {
        return Err(Failure::Usage("--profile takes a file, which it rewrites as the peak rises".into()));
    }
    let is_ranks = |other: &PathBuf| {
        let name = other.file_name().unwrap_or_default().to_string_lossy();
        let rank =
            name.rsplit_once(".rank").and_then(|(_, rest)| rest.split('.').next()?.parse::<u32>().ok());
        rank.is_some_and(|rank| *other == peak::tagged(&whole, &format!("rank{rank}")))
    };
    let beside =
        whole.with_file_name("").read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let earlier = Vec::from_iter(beside.filter(is_ranks).chain(whole.exists().then(|| whole.clone())));
    let moves = Vec::from_iter(earlier.iter().map(|from| [from.clone(), peak::tagged(from, "previous")]));
    moves.iter().flatten().try_for_each(|path| peak::check_replaceable(path, "profile", peak::is_profile))?;
    moves.iter().try_for_each(|[from, to]| std::fs::rename(from, to)).map_err(failed)?;
    Ok(whole)
}

fn check_reachable(words: &[OsString]) -> Result<(), String> {
    if drops_environment(words) {
        return Err(
            "the command's container does not get this environment; install vramscope in its image, and put \
                    `vramscope run --` just before its Python"
                .into(),
        );
    }
    Ok(())
}

/// The `PYTHONPATH` that the job would have by itself. The error says why the agent cannot be added to it.
fn own_path(text: &str) -> Result<Option<OsString>, String> {
    if let Some(inherited) = std::env::var_os("PYTHONPATH").filter(|inherited| !inherited.is_empty()) {
        return Ok(Some(inherited));
    }
    match python_path::if_unset(text) {
        IfUnset::NothingSpecial => Ok(None),
        IfUnset::Defaults(default) => Ok(Some(default.into())),
        IfUnset::Unknown => Err("the command depends on PYTHONPATH being unset; set that first, or put \
                                 `vramscope run --` just before its Python"
            .into()),
    }
}

/// Apptainer passes the environment on unless it is told not to, and the others only if they are told to.
fn drops_environment(words: &[OsString]) -> bool {
    let program = Path::new(&words[0]).file_name().unwrap_or_default().to_str();
    let has_any = |wanted: &[&str]| words[1..].iter().any(|word| wanted.iter().any(|each| word == each));
    match program {
        Some("docker" | "podman" | "nerdctl" | "kubectl") => {
            has_any(&["run", "exec", "start", "up"])
                && !has_any(&["PYTHONPATH", "--env=PYTHONPATH", "--env-host"])
        }
        Some("apptainer" | "singularity") => {
            let before_image = |word: &&OsString| !word.as_encoded_bytes().ends_with(b".sif");
            let flags = ["--cleanenv", "-e", "--containall", "-C", "--compat"];
            words.iter().take_while(before_image).any(|word| flags.iter().any(|flag| word == flag))
        }
        _ => false,
    }
}

fn with_agent(directory: PathBuf, own: Option<OsString>) -> OsString {
    match own {
        Some(own) if std::env::split_paths(&own).next().as_ref() == Some(&directory) => own,
        Some(own) => [directory.into_os_string(), own].join(":".as_ref()),
        None => directory.into_os_string(),
    }
}

/// The job inherits this process's filters.
fn check_seccomp() -> Result<(), String> {
    match (seccomp::own_state() > 0).then(|| seccomp::unsafe_call(None)) {
        None | Some(Ok(None)) => Ok(()),
        Some(Ok(Some(call))) => {
            Err(format!("a seccomp filter would kill the job for the system call {call}; allow that call"))
        }
        Some(Err(_)) => {
            Err("a seccomp filter could kill the job, and cannot be tested; allow fork and prctl".into())
        }
    }
}

/// The allocator's library, wherever this executable's installer put it. The path holds in any directory.
fn find_library() -> Result<PathBuf, String> {
    let whole = |path: PathBuf| path.canonicalize().ok().filter(|path| path.is_file());
    if let Some(named) = std::env::var_os("VRAMSCOPE_LIBRARY").filter(|path| !path.is_empty()) {
        let absent = format!("VRAMSCOPE_LIBRARY names {}, which is not a file", Text::from_os(&named));
        return whole(named.into()).ok_or(format!("{absent}; set it to the path of {LIBRARY}, or unset it"));
    }
    let executable = std::env::current_exe().unwrap_or_default();
    let prefix = executable.with_file_name("..");
    // The third is where `pip install --target` puts the package.
    let near = [
        executable.with_file_name(LIBRARY),
        prefix.join("lib").join(LIBRARY),
        prefix.join("vramscope").join(LIBRARY),
    ];
    near.into_iter().chain(in_python_package(&prefix)).find_map(whole).ok_or(format!(
        "--allocator needs {LIBRARY}, which was not installed with {}; install vramscope with pip or uv, or run \
         `cargo build --release` in its source and set VRAMSCOPE_LIBRARY to target/release/{LIBRARY}",
        Text::from_os(&executable)
    ))
}

/// Several Pythons may share a prefix such as `~/.local`. The last to install also wrote the executable.
fn in_python_package(prefix: &Path) -> Option<PathBuf> {
    let pythons =
        ["lib", "lib64"].into_iter().flat_map(|lib| prefix.join(lib).read_dir()).flatten().flatten();
    pythons
        .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"py"))
        .flat_map(|python| ["site-packages", "dist-packages"].map(|site| python.path().join(site)))
        .map(|site| site.join("vramscope").join(LIBRARY))
        .filter_map(|library| Some((library.metadata().ok()?.modified().ok()?, library)))
        .max()
        .map(|(_, library)| library)
}
