//! Masks passwords, tokens and keys in command lines, before they reach a recording or a report.
//!
//! The rules are written once, in the agent's `oom/secrets.py`, which describes their format.

use std::sync::LazyLock;

use regex_lite::Regex;

const SOURCE: &str = include_str!("../../assets/python/vramscope/oom/secrets.py");

static RULES: LazyLock<Vec<Regex>> = LazyLock::new(|| {
    let table = SOURCE.split("_TABLE = r\"\"\"\n").nth(1).and_then(|rest| rest.split("\n\"\"\"").next());
    let (parts, rules): (Vec<_>, Vec<_>) =
        table.unwrap_or_default().lines().partition(|line| line.starts_with('<'));
    let expand = |rule: &str| {
        let parts = parts.iter().filter_map(|line| line.split_once(" = "));
        parts.fold(rule.to_owned(), |rule, (part, pattern)| rule.replace(part, pattern))
    };
    rules.into_iter().map(|rule| Regex::new(&expand(rule)).expect("the table is tested")).collect()
});

pub fn mask(text: &str) -> String {
    RULES.iter().fold(text.to_owned(), |text, rule| rule.replace_all(&text, "${1}***${2}").into_owned())
}

/// The arguments are separated as in `/proc/PID/cmdline`, and come back joined by spaces.
pub fn mask_command(arguments: &str) -> String {
    mask(arguments).replace('\0', " ").trim_end().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commands_are_masked_as_the_agent_masks_them() {
        let cases: Vec<(Vec<String>, String)> =
            serde_json::from_str(include_str!("../../tests/data/secrets.json")).unwrap();
        assert!(!cases.is_empty());
        for (arguments, masked) in cases {
            assert_eq!(mask_command(&arguments.join("\0")), masked);
        }
    }
}
