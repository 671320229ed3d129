//! Finds the allocator's shared library, wherever this executable's installer put it.

use std::path::{Path, PathBuf};

use crate::monitor::text::Text;

const NAME: &str = "libvramscope.so";

/// A path that holds wherever the job changes directory to.
pub fn find() -> Result<PathBuf, String> {
    let whole = |path: PathBuf| path.canonicalize().ok().filter(|path| path.is_file());
    if let Some(named) = std::env::var_os("VRAMSCOPE_LIBRARY").filter(|path| !path.is_empty()) {
        let absent = format!("VRAMSCOPE_LIBRARY names {}, which is not a file", Text::from_os(&named));
        return whole(named.into()).ok_or(format!("{absent}; set it to the path of {NAME}, or unset it"));
    }
    let executable = std::env::current_exe().unwrap_or_default();
    let prefix = executable.with_file_name("..");
    // The third is where `pip install --target` puts the package.
    let near =
        [executable.with_file_name(NAME), prefix.join("lib").join(NAME), prefix.join("vramscope").join(NAME)];
    near.into_iter().chain(in_python_package(&prefix)).find_map(whole).ok_or(format!(
        "--allocator needs {NAME}, which was not installed with {}; install vramscope with pip or uv, or run \
         `cargo build --release` in its source and set VRAMSCOPE_LIBRARY to target/release/{NAME}",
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
        .map(|site| site.join("vramscope").join(NAME))
        .filter_map(|library| Some((library.metadata().ok()?.modified().ok()?, library)))
        .max()
        .map(|(_, library)| library)
}
