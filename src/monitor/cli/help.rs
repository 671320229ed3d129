//! What `--help` and the man page add to the arguments: groups of commands, examples, and each command's own flags.
//!
//! The shared flags parse anywhere on a line, so that an alias may hold one. A command lists those that affect it.

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Arg, CommandFactory, Parser};

use super::args::Arguments;

struct Entry {
    name: &'static str,
    /// Of `Options`, by the names of its fields.
    shared: &'static [&'static str],
    /// What `--timeout` waits for, if it takes that flag.
    timeout: Option<&'static str>,
    example: &'static str,
}

const DRIVER: Option<&str> = Some("the driver to start [default: 4]");
const DRIVER_OR_HOST: Option<&str> =
    Some("the driver to start [default: 4], or a host to answer [default: 10]");
const JOB: Option<&str> = Some("a job to answer [default: 5]");
const SLOW_JOB: Option<&str> = Some("a job to answer [default: 30]");
const ACTION: &[&str] = &["json", "readonly"];

#[rustfmt::skip]
const GROUPS: &[(&str, &[Entry])] = &[
    ("Find out what is wrong", &[
        entry("doctor", &["json", "interval", "no_peek", "idle", "hosts", "remote_path"], DRIVER_OR_HOST, "doctor --gpu 0"),
        entry("holders", &["json", "readonly", "demo"], SLOW_JOB, "holders 4120 --growth 30"),
        entry("peak", &["json", "ascii", "readonly", "demo", "hosts", "remote_path"], SLOW_JOB, "peak 4120 --batch 64 --output new.json"),
        entry("diff", &["json", "ascii"], None, "diff old.json new.json"),
        entry("oom", &["json"], None, "oom 4120"),
    ]),
    ("Get memory back", &[
        entry("empty-cache", ACTION, JOB, "empty-cache 4120"),
        entry("tidy", ACTION, SLOW_JOB, "tidy 4120 --dry-run"),
        entry("clean", &["json", "readonly", "idle", "hosts", "remote_path"], DRIVER_OR_HOST, "clean --dry-run"),
        entry("kill", ACTION, DRIVER, "kill 4120 --grace 30"),
    ]),
    ("Start and attach jobs", &[
        entry("run", &[], None, "run -- python train.py"),
        entry("attach", ACTION, JOB, "attach 4120"),
        entry("hook", ACTION, None, "hook install --python .venv/bin/python"),
        entry("python-path", &[], None, "python-path"),
        entry("pick", &["json", "interval", "hosts", "remote_path"], DRIVER_OR_HOST, "pick 2 --min-free 20G --wait"),
    ]),
    ("Keep watch", &[
        entry("record", &["interval", "no_peek", "idle"], DRIVER, "record night.jsonl.gz --interval 10"),
        entry("replay", &["json", "ascii", "interval"], None, "replay night.jsonl.gz --peaks"),
        entry("serve", &["interval", "no_peek", "idle"], Some("the driver to start [default: for ever]"), "serve --listen 127.0.0.1:9836"),
        entry("epilog", &["interval"], Some("a fault to pass [default: 15]"), "epilog"),
    ]),
    ("Set up a shell", &[
        entry("completions", &[], None, "completions bash"),
        entry("man", &[], None, "man"),
    ]),
];

const fn entry(
    name: &'static str,
    shared: &'static [&'static str],
    timeout: Option<&'static str>,
    example: &'static str,
) -> Entry {
    Entry { name, shared, timeout, example }
}

/// Exits with help or a usage error. A line that parses does not pay for either.
pub fn parse() -> Arguments {
    Arguments::try_parse()
        .unwrap_or_else(|plain| helpful(command().try_get_matches().err().unwrap_or(plain)).exit())
}

fn helpful(mut error: clap::Error) -> clap::Error {
    let is_demo = error.get(ContextKind::InvalidSubcommand).is_some_and(|word| word.to_string() == "demo");
    // clap's tip is to pass the unknown flag as a value, after `--`, which is never what was meant.
    if is_demo || error.kind() == ErrorKind::UnknownArgument {
        let tips = Vec::from_iter(is_demo.then(|| "the demo is a flag: vramscope --demo".into()));
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(tips));
    }
    error
}

pub fn command() -> clap::Command {
    let mut top = Arguments::command();
    let shared: Vec<Arg> = top.get_arguments().filter(|flag| flag.is_global_set()).cloned().collect();
    for entry in GROUPS.iter().flat_map(|(_, entries)| *entries) {
        // A command's own flag takes the place of the shared one.
        let flags = shared.iter().cloned().map(|flag| match (flag.get_id().as_str(), entry.timeout) {
            ("timeout", Some(awaited)) => flag.help(format!("How long to wait for {awaited}")),
            (id, _) => {
                let is_taken = entry.shared.contains(&id);
                flag.hide(!is_taken)
            }
        });
        let example = format!("Example: vramscope {}", entry.example);
        top = top.mut_subcommand(entry.name, |command| {
            command.args(flags.map(|flag| flag.display_order(100))).after_help(example)
        });
    }
    let groups = grouped(&top);
    top.help_template(format!(
        "{{about}}\n\n{{usage-heading}} {{usage}}\n\n{groups}Options:\n{{options}}{{after-help}}"
    ))
}

fn grouped(top: &clap::Command) -> String {
    let mut text = String::from("With no command it shows the screen.\n\n");
    for (title, entries) in GROUPS {
        text += &format!("{title}:\n");
        for Entry { name, .. } in *entries {
            let about = top.find_subcommand(name).and_then(clap::Command::get_about).map(ToString::to_string);
            text += &format!("  {name:13}{}\n", about.unwrap_or_default());
        }
        text += "\n";
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    fn help_of(name: &str) -> String {
        command().try_get_matches_from(["vramscope", name, "--help"]).unwrap_err().to_string()
    }

    #[test]
    fn every_command_is_in_a_group_and_its_example_parses() {
        let top = command().render_help().to_string();
        assert!(top.lines().take_while(|&line| line != "Options:").all(|line| line.len() <= 80), "{top}");
        for each in Arguments::command().get_subcommands().filter(|each| !each.is_hide_set()) {
            let (name, help) = (each.get_name(), help_of(each.get_name()));
            assert!(top.contains(&format!("\n  {name} ")), "{name}");
            let example = help.split_once("Example: ").unwrap().1;
            assert_eq!(example.split_whitespace().nth(1), Some(name));
            Arguments::try_parse_from(example.split_whitespace()).unwrap();
        }
    }

    #[test]
    fn a_slip_gets_no_misleading_tip() {
        let said =
            |line: &str| helpful(command().try_get_matches_from(line.split(' ')).unwrap_err()).to_string();
        assert!(!said("vramscope empty-cache 1 --yes").contains("tip"));
        assert!(said("vramscope demo").contains("vramscope --demo"));
        assert!(said("vramscope holders 1 --grwth 5").contains("--growth"));
        assert!(said("vramscope peak 1 --batch 0").contains("1 or more"));
    }

    #[test]
    fn a_command_lists_only_the_flags_that_it_takes() {
        let flags = |name| {
            Vec::from_iter(
                help_of(name)
                    .lines()
                    .filter_map(|line| line.trim().strip_prefix("--")?.split(' ').next().map(str::to_owned)),
            )
        };
        assert_eq!(flags("man"), [""; 0]);
        assert_eq!(flags("diff"), ["expand", "ascii", "json"]);
        assert_eq!(flags("attach"), ["share", "share-wait", "json", "readonly", "timeout"]);
        assert!(flags("replay").contains(&"interval".into()));
        assert!(help_of("holders").contains("[default: 30]") && help_of("clean").contains("--hosts"));
    }
}
