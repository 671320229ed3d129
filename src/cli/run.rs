//! `vramscope run`: becomes the command, with the agent on its Python path.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;

use super::{Done, Failure};
use crate::agent;
use crate::text::Text;

pub fn run(words: &[OsString]) -> Done {
    let directory = agent::bootstrap().map_err(Failure::Failed)?;
    let mut path = directory.clone().into_os_string();
    let inherited = std::env::var_os("PYTHONPATH").filter(|inherited| !inherited.is_empty());
    match inherited {
        Some(inherited) if std::env::split_paths(&inherited).next() == Some(directory) => path = inherited,
        Some(inherited) => path.extend([":".into(), inherited]),
        None => {}
    }
    let error = std::process::Command::new(&words[0]).args(&words[1..]).env("PYTHONPATH", path).exec();
    let (code, remedy) = match error.kind() {
        ErrorKind::NotFound => (127, "check its name and PATH"),
        _ => (126, "name its interpreter, as in `vramscope run -- python train.py`"),
    };
    let name = Text::from(&*words[0].to_string_lossy());
    Err(Failure::NotStarted { message: format!("cannot run {name}: {error}; {remedy}"), code })
}
