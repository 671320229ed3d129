//! nvidia-smi's command line. It has long flags behind one dash, which clap cannot read.

use std::ffi::{OsStr, OsString};
use std::iter::Peekable;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::slice::Iter;
use std::time::Duration;

use super::csv::Query;
use super::exit::{Exit, OTHER, USAGE};
use super::sections::{self, Section};
use super::{fields, help, monitors};
use crate::monitor::text::Text;

const QUERIES: &str =
    "--query-gpu --query-compute-apps --help-query-gpu --help-query-compute-apps -L --list-gpus -q --query";
/// Flags whose value may be the next word, which is then no subcommand.
const VALUED: &str = "-i --id -f --filename --format -d --display -l --loop -lms --loop-ms";
const SETTINGS: &str = "-pm --persistence-mode -e --ecc-config -p --reset-ecc-errors -c --compute-mode \
    -dm --driver-model -fdm --force-driver-model --gom -r --gpu-reset -vm --virt-mode \
    -lgc --lock-gpu-clocks -rgc --reset-gpu-clocks -lmc --lock-memory-clocks -rmc --reset-memory-clocks \
    -lmcd --lock-memory-clocks-deferred -rmcd --reset-memory-clocks-deferred \
    -ac --applications-clocks -rac --reset-applications-clocks -pl --power-limit -cc --cuda-clocks \
    -am --accounting-mode -caa --clear-accounted-apps --auto-boost-default --auto-boost-permission \
    -mig --multi-instance-gpu -gtt --gpu-target-temp -den --dram-encryption --set-hostname";
const LACKING: &str = "-x --xml-format --dtd -u --unit -B --list-excluded-gpus --debug -o --options \
    --query-supported-clocks --query-accounted-apps --query-retired-pages --query-remapped-rows \
    --help-query-supported-clocks --help-query-accounted-apps --help-query-retired-pages \
    --help-query-remapped-rows --gpm-metrics --gpm-options --get-hostname";
/// Our own flags that also suit a query. Nothing here is an action, so `--readonly` always holds.
const OURS: &str = "--no-peek --readonly";

pub enum Report {
    Help(String),
    Version,
    List,
    Table,
    Gpus(Query<fields::OfGpu>),
    Apps(Query<fields::OfApp>),
    Sections(Vec<Section>),
    Dmon(String),
    Pmon(String),
}

pub struct Request {
    pub report: Report,
    /// The GPUs as the user named them; all of them if there is none.
    pub ids: Option<String>,
    pub file: Option<PathBuf>,
    /// The time between rounds, if there is more than one.
    pub every: Option<Duration>,
    pub count: Option<u64>,
    pub peeks: bool,
}

fn among(flags: &str, flag: &str) -> bool {
    flags.split(' ').any(|known| known == flag)
}

/// The arguments, if the command line is nvidia-smi's and not ours.
pub fn claim(command_line: &[OsString]) -> Option<Vec<OsString>> {
    let (program, arguments) = command_line.split_first()?;
    if Path::new(program).file_name().is_some_and(|name| name == "nvidia-smi") {
        return Some(arguments.to_vec());
    }
    let (ours, rest) = divide_ours(arguments);
    match rest.first()?.to_str() {
        Some("smi") => return Some([ours, &rest[1..]].concat()),
        Some("dmon" | "pmon") => return Some(arguments.to_vec()),
        _ => {}
    }
    let mut may_be_value = false;
    for argument in arguments {
        let (flag, value) = divide(argument);
        // Monitors use -p to filter by PID, so alone it does not say that nvidia-smi is meant.
        if among(QUERIES, &flag) || (among(SETTINGS, &flag) && &*flag != "-p") {
            return Some(arguments.to_vec());
        }
        if &*flag == "--" || !(flag.starts_with('-') || may_be_value) {
            break;
        }
        may_be_value = value.is_none() && among(VALUED, &flag);
    }
    None
}

/// Divides our own flags at the start from the rest.
fn divide_ours(arguments: &[OsString]) -> (&[OsString], &[OsString]) {
    arguments.split_at(arguments.iter().take_while(|word| among(OURS, &word.to_string_lossy())).count())
}

/// Divides `--flag=value`.
fn divide(argument: &OsStr) -> (Text, Option<&OsStr>) {
    let mut parts = argument.as_bytes().splitn(2, |&byte| byte == b'=');
    (Text::from_bytes(parts.next().unwrap_or_default()), parts.next().map(OsStr::from_bytes))
}

/// A flag, and the words from which its value may come.
struct Flag<'a, 'b> {
    name: &'b str,
    joined: Option<&'a OsStr>,
    rest: &'b mut Peekable<Iter<'a, OsString>>,
}

impl<'a> Flag<'a, '_> {
    fn has_value(&mut self) -> bool {
        self.joined.is_some() || self.rest.peek().is_some_and(|next| !next.as_bytes().starts_with(b"-"))
    }

    fn value(&mut self) -> Result<&'a OsStr, Exit> {
        let value = self.joined.or_else(|| self.rest.next().map(OsString::as_os_str));
        value.ok_or_else(|| Exit::ours(USAGE, format!("{} needs a value", self.name)))
    }

    fn text(&mut self) -> Result<String, Exit> {
        Ok(Text::from_bytes(self.value()?.as_bytes()).to_string())
    }

    fn number(&mut self) -> Result<u64, Exit> {
        let number = self.text()?.parse::<u32>().ok().filter(|&number| number > 0).map(u64::from);
        number.ok_or_else(|| Exit::ours(USAGE, format!("{} needs a whole number above 0", self.name)))
    }
}

pub fn parse(arguments: &[OsString]) -> Result<Request, Exit> {
    let (ours, arguments) = divide_ours(arguments);
    let peeks = ours.iter().all(|flag| flag != "--no-peek");
    let mut rest = arguments.iter().peekable();
    let monitor = rest.next_if(|word| *word == "dmon" || *word == "pmon");
    let every = monitor.map(|_| Duration::from_secs(1));
    let mut request = Request { report: Report::Table, ids: None, file: None, every, count: None, peeks };
    let (mut chosen, mut format, mut display, mut groups) = (Vec::new(), None, None, None);
    while let Some(argument) = rest.next() {
        let (name, joined) = divide(argument);
        let mut flag = Flag { name: &name, joined, rest: &mut rest };
        match (&*name, monitor.is_some()) {
            ("-h" | "--help", _) => return Ok(answer(help::USAGE.into())),
            ("--help-query-gpu", false) => return Ok(answer(help::of(fields::GPU))),
            ("--help-query-compute-apps", false) => return Ok(answer(help::of(fields::APP))),
            ("--no-peek", _) => request.peeks = false,
            ("--readonly", _) => {}
            ("-i" | "--id", _) => request.ids = Some(flag.text()?),
            ("-f" | "--filename", _) => request.file = Some(flag.value()?.into()),
            ("-c" | "--count", true) => request.count = Some(flag.number()?),
            ("-d" | "--delay", true) => request.every = Some(Duration::from_secs(flag.number()?)),
            ("-s" | "--select", true) => groups = Some(flag.text()?),
            ("--format", true) => return Err(Exit::lacking("--format with dmon or pmon")),
            ("--format", false) => format = Some(flag.text()?),
            ("-d" | "--display", false) => display = Some(flag.text()?),
            ("-l" | "--loop", false) => {
                request.every = Some(Duration::from_secs(if flag.has_value() { flag.number()? } else { 5 }));
            }
            ("-lms" | "--loop-ms", false) => request.every = Some(Duration::from_millis(flag.number()?)),
            ("--query-gpu" | "--query-compute-apps", false) => chosen.push((name.clone(), flag.text()?)),
            ("-L" | "--list-gpus" | "-q" | "--query" | "--version", false) => {
                chosen.push((name.clone(), String::new()));
            }
            _ => return Err(refuse(&name)),
        }
    }
    let chosen: Vec<(&str, &str)> = chosen.iter().map(|(flag, value)| (&**flag, &**value)).collect();
    request.report = match (monitor, &chosen[..], format.as_deref(), display) {
        (Some(name), ..) if name == "dmon" => Report::Dmon(monitors::dmon_groups(groups)?),
        (Some(_), ..) => Report::Pmon(monitors::pmon_groups(groups)?),
        (_, [], None, None) => Report::Table,
        (_, [("--version", _)], None, None) => Report::Version,
        (_, [("-L" | "--list-gpus", _)], None, None) => Report::List,
        (_, [("-q" | "--query", _)], None, display) => Report::Sections(sections::parse(display)?),
        (_, [("--query-gpu", names)], format, None) => Report::Gpus(Query::new(fields::GPU, names, format)?),
        (_, [("--query-compute-apps", names)], format, None) => {
            Report::Apps(Query::new(fields::APP, names, format)?)
        }
        _ => return Err(Exit::ours(USAGE, "these flags do not go together. See `vramscope smi -h`")),
    };
    Ok(request)
}

fn answer(text: String) -> Request {
    Request { report: Report::Help(text), ids: None, file: None, every: None, count: None, peeks: false }
}

fn refuse(word: &str) -> Exit {
    if among(SETTINGS, word) {
        Exit::setting(word)
    } else if among(LACKING, word) || !word.starts_with('-') {
        Exit::lacking(format!("`{word}`"))
    } else {
        let words = format!("ERROR: Option {word} is not recognized. Please run 'nvidia-smi -h'.\n\n");
        Exit::theirs(OTHER, words)
    }
}
