//! Words with commands in them, kept apart until they are printed.
//!
//! A command about another host's process must run there: pasted here, it would act on whatever has that PID.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize, Serializer};

use crate::monitor::text::Text;

/// Joins words and commands: `advice!["End it with ", Vramscope.run("kill", &[7]), "."]`.
macro_rules! advice {
    ($($part:expr),+ $(,)?) => { [$(Advice::from($part)),+].into_iter().collect::<Advice>() };
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Advice {
    parts: Vec<Part>,
    /// Where its commands must run. `None` is here.
    #[serde(skip)]
    host: Option<Ssh>,
}

/// How to run a command on another host.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Ssh {
    pub target: Text,
    /// The path of vramscope there, if a login would not find it.
    pub program: Option<Text>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
enum Part {
    Words(Text),
    /// With its arguments.
    Command(Program, Text),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Program {
    Vramscope,
    SudoVramscope,
    Kill,
}

impl Program {
    /// A command for the host that the advice is about, with these PIDs as its last arguments.
    pub fn run(self, arguments: &str, pids: &[u32]) -> Advice {
        let arguments = pids.iter().fold(arguments.to_owned(), |words, pid| format!("{words} {pid}"));
        Advice { parts: vec![Part::Command(self, arguments.into())], host: None }
    }
}

/// One word for a shell.
pub fn quoted(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// The same, with no quotes where all is letters, digits and these `marks`.
fn quoted_if_needed(words: &str, marks: &str) -> String {
    let is_plain = words.chars().all(|letter| letter.is_ascii_alphanumeric() || marks.contains(letter));
    if is_plain { words.into() } else { quoted(words) }
}

impl Advice {
    pub fn on(self, host: Option<Ssh>) -> Self {
        Self { host, ..self }
    }

    /// For JSON, which has commands as their own host would write them.
    pub fn serialize_text<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.clone().on(None))
    }
}

impl<T: Into<Text>> From<T> for Advice {
    fn from(words: T) -> Self {
        Self { parts: vec![Part::Words(words.into())], host: None }
    }
}

impl FromIterator<Advice> for Advice {
    fn from_iter<I: IntoIterator<Item = Advice>>(pieces: I) -> Self {
        Self { parts: pieces.into_iter().flat_map(|piece| piece.parts).collect(), host: None }
    }
}

impl Display for Advice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let path = self.host.as_ref().and_then(|host| Some(quoted_if_needed(host.program.as_ref()?, "-_./")));
        let line = |program: &Program, arguments: &Text| match (program, path.as_deref()) {
            (Program::Kill, _) => format!("kill {arguments}"),
            (Program::Vramscope, path) => format!("{} {arguments}", path.unwrap_or("vramscope")),
            // sudo has a PATH of its own.
            (Program::SudoVramscope, path) => {
                format!("sudo {} {arguments}", path.unwrap_or("$(command -v vramscope)"))
            }
        };
        self.parts.iter().try_for_each(|part| match (part, &self.host) {
            (Part::Words(words), _) => f.write_str(words),
            (Part::Command(program, arguments), None) => write!(f, "`{}`", line(program, arguments)),
            (Part::Command(program, arguments), Some(Ssh { target, .. })) => {
                write!(f, "`ssh -t {target} {}`", quoted_if_needed(&line(program, arguments), "-_./ "))
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_commands_go_to_the_host_and_its_shell_expands_them() {
        let on = |program: Option<&str>, advice: Advice| {
            advice.on(Some(Ssh { target: "a".into(), program: program.map(Into::into) })).to_string()
        };
        let resume = advice!["It runs `kill 1`: ", Program::Kill.run("-CONT", &[7, 8])];
        assert_eq!(on(Some("/opt/v"), resume), "It runs `kill 1`: `ssh -t a kill -CONT 7 8`");
        let sudo = Program::SudoVramscope.run("attach", &[7]);
        assert_eq!(on(None, sudo.clone()), "`ssh -t a 'sudo $(command -v vramscope) attach 7'`");
        assert_eq!(on(Some("/opt/v"), sudo), "`ssh -t a sudo /opt/v attach 7`");
        assert_eq!(on(Some("/a b;"), Program::Vramscope.run("oom", &[])), r"`ssh -t a ''\''/a b;'\'' oom'`");
    }
}
