//! `vramscope run`: becomes the command, with the agent on its Python path.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;

use super::{Done, Failure, library, sigpipe};
use crate::monitor::agent::bundle;
use crate::monitor::text::Text;

pub fn run(words: &[OsString], allocator: bool) -> Done {
    let mut command = std::process::Command::new(&words[0]);
    if allocator {
        if std::env::var_os("VRAMSCOPE_ATTACH").is_some_and(|value| value == "0") {
            return Err(Failure::Usage(
                "--allocator needs the agent, which VRAMSCOPE_ATTACH=0 turns off; drop one of the two".into(),
            ));
        }
        command.env("VRAMSCOPE_ALLOCATOR", library::find().map_err(Failure::Failed)?);
    }
    let directory = bundle::bootstrap().map_err(Failure::Failed)?;
    let mut path = directory.clone().into_os_string();
    let inherited = std::env::var_os("PYTHONPATH").filter(|inherited| !inherited.is_empty());
    match inherited {
        Some(inherited) if std::env::split_paths(&inherited).next() == Some(directory) => path = inherited,
        Some(inherited) => path.extend([":".into(), inherited]),
        None => {}
    }
    sigpipe::pass_on(&mut command);
    let error = command.args(&words[1..]).env("PYTHONPATH", path).exec();
    let (code, remedy) = match error.kind() {
        ErrorKind::NotFound => (127, "check its name and PATH"),
        _ => (126, "name its interpreter, as in `vramscope run -- python train.py`"),
    };
    let name = Text::from_os(&words[0]);
    Err(Failure::NotStarted { message: format!("cannot run {name}: {error}; {remedy}"), code })
}
