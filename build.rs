//! Lists the Python agent's files, so that the executable embeds every one of them.

use std::fmt::Write;
use std::path::Path;

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=assets/python");
    let mut names = Vec::new();
    for entry in std::fs::read_dir("assets/python/vramscope")? {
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
    let out = std::env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR");
    std::fs::write(Path::new(&out).join("agent_files.rs"), format!("&[{table}]"))
}
