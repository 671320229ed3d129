//! Prepares what the wheel packs, and has the executable rebuilt when the Python that it embeds changes.

use std::io;
use std::path::{Path, PathBuf};

fn main() -> io::Result<()> {
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    // Cargo would notice a changed file by itself, but not a new one.
    println!("cargo::rerun-if-changed=assets/python");
    // Set by pyproject.toml alone.
    if std::env::var_os("CARGO_FEATURE_WHEEL").is_some() {
        link_library(&out)?;
    }
    Ok(())
}

/// Beside an executable, maturin packs only files from `OUT_DIR`. The link dangles until the library is built.
fn link_library(out: &Path) -> io::Result<()> {
    match std::os::unix::fs::symlink("../../../deps/libvramscope.so", out.join("libvramscope.so")) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        linked => linked,
    }
}
