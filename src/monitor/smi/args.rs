//! nvidia-smi's command line. It has long flags behind one dash, which clap cannot read.

use std::ffi::{OsStr, OsString};
use std::iter::Peekable;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::slice::Iter;
use std::time::Duration;

use super::csv::Query;
use super::exit::{Exit, OTHER, USAGE};
use super::field::{self, OfApp, OfGpu, Table};
use super::log::Log;
use super::monitors::{Columns, DMON, OfProcess, PMON};
use super::nvlink::Question;
use super::outline::Form;
use super::{fields, real};
use crate::monitor::text::Text;

const QUERIES: &str = "--query-gpu --query-compute-apps --query-remapped-rows --help-query-gpu \
    --help-query-compute-apps --help-query-remapped-rows -L --list-gpus -q --query";
/// Flags whose value may be the next word, which is then no subcommand.
const VALUED: &str = "-i --id -f --filename --format -d --display -l --loop -lms --loop-ms";
const SETTINGS: &str = "-pm --persistence-mode -e --ecc-config -p --reset-ecc-errors -c --compute-mode \
    -dm --driver-model -fdm --force-driver-model --gom -r --gpu-reset -vm --virt-mode \
    -lgc --lock-gpu-clocks -rgc --reset-gpu-clocks -lmc --lock-memory-clocks -rmc --reset-memory-clocks \
    -lmcd --lock-memory-clocks-deferred -rmcd --reset-memory-clocks-deferred \
    -ac --applications-clocks -rac --reset-applications-clocks -pl --power-limit -cc --cuda-clocks \
    -am --accounting-mode -caa --clear-accounted-apps --auto-boost-default --auto-boost-permission \
    -mig --multi-instance-gpu -gtt --gpu-target-temp -den --dram-encryption --set-hostname -t --toggle-led";
/// Our own flags that also suit a query. Nothing here is an action, so `--readonly` always holds.
const OURS: &str = "--no-peek --readonly";

pub enum Report {
    Help(String),
    Version,
    List,
    Table,
    Gpus(Query<OfGpu>),
    Apps(Query<OfApp>),
    Log(Log),
    Units(Log),
    Dmon(Columns<OfGpu>),
    Pmon(Columns<OfProcess>),
    Topology { with_nvlink: bool },
    Nvlink(Question),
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
        Some("dmon" | "pmon" | "topo" | "nvlink") => return Some(arguments.to_vec()),
        _ => {}
    }
    let mut may_be_value = false;
    for argument in arguments {
        let (flag, value) = divide(argument);
        // Other monitors have -p and -t too, so alone they do not say that nvidia-smi is meant.
        if among(QUERIES, &flag) || (among(SETTINGS, &flag) && !among("-p -t", &flag)) {
            return Some(arguments.to_vec());
        }
        if &*flag == "--" || !(flag.starts_with('-') || may_be_value) {
            break;
        }
        may_be_value = value.is_none() && among(VALUED, &flag);
    }
    None
}

/// The arguments without our own flags, which the real program does not know.
pub fn theirs(arguments: &[OsString]) -> Vec<OsString> {
    arguments.iter().filter(|word| !among(OURS, &word.to_string_lossy())).cloned().collect()
}

/// Whether this word of the arguments is known to change a setting. A subcommand gives flags other meanings.
pub fn is_setting(arguments: &[OsString], word: &str) -> bool {
    arguments[0].as_bytes().starts_with(b"-") && among(SETTINGS, &divide(word.as_ref()).0)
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

/// The flags that choose a report and shape it.
#[derive(Default)]
struct ReportFlags {
    /// Each flag that names a report, with its value.
    reports: Vec<(Text, String)>,
    format: Option<String>,
    display: Option<String>,
    xml: bool,
    units: bool,
    groups: Option<String>,
    options: String,
}

pub fn parse(arguments: &[OsString]) -> Result<Request, Exit> {
    let (ours, arguments) = divide_ours(arguments);
    let peeks = ours.iter().all(|flag| flag != "--no-peek");
    let mut rest = arguments.iter().peekable();
    let command =
        rest.next_if(|word| !word.as_bytes().starts_with(b"-")).map(Text::from_os).unwrap_or_default();
    let command = &*command;
    if !matches!(command, "" | "dmon" | "pmon" | "topo" | "nvlink") {
        return Err(Exit::lacking(format!("`{command}`")));
    }
    let every = matches!(command, "dmon" | "pmon").then_some(Duration::from_secs(1));
    let mut request = Request { report: Report::Table, ids: None, file: None, every, count: None, peeks };
    let mut flags = ReportFlags::default();
    while let Some(argument) = rest.next() {
        let (name, joined) = divide(argument);
        let mut flag = Flag { name: &name, joined, rest: &mut rest };
        match (command, &*name) {
            (_, "-h" | "--help") => return Ok(answer(HELP.into())),
            ("", "--help-query-gpu") => return Ok(answer(field_help(fields::GPU))),
            ("", "--help-query-compute-apps") => return Ok(answer(field_help(fields::APP))),
            ("", "--help-query-remapped-rows") => return Ok(answer(field_help(fields::REMAPPED))),
            (_, "--no-peek") => request.peeks = false,
            (_, "--readonly") => {}
            ("" | "dmon" | "pmon" | "nvlink", "-i" | "--id") => request.ids = Some(flag.text()?),
            ("" | "dmon" | "pmon", "-f" | "--filename") => request.file = Some(flag.value()?.into()),
            ("dmon" | "pmon", "-c" | "--count") => request.count = Some(flag.number()?),
            ("dmon" | "pmon", "-d" | "--delay") => request.every = Some(Duration::from_secs(flag.number()?)),
            ("dmon" | "pmon", "-s" | "--select") => flags.groups = Some(flag.text()?),
            ("dmon" | "pmon", "-o" | "--options") => flags.options = flag.text()?,
            ("", "--format") => flags.format = Some(flag.text()?),
            ("", "-d" | "--display") => flags.display = Some(flag.text()?),
            ("", "-x" | "--xml-format") => flags.xml = true,
            ("", "-u" | "--unit") => flags.units = true,
            ("", "-l" | "--loop") => {
                request.every = Some(Duration::from_secs(if flag.has_value() { flag.number()? } else { 5 }));
            }
            ("", "-lms" | "--loop-ms") => request.every = Some(Duration::from_millis(flag.number()?)),
            ("", "--query-gpu" | "--query-compute-apps" | "--query-remapped-rows") => {
                flags.reports.push((name.clone(), flag.text()?));
            }
            ("", "-L" | "--list-gpus" | "-q" | "--query" | "-a" | "--version")
            | ("topo", "-m" | "--matrix" | "-mp" | "--matrix_pci")
            | ("nvlink", "-s" | "--status" | "-e" | "--errorcounters") => {
                flags.reports.push((name.clone(), String::new()));
            }
            _ => return Err(refuse(command, &name)),
        }
    }
    request.report = flags.report(command)?;
    if matches!(request.report, Report::Units(_)) && request.ids.is_some() {
        return Err(Exit::lacking("`-i` with `-u`"));
    }
    Ok(request)
}

impl ReportFlags {
    fn report(&self, command: &str) -> Result<Report, Exit> {
        let reports: Vec<(&str, &str)> =
            self.reports.iter().map(|(flag, value)| (&**flag, &**value)).collect();
        let (format, groups) = (self.format.as_deref(), self.groups.as_deref());
        Ok(match (command, &reports[..], format) {
            ("dmon", ..) => Report::Dmon(Columns::new(DMON, groups.unwrap_or("puc"), &self.options)?),
            ("pmon", ..) => Report::Pmon(Columns::new(PMON, groups.unwrap_or("u"), &self.options)?),
            ("topo", [(flag, _)], _) => Report::Topology { with_nvlink: among("-m --matrix", flag) },
            ("nvlink", [("-s" | "--status", _)], _) => Report::Nvlink(Question::Status),
            ("nvlink", [_], _) => Report::Nvlink(Question::Errors),
            ("topo" | "nvlink", ..) => return Err(Exit::lacking(format!("`{command}` with these flags"))),
            (_, [("-q" | "--query" | "-a", _)], None) => self.log()?,
            _ if self.xml || self.units || self.display.is_some() => return Err(mismatch()),
            (_, [], None) => Report::Table,
            (_, [("--version", _)], None) => Report::Version,
            (_, [("-L" | "--list-gpus", _)], None) => Report::List,
            (_, [("--query-gpu", names)], _) => Report::Gpus(Query::new(fields::GPU, names, format)?),
            (_, [("--query-remapped-rows", names)], _) => {
                Report::Gpus(Query::new(fields::REMAPPED, names, format)?)
            }
            (_, [("--query-compute-apps", names)], _) => {
                Report::Apps(Query::new(fields::APP, names, format)?)
            }
            _ => return Err(mismatch()),
        })
    }

    fn log(&self) -> Result<Report, Exit> {
        if self.display.is_some() && (self.xml || self.units) {
            let other = if self.xml { "-x/--xml-format" } else { "-u/--unit" };
            let words = "Invalid combination of input arguments: --display/-d flags can not be combined with";
            return Err(Exit::theirs(USAGE, format!("{words} {other} flags.\n")));
        }
        let log = Log::new(if self.xml { Form::Xml } else { Form::Text }, self.display.as_deref())?;
        Ok(if self.units { Report::Units(log) } else { Report::Log(log) })
    }
}

fn mismatch() -> Exit {
    Exit::ours(USAGE, "these flags do not go together. See `vramscope smi -h`")
}

fn answer(text: String) -> Request {
    Request { report: Report::Help(text), ids: None, file: None, every: None, count: None, peeks: false }
}

/// Whether a line may be handed over is judged later, from all its words.
fn refuse(command: &str, word: &str) -> Exit {
    let line: Vec<OsString> =
        [command, word].into_iter().skip(command.is_empty().into()).map(Into::into).collect();
    let may_write = command == "nvlink" || (command.is_empty() && among(SETTINGS, word));
    if may_write || (word.starts_with('-') && real::doubtful(&line).is_none()) {
        Exit::lacking(format!("`{}`", [command, word].join(" ").trim_start()))
    } else {
        let words = format!("ERROR: Option {word} is not recognized. Please run 'nvidia-smi -h'.\n\n");
        Exit::theirs(OTHER, words)
    }
}

const HELP: &str = "\
vramscope's stand-in for nvidia-smi. It reads GPUs, and never changes their settings.

Usage: vramscope smi [REPORT] [OPTIONS]     or nvidia-smi, through a link of that name

Reports:
  (none)                        The table of GPUs and processes
  -L, --list-gpus               One line for each GPU and MIG instance
  --query-gpu=FIELDS            Values for each GPU; --help-query-gpu lists the fields
  --query-compute-apps=FIELDS   Values for each process; --help-query-compute-apps lists the fields
  --query-remapped-rows=FIELDS  The same for memory repairs; --help-query-remapped-rows lists the fields
  -q [-x]                       All that is known of each GPU, as text or as XML
  -q -d SECTIONS                Any of MEMORY,UTILIZATION,ECC,TEMPERATURE,POWER,CLOCK,COMPUTE,PIDS,PERFORMANCE,
                                SUPPORTED_CLOCKS,PAGE_RETIREMENT,ACCOUNTING,ENCODER_STATS,FBC_STATS,ROW_REMAPPER,
                                SUPPORTED_GPU_TARGET_TEMP,GSP_FIRMWARE_VERSION,POWER_SMOOTHING,POWER_PROFILES
  -q -u [-x]                    The versions, and the S-class units
  dmon [-s pucvmet] [-o DT]     A line for each GPU, every second
  pmon [-s um] [-o DT]          A line for each process, every second
  topo -m, topo -mp             The paths between GPUs and network cards, with or without NVLink
  nvlink -s, nvlink -e          The speed or the errors of each NVLink
  --version                     The versions of the driver and of CUDA

Options:
  -i, --id=GPUS                 Indices, UUIDs, bus ids or serial numbers, with commas between
  --format=csv[,noheader][,nounits]
  -l, --loop[=SECONDS]          Repeat until Ctrl-C [default: 5]
  -lms, --loop-ms=MILLISECONDS  The same, in milliseconds
  -f, --filename=FILE           Write to this file
  -c COUNT, -d SECONDS          For dmon and pmon: how many rounds, and how far apart
  --no-peek                     Do not read the memory of jobs that are not attached

Any other line that only reads is handed to the real nvidia-smi, if there is one on PATH.
";

/// Scripts find the names on the lines that begin with a quote, as they do in nvidia-smi's list.
fn field_help<R>(fields: &'static Table<R>) -> String {
    let mut text = String::from("The fields, to be given with commas between and no spaces:\n\n");
    for field in field::listed(fields) {
        let names: Vec<String> = field.names().map(|name| format!("\"{name}\"")).collect();
        text += &format!("{}\n{}\n\n", names.join(" or "), field.help);
    }
    text
}
