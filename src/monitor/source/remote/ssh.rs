//! Runs the user's own `ssh`, and says what its failures mean.
//!
//! It runs in a session of its own, so neither it nor a jump host's `ssh` can ask anything on our terminal.
//! That puts it out of reach of Ctrl-C, so a small shell guards it, and ends its whole group when we die.

#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::Signal;

use crate::monitor::advice::quoted;
use crate::monitor::text::{Text, clip};

/// A job in the background would get /dev/null as its input, so the real one goes by another descriptor.
const GUARD: &str = r#"command -v ssh >/dev/null || { echo "ssh is not installed on this machine" >&2; exit 255; }
trap 'kill -s KILL 0' TERM; exec 3<&0; ssh "$@" <&3 3<&- & wait $!; code=$?; trap '' TERM; kill 0; exit $code"#;
/// No question, no port, and no new master connection that would outlive us. An existing one is used.
const OPTIONS: [&str; 4] = ["BatchMode=yes", "ClearAllForwardings=yes", "ControlMaster=no", "LogLevel=INFO"];
/// These would take the stream's input or output away. OpenSSH before 8.7 does not know them. Only the first
/// `IgnoreUnknown` counts, so ours must also cover whatever the user's config names in its own.
const KEEP_STREAM: [&str; 4] =
    ["IgnoreUnknown=*", "StdinNull=no", "ForkAfterAuthentication=no", "SessionType=default"];
/// The variable in which the other side finds the PATH that its login had.
pub const LOGIN_PATH: &str = "VRAMSCOPE_LOGIN_PATH";
const MESSAGE_WIDTH: usize = 200;

/// Why a host gives no answer.
#[derive(Clone, Debug)]
pub struct Lost {
    /// The cause and the remedy, to follow the host's name.
    pub why: String,
    pub retry: Retry,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    /// The server sheds logins when many come together, as a jump host does.
    AtOnce,
    Soon,
    /// Failed logins get an address banned.
    Seldom,
}

impl Lost {
    pub fn because(why: impl Into<String>) -> Self {
        Self { why: why.into(), retry: Retry::Soon }
    }
}

/// The line for the other side's shell. With no `path`, vramscope is looked for on its PATH, and then where
/// a user's own install usually is, since a login that runs one command reads no profile.
pub fn remote_command(path: Option<&str>, arguments: &str) -> String {
    if let Some(path) = path {
        let path =
            path.strip_prefix("~/").map_or(quoted(path), |rest| format!(r#""$HOME"/{}"#, quoted(rest)));
        return format!("exec {path} stream {arguments}");
    }
    // Outside the home directory, the same path on another host could be anyone's.
    let own = std::env::current_exe().ok().zip(std::env::home_dir().filter(|home| home != Path::new("/")));
    let own = own.and_then(|(own, home)| Some(quoted(own.parent()?.strip_prefix(home).ok()?.to_str()?)));
    let places = own.into_iter().chain([".local/bin".into(), ".cargo/bin".into()]);
    let places: String = places.map(|place| format!(r#":"$HOME"/{place}"#)).collect();
    format!(r#"exec env {LOGIN_PATH}="$PATH" PATH="$PATH"{places} vramscope stream {arguments}"#)
}

/// The guard is told of our death only if the thread that starts it lasts as long as it does.
pub fn command(target: &str, remote_command: &str) -> Command {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", GUARD, "vramscope", "-T", "-x", "-a"]);
    command.args(OPTIONS.iter().chain(&KEEP_STREAM).flat_map(|option| ["-o", option]));
    command.args(["--", target, remote_command]);
    command.env("SSH_ASKPASS_REQUIRE", "never");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let monitor = rustix::process::getpid();
    let detach = move || {
        rustix::process::setsid()?;
        rustix::process::set_parent_process_death_signal(Some(Signal::TERM))?;
        let has_parent = rustix::process::getppid() == Some(monitor);
        if has_parent { Ok(()) } else { Err(rustix::io::Errno::SRCH.into()) }
    };
    // SAFETY: between `fork` and `exec` the closure makes three system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(detach) };
    command
}

/// What it means that `ssh` ended with this code and these words on its standard error.
pub fn explain(code: Option<i32>, errors: &str, was_connected: bool) -> Lost {
    let says = |words: &str| errors.contains(words);
    // These follow the line that has the cause, when there is one.
    let is_sequel = |line: &&str| {
        ["kex_exchange_", "ssh_exchange_", "Connection closed by", "Connection reset by", "stdio forwarding"]
            .iter()
            .any(|start| line.starts_with(start))
    };
    let lines = errors.lines().rev().map(str::trim).filter(|line| !line.is_empty());
    let last = lines.clone().find(|line| !is_sequel(line)).or(lines.clone().next()).unwrap_or_default();
    let last = clip(&Text::from(last.trim_start_matches("ssh: ")), MESSAGE_WIDTH);
    let detail = if last.is_empty() { String::new() } else { format!(" ({last})") };
    let (why, retry) = match code {
        _ if was_connected => (format!("the connection was lost{detail}"), Retry::Soon),
        Some(255) if says("Host key verification failed") && says("HAS CHANGED") => {
            ("its host key has changed; run ssh to it to see how".into(), Retry::Seldom)
        }
        Some(255) if says("Host key verification failed") => {
            ("its host key is not known; run ssh to it once, and check the key".into(), Retry::Seldom)
        }
        Some(255) if says("Permission denied (") && (says("password") || says("keyboard-interactive")) => (
            "it asks for a password; set up a key with ssh-copy-id, or load yours with ssh-add".into(),
            Retry::Seldom,
        ),
        Some(255)
            if says("Permission denied (") || says("authentication failures") || says("Access denied") =>
        {
            (format!("it refuses the login{detail}"), Retry::Seldom)
        }
        Some(255) if says("_exchange_identification") && !says("open failed") && !says("ssh: ") => {
            (format!("it closed the connection before the login{detail}"), Retry::AtOnce)
        }
        Some(255) => match last.rsplit_once(": ") {
            Some((_, cause)) if last.contains("connect") => {
                (format!("it is unreachable: {cause}"), Retry::Soon)
            }
            _ => (format!("ssh failed{detail}"), Retry::Soon),
        },
        Some(2) if says("unrecognized subcommand 'stream'") => {
            ("its vramscope is too old to stream; upgrade it there".into(), Retry::Soon)
        }
        Some(127) if !says("error while loading") => (
            "vramscope was not found; install it there, or give its path with --remote-path".into(),
            Retry::Soon,
        ),
        _ => (format!("vramscope did not start there{detail}"), Retry::Soon),
    };
    Lost { why, retry }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_reaches_the_other_shell_as_one_word() {
        let line = remote_command(Some("~/it's $a; b"), "--no-peek").replacen("exec", "printf '%s|'", 1);
        let output = Command::new("sh").args(["-c", &line]).env("HOME", "/h").output().unwrap();
        assert_eq!(output.stdout, b"/h/it's $a; b|stream|--no-peek|");
    }

    #[test]
    fn a_jump_host_that_sheds_logins_is_told_from_one_that_cannot_reach_the_host() {
        let shed =
            "kex_exchange_identification: Connection closed by remote host\nConnection closed by UNKNOWN";
        assert_eq!(explain(Some(255), shed, false).retry, Retry::AtOnce);
        let beyond = format!(
            "channel 0: open failed: connect failed: No route to host\nstdio forwarding failed\n{shed}"
        );
        let lost = explain(Some(255), &beyond, false);
        assert_eq!((&*lost.why, lost.retry), ("it is unreachable: No route to host", Retry::Soon));
    }
}
