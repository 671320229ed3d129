//! The Python agent's source, embedded, and its unpacking into a directory.
//!
//! `run` unpacks it into a private cache, and `hook` into an environment. Only Python sources and
//! `py.typed` are embedded, whatever else lies in the checkout.

use std::fs::{self, DirBuilder};
use std::hash::{BuildHasher, Hash, RandomState};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::native;

#[derive(rust_embed::Embed)]
#[folder = "assets/python"]
#[include = "vramscope/*.py"]
#[include = "vramscope/py.typed"]
#[exclude = "*/.*"]
struct Package;

/// A path that is relative to a directory on `sys.path`, and what belongs there.
pub type File = (String, Vec<u8>);

/// `sitecustomize.py` knows other versions' directories by this.
const PREFIX: &str = "vramscope-agent-";
const SITECUSTOMIZE: &str = include_str!("../../../assets/python/sitecustomize.py");

/// The files of the `vramscope` package: its sources, and the native part.
pub fn package() -> impl Iterator<Item = File> {
    sources().map(|(path, text)| (path, text.into())).chain([(native::PATH.into(), native::LIBRARY.into())])
}

/// In a fixed order, with paths like `vramscope/agent/service.py`.
pub fn sources() -> impl Iterator<Item = (String, String)> {
    Package::iter().filter_map(|path| {
        Some((path.to_string(), String::from_utf8_lossy(&Package::get(&path)?.data).into_owned()))
    })
}

/// A directory that attaches any Python which has it on its path.
///
/// Its name comes from its contents, so an upgrade never changes the files under a running job.
/// The cache directory comes first because a job may outlive the clean-up of temporary files.
pub fn bootstrap() -> Result<PathBuf, String> {
    let variable = |name: &str| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    // An empty or relative TMPDIR would put the agent in the job's working directory.
    let temporary = variable("TMPDIR").unwrap_or_else(|| "/tmp".into());
    let temporary = temporary.join(format!("vramscope-{}", rustix::process::geteuid().as_raw()));
    let mut refusals = Vec::new();
    // Under sudo, HOME may be another user's, and must not gain files of root's.
    let cache = cache.filter(|cache| {
        cache.ancestors().find_map(|path| fs::metadata(path).ok()).is_some_and(|found| is_ours(&found))
    });
    for base in cache.map(|cache| cache.join("vramscope")).into_iter().chain([temporary]) {
        match unpack_privately(&base) {
            Ok(directory) => return Ok(directory),
            Err(error) => refusals.push(format!("{}: {error}", base.display())),
        }
    }
    Err(format!(
        "the agent cannot be unpacked ({}); set XDG_CACHE_HOME to a directory of your own",
        refusals.join("; ")
    ))
}

/// Whether this `PYTHONPATH` has a directory that `bootstrap` made, and a process with this root can see it.
pub fn is_on(python_path: &str, root: &str) -> bool {
    let is_named = |entry: &&str| entry.rsplit('/').next().is_some_and(|name| name.starts_with(PREFIX));
    python_path.split(':').filter(is_named).any(|entry| Path::new(&format!("{root}{entry}")).is_dir())
}

fn is_ours(file: &fs::Metadata) -> bool {
    file.uid() == rustix::process::geteuid().as_raw()
}

fn unpack_privately(base: &Path) -> io::Result<PathBuf> {
    if base.as_os_str().as_encoded_bytes().contains(&b':') {
        return Err(io::Error::other("PYTHONPATH cannot hold a path with a colon"));
    }
    make_private(base)?;
    // `vramscope.sample()` runs this executable, which need not be on PATH.
    let executable = std::env::current_exe().map(|path| path.to_string_lossy().into_owned());
    let extras = [("sitecustomize.py", SITECUSTOMIZE.into()), ("executable", executable.unwrap_or_default())];
    let files: Vec<File> =
        package().chain(extras.map(|(name, text)| (name.into(), text.into_bytes()))).collect();
    let mut digest = crc32fast::Hasher::new();
    files.hash(&mut digest);

    let directory = base.join(format!("{PREFIX}{:08x}", digest.finalize()));
    make_private(&directory)?;
    unpack(&directory, &files)?;
    Ok(directory)
}

/// Writes the files in order, making their folders as needed.
pub fn unpack(directory: &Path, files: &[File]) -> io::Result<()> {
    files.iter().try_for_each(|(name, text)| put(&directory.join(name), text))
}

/// Gives a file these contents in one step, so that no Python ever reads half of it.
fn put(path: &Path, text: &[u8]) -> io::Result<()> {
    if holds(path, text) {
        return Ok(());
    }
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    // Many ranks start at once, perhaps on nodes that share this directory.
    let draft = path.with_extension(format!("{:x}", RandomState::new().hash_one(())));
    fs::write(&draft, text).and_then(|()| fs::rename(&draft, path)).inspect_err(|_| {
        let _ = fs::remove_file(&draft);
    })
}

pub fn holds(path: &Path, text: &[u8]) -> bool {
    fs::read(path).is_ok_and(|found| found == text)
}

/// The job will run what is in here, so nobody else may be able to put anything there.
fn make_private(directory: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    let found = fs::symlink_metadata(directory)?;
    if found.is_dir() && is_ours(&found) && found.mode() & 0o077 == 0 {
        Ok(())
    } else {
        Err(io::Error::other("it is not a directory that only you can use"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_package_is_every_source_file_and_nothing_else() {
        let mut find = std::process::Command::new("find");
        find.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/assets/python"));
        let found =
            find.args(["vramscope", "-name", "[!.]*.py", "-o", "-name", "py.typed"]).output().unwrap();
        let mut files: Vec<&str> = str::from_utf8(&found.stdout).unwrap().lines().collect();
        files.sort_unstable();
        assert_eq!(sources().map(|(path, _)| path).collect::<Vec<_>>(), files);
    }
}
