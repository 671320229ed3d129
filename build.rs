//! Compiles the native part, prepares what the wheel packs, and has the executable rebuilt when what it embeds changes.

use std::env::var_os;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

fn main() -> io::Result<()> {
    let out = PathBuf::from(var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    // Cargo would notice a changed file by itself, but not a new one.
    for embedded in ["assets/python", "native", "src/channel/ledger.rs"] {
        println!("cargo::rerun-if-changed={embedded}");
    }
    if var_os("CARGO_FEATURE_MONITOR").is_some() {
        compile_native_part(&out.join("libvramscope_native.so"))?;
    }
    // Set by pyproject.toml alone.
    if var_os("CARGO_FEATURE_WHEEL").is_some() {
        link_library(&out)?;
    }
    Ok(())
}

/// It is no package of its own, since Cargo cannot embed one package's library in another's executable.
///
/// It links no C library, so its few imports have no versions and any glibc serves them. Another processor has none.
fn compile_native_part(library: &Path) -> io::Result<()> {
    let variable = |name| var_os(name).expect("Cargo sets it for a build script");
    if !["x86_64", "aarch64"].iter().any(|known| variable("CARGO_CFG_TARGET_ARCH") == *known) {
        return std::fs::write(library, "");
    }
    // Under `cargo clippy`, the wrapper is the linter.
    let wrapper = var_os("RUSTC_WORKSPACE_WRAPPER").filter(|wrapper| !wrapper.is_empty());
    let mut programs = wrapper.into_iter().chain([variable("RUSTC")]);
    let mut rustc = Command::new(programs.next().expect("there is a compiler"));
    rustc.args(programs).args(["native/lib.rs", "--crate-name=vramscope_native", "--crate-type=cdylib"]);
    rustc.args(["--edition=2024", "--target"]).arg(variable("TARGET")).arg("-o").arg(library);
    let options =
        ["opt-level=3", "lto=fat", "codegen-units=1", "panic=abort", "force-unwind-tables", "strip=symbols"];
    let linking = ["link-arg=-nostartfiles", "link-arg=-Wl,-z,now,-z,nodelete"];
    rustc.args(options.iter().chain(&linking).map(|option| format!("-C{option}")));
    rustc.args(var_os("RUSTC_LINKER").map(|linker| format!("-Clinker={}", linker.display())));
    // For a cross-build whose `core` is not in the compiler's own folder.
    println!("cargo::rerun-if-env-changed=VRAMSCOPE_NATIVE_SYSROOT");
    rustc.args(var_os("VRAMSCOPE_NATIVE_SYSROOT").map(|root| format!("--sysroot={}", root.display())));
    if rustc.status()?.success() { Ok(()) } else { Err(io::Error::other("the native part does not compile")) }
}

/// Beside an executable, maturin packs only files from `OUT_DIR`. The link dangles until the library is built.
fn link_library(out: &Path) -> io::Result<()> {
    match std::os::unix::fs::symlink("../../../deps/libvramscope.so", out.join("libvramscope.so")) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        linked => linked,
    }
}
