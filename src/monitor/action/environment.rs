//! A process's environment for the screen, with whatever looks like a secret masked.
//! It is read on request, and never enters a sample or a recording.

use super::Outcome;
use super::jobs::Jobs;
use super::refusal::{Refusal, Refused};
use crate::monitor::source::local;
use crate::monitor::text::Text;

const MASK: &str = "********";
const SECRET_NAMES: [&str; 12] = [
    "TOKEN",
    "SECRET",
    "PASSWORD",
    "PASSWD",
    "PASSPHRASE",
    "CREDENTIAL",
    "AUTHORIZATION",
    "PRIVATE",
    "COOKIE",
    "WEBHOOK",
    "SIGNATURE",
    "BEARER",
];
/// These count only at the end of a word: KEYBOARD is no key.
const SECRET_ENDS: [&str; 8] = ["KEY", "KEYS", "PASS", "AUTH", "PAT", "DSN", "JWT", "SIG"];
const SECRET_STARTS: [&str; 9] =
    ["hf_", "sk-", "ghp_", "github_pat_", "glpat-", "xox", "AKIA", "eyJ", "-----BEGIN"];

/// The variables that the first of the jobs had at its start.
pub(super) fn read(jobs: &Jobs) -> Result<Outcome, Refused> {
    let pid = *jobs.pids()?.first().ok_or(Refusal::NoSuchProcess)?;
    let variables =
        jobs.look.model.sample.process(pid).and_then(|process| local::environment(process.identity()));
    let variables = variables.ok_or(Refusal::Exited.of(pid))?;
    let variables = variables.map_err(|error| Refusal::NoEnvironment(error.to_string().into()).of(pid))?;
    let line = |(name, value): (&Text, &Text)| {
        format!("{name}={}", if is_secret(name, value) { MASK } else { value })
    };
    Ok(Outcome::Environment(pid, variables.iter().map(line).map(Text::from).collect()))
}

fn names_a_secret(text: &str) -> bool {
    let text = text.to_uppercase().replace("TOKENIZER", "");
    let mut words = text.split(|c: char| !c.is_ascii_alphanumeric());
    SECRET_NAMES.iter().any(|part| text.contains(part))
        || words.any(|word| word == "PWD" || SECRET_ENDS.iter().any(|end| word.ends_with(end)))
}

fn is_secret(name: &str, value: &str) -> bool {
    let has_login =
        value.split("://").skip(1).any(|rest| rest.split('/').next().is_some_and(|host| host.contains('@')));
    let has_prefix = value
        .split([' ', '=', ':', '"', ','])
        .any(|word| SECRET_STARTS.iter().any(|start| word.starts_with(start)));
    // A value with words in it may be a command line, a header or a connection string.
    let spells_one_out = value.contains([' ', '=', '"']) && names_a_secret(value);
    let looks_random = value.split(|c: char| !c.is_ascii_alphanumeric()).any(|word| {
        word.len() >= 32
            && word.contains(|c: char| c.is_ascii_digit())
            && word.contains(|c: char| c.is_ascii_alphabetic())
    });
    (name != "PWD" && names_a_secret(name))
        || has_login
        || has_prefix
        || spells_one_out
        || (looks_random && !value.starts_with('/'))
}

#[cfg(test)]
mod tests {
    use super::is_secret;

    #[test]
    fn secrets_are_known_by_name_or_by_shape() {
        let secret = "HF_TOKEN=x WANDB_API_KEY=x db_password=x MYSQL_PWD=x SSHPASS=x MINIO_ACCESSKEY=x HEADERS=Authorization=x \
                      C={\"password\":1} D=Server=a;Pwd=b A=hf_abc DB=postgres://me:pw@host/db \
                      URL=https://host/?sig=1 B=0123456789abcdef0123456789abcdef01234567";
        let plain = "PATH=/usr/bin PWD=/home/me TOKENIZERS_PARALLELISM=false KEYBOARD=us MASTER_ADDR=tcp://node7:29500 \
                     CUDA_VISIBLE_DEVICES=GPU-11111111-2222-3333-4444-555555555555";
        for (variables, expected) in [(secret, true), (plain, false)] {
            for (name, value) in variables.split_whitespace().filter_map(|pair| pair.split_once('=')) {
                assert_eq!(is_secret(name, value), expected, "{name}");
            }
        }
    }
}
