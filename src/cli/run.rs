//! `vramscope run`: becomes the command, with the agent on its Python path.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use super::{Done, Failure};
use crate::agent;
use crate::text::Text;

const LIBRARY: &str = "libvramscope.so";

pub fn run(words: &[OsString], allocator: bool) -> Done {
    let mut command = std::process::Command::new(&words[0]);
    if allocator {
        if std::env::var_os("VRAMSCOPE_ATTACH").is_some_and(|value| value == "0") {
            return Err(Failure::Usage(
                "--allocator needs the agent, which VRAMSCOPE_ATTACH=0 turns off; drop one of the two".into(),
            ));
        }
        command.env("VRAMSCOPE_ALLOCATOR", library().map_err(Failure::Failed)?);
    }
    let directory = agent::bootstrap().map_err(Failure::Failed)?;
    let mut path = directory.clone().into_os_string();
    let inherited = std::env::var_os("PYTHONPATH").filter(|inherited| !inherited.is_empty());
    match inherited {
        Some(inherited) if std::env::split_paths(&inherited).next() == Some(directory) => path = inherited,
        Some(inherited) => path.extend([":".into(), inherited]),
        None => {}
    }
    let error = command.args(&words[1..]).env("PYTHONPATH", path).exec();
    let (code, remedy) = match error.kind() {
        ErrorKind::NotFound => (127, "check its name and PATH"),
        _ => (126, "name its interpreter, as in `vramscope run -- python train.py`"),
    };
    let name = Text::from(&*words[0].to_string_lossy());
    Err(Failure::NotStarted { message: format!("cannot run {name}: {error}; {remedy}"), code })
}

/// The allocator's shared library, by a path that holds wherever the job changes directory to.
fn library() -> Result<PathBuf, String> {
    let places = match std::env::var_os("VRAMSCOPE_LIBRARY").filter(|path| !path.is_empty()) {
        Some(path) => vec![PathBuf::from(path)],
        None => {
            let executable = std::env::current_exe().unwrap_or_default();
            vec![executable.with_file_name(LIBRARY), executable.with_file_name("../lib").join(LIBRARY)]
        }
    };
    places.iter().filter(|path| path.is_file()).find_map(|path| path.canonicalize().ok()).ok_or_else(|| {
        let tried: Vec<_> = places.iter().map(|path| path.to_string_lossy()).collect();
        format!(
            "--allocator needs {LIBRARY}, which is not at {}; run `cargo build --release` in vramscope's \
             source, then copy target/release/{LIBRARY} beside this executable or set VRAMSCOPE_LIBRARY to it",
            Text::from(&*tried.join(" or "))
        )
    })
}
