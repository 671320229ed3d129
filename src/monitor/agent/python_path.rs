//! Keeps `run` from changing what a shell command does with an unset `PYTHONPATH`.
//!
//! `run` has no other way into a Python than that variable, so `${PYTHONPATH:-src}` would no longer give `src`.
//! This looks at the command's own words, and at the shell scripts that they name.

use std::ffi::OsString;
use std::io::Read;
use std::path::Path;

const LONGEST_SCRIPT: u64 = 1 << 20;
/// What follows `${PYTHONPATH` when a default value comes next.
const DEFAULTS: [&str; 4] = [":-", ":=", "-", "="];

/// What a command does if the variable is unset.
#[derive(Debug, PartialEq, Eq)]
pub enum IfUnset {
    NothingSpecial,
    /// It sets it to this, which `run` can do for it.
    Defaults(String),
    /// Only the shell can tell.
    Unknown,
}

/// The command's words, and the shell scripts that they name.
pub fn text_of(words: &[OsString]) -> String {
    let texts: Vec<String> = words.iter().map(|word| word.to_string_lossy().into_owned()).collect();
    let program = which::which(&words[0]).ok();
    let named =
        texts.iter().flat_map(|text| text.split([' ', '\t', '\n', ';', '&', '|', '"', '\''])).map(Path::new);
    let scripts: Vec<String> = program.as_deref().into_iter().chain(named).filter_map(shell_script).collect();
    [texts, scripts].concat().join("\n")
}

fn shell_script(path: &Path) -> Option<String> {
    // Only a regular file: reading a pipe would take the command's input.
    let is_plain = path.is_file() && !path.starts_with("/dev");
    let mut file = std::fs::File::open(Some(path).filter(|_| is_plain)?).ok()?;
    let mut bytes = Vec::new();
    file.by_ref().take(128).read_to_end(&mut bytes).ok()?;
    let first = String::from_utf8_lossy(&bytes).lines().next()?.to_owned();
    let names_a_shell = first.starts_with("#!") && first.split_whitespace().any(|word| word.ends_with("sh"));
    if !names_a_shell && path.extension().is_none_or(|extension| extension != "sh") {
        return None;
    }
    file.take(LONGEST_SCRIPT).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

pub fn if_unset(text: &str) -> IfUnset {
    let lines =
        || text.lines().map(|line| line.trim_start().replace('"', "")).filter(|line| !line.starts_with('#'));
    let mut found = IfUnset::NothingSpecial;
    for line in lines() {
        for (place, opening) in line.match_indices("${PYTHONPATH") {
            let (before, after) = (&line[..place], &line[place + opening.len()..]);
            let Some(rest) = DEFAULTS.iter().find_map(|operator| after.strip_prefix(operator)) else {
                continue;
            };
            let (value, beyond) = rest.split_once('}').unwrap_or((rest, ""));
            let is_literal = value.chars().all(|letter| letter.is_alphanumeric() || "/._-:".contains(letter));
            let is_assigned =
                before.ends_with("PYTHONPATH=") || after.trim_start_matches(':').starts_with('=');
            let is_whole = beyond.chars().next().is_none_or(|next| " \t;&".contains(next));
            let default = IfUnset::Defaults(value.into());
            if value.is_empty()
                || found == default
                || before.starts_with("echo ") && !before.contains([';', '&'])
            {
                continue;
            } else if is_literal && is_assigned && is_whole && found == IfUnset::NothingSpecial {
                found = default;
            } else {
                return IfUnset::Unknown;
            }
        }
    }
    // A script that extends the variable when it is set ends up with its own entries either way.
    let has = |forms: &[&str]| {
        lines().any(|line| forms.iter().any(|form| line.replace(['{', '}'], "").contains(form)))
    };
    let tests_it = has(&["-z $PYTHONPATH", "-n $PYTHONPATH", "-v PYTHONPATH"]);
    if tests_it && !has(&[":$PYTHONPATH", "$PYTHONPATH:$", "$PYTHONPATH:/", "$PYTHONPATH:."]) {
        IfUnset::Unknown
    } else {
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_default_is_taken_over() {
        let src = || IfUnset::Defaults("src".into());
        for (text, expected) in [
            ("export PYTHONPATH=${PYTHONPATH:-src}; python a.py", src()),
            ("PYTHONPATH=\"${PYTHONPATH-src}\" python a.py", src()),
            (": \"${PYTHONPATH:=src}\"\necho ${PYTHONPATH:-unset}", src()),
            ("export PYTHONPATH=${PYTHONPATH:-$PWD/src}", IfUnset::Unknown),
            ("export PYTHONPATH=lib:${PYTHONPATH:-src}", IfUnset::Unknown),
            ("PYTHONPATH=${PYTHONPATH:-a} x\nPYTHONPATH=${PYTHONPATH:-b} y", IfUnset::Unknown),
            ("[ -z \"${PYTHONPATH}\" ] && export PYTHONPATH=src", IfUnset::Unknown),
            (
                "if [ -z $PYTHONPATH ]; then PYTHONPATH=a; else PYTHONPATH=a:$PYTHONPATH; fi",
                IfUnset::NothingSpecial,
            ),
            ("export PYTHONPATH=src:${PYTHONPATH:-}", IfUnset::NothingSpecial),
            ("export PYTHONPATH=src${PYTHONPATH:+:$PYTHONPATH}", IfUnset::NothingSpecial),
            ("# PYTHONPATH=${PYTHONPATH:-src}", IfUnset::NothingSpecial),
        ] {
            assert_eq!(if_unset(text), expected, "{text}");
        }
    }
}
