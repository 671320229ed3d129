//! Words with commands in them, kept apart until they are printed.
//!
//! A command about another host's process must run there: pasted here, it would act on whatever has that PID.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize, Serializer};

use crate::monitor::text::Text;

/// Joins words and commands: `advice!["End it with ", command("vramscope kill", &[7]), "."]`.
macro_rules! advice {
    ($($part:expr),+ $(,)?) => { [$(Advice::from($part)),+].into_iter().collect::<Advice>() };
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Advice {
    parts: Vec<Part>,
    /// Where its commands must run, as `ssh` names it. `None` is here.
    #[serde(skip)]
    host: Option<Text>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Part {
    Words(Text),
    Command(Text),
}

/// A command for the host that the advice is about, with these PIDs as its last arguments.
pub fn command(start: &str, pids: &[u32]) -> Advice {
    let line = pids.iter().fold(start.to_owned(), |line, pid| format!("{line} {pid}"));
    Advice { parts: vec![Part::Command(line.into())], host: None }
}

/// One word for a shell.
pub fn quoted(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

impl Advice {
    pub fn on(self, host: Option<&Text>) -> Self {
        Self { host: host.cloned(), ..self }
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
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || " -".contains(letter);
        self.parts.iter().try_for_each(|part| match (part, &self.host) {
            (Part::Words(words), _) => write!(f, "{words}"),
            (Part::Command(line), None) => write!(f, "`{line}`"),
            (Part::Command(line), Some(host)) if line.chars().all(is_plain) => {
                write!(f, "`ssh -t {host} {line}`")
            }
            (Part::Command(line), Some(host)) => write!(f, "`ssh -t {host} {}`", quoted(line)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_commands_go_to_the_host_and_its_shell_expands_them() {
        let advice = advice![
            "It runs `kill 1`: ",
            command("kill -CONT", &[7, 8]),
            command("sudo $(command -v vramscope) attach", &[7]),
        ];
        assert_eq!(
            advice.on(Some(&"a".into())).to_string(),
            "It runs `kill 1`: `ssh -t a kill -CONT 7 8``ssh -t a 'sudo $(command -v vramscope) attach 7'`"
        );
    }
}
