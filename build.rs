//! Prepares what the executable embeds and what the wheel packs.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{fs, io};

fn main() -> io::Result<()> {
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    list_agent_files(&out)?;
    // Set by pyproject.toml alone.
    if std::env::var_os("CARGO_FEATURE_WHEEL").is_some() {
        link_library(&out)?;
    }
    Ok(())
}

fn list_agent_files(out: &Path) -> io::Result<()> {
    println!("cargo::rerun-if-changed=assets/python");
    let mut names = Vec::new();
    for entry in fs::read_dir("assets/python/vramscope")? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if name.ends_with(".py") || name == "py.typed" {
            names.push(name);
        }
    }
    names.sort();
    let mut table = String::new();
    for name in names {
        let path = format!("concat!(env!(\"CARGO_MANIFEST_DIR\"), \"/assets/python/vramscope/{name}\")");
        let _ = writeln!(table, "({name:?}, include_str!({path})),");
    }
    fs::write(out.join("agent_files.rs"), format!("&[{table}]"))
}

/// Beside an executable, maturin packs only files from `OUT_DIR`. The link dangles until the library is built.
fn link_library(out: &Path) -> io::Result<()> {
    match std::os::unix::fs::symlink("../../../deps/libvramscope.so", out.join("libvramscope.so")) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        linked => linked,
    }
}
