//! `dmon` and `pmon`: a line for each GPU, or each process, in every round. Most of the columns are `fields`.

use std::time::Instant;

use super::exit::{Exit, OTHER};
use super::field::OfGpu;
use super::gpu::Gpu;
use super::processes;
use super::time::local_time;
use super::value::{Cell, Gap, brief, count, text};
use crate::channel::unix_ms;
use crate::monitor::nvml::field_id::{NVML_FI_DEV_PERF_POLICY_POWER, NVML_FI_DEV_PERF_POLICY_THERMAL};
use crate::monitor::nvml::{Device, Process, ProcessUtilizationSample, ThrottleReasons};

/// The letter by which `-s` selects it, its title, its unit and its reader.
type Column<R> = (char, &'static str, &'static str, R);
pub type OfProcess = fn(&Gpu, &Process, Option<&ProcessUtilizationSample>) -> Cell;

pub const DMON: &[Column<OfGpu>] = &[
    ('p', "pwr", "W", |gpu| gpu.read("power.draw").map(brief)),
    ('p', "gtemp", "C", |gpu| gpu.read("temperature.gpu")),
    ('p', "mtemp", "C", |gpu| gpu.read("temperature.memory")),
    ('u', "sm", "%", |gpu| gpu.read("utilization.gpu")),
    ('u', "mem", "%", |gpu| gpu.read("utilization.memory")),
    ('u', "enc", "%", |gpu| gpu.read("utilization.encoder")),
    ('u', "dec", "%", |gpu| gpu.read("utilization.decoder")),
    ('u', "jpg", "%", |gpu| gpu.read("utilization.jpeg")),
    ('u', "ofa", "%", |gpu| gpu.read("utilization.ofa")),
    ('c', "mclk", "MHz", |gpu| gpu.read("clocks.mem")),
    ('c', "pclk", "MHz", |gpu| gpu.read("clocks.sm")),
    ('v', "pviol", "%", |gpu| {
        let share = slowed_share(gpu, NVML_FI_DEV_PERF_POLICY_POWER, ThrottleReasons::SW_POWER_CAP)?;
        count((share * 100.0).round() as u32)
    }),
    ('v', "tviol", "bool", |gpu| {
        let reasons = ThrottleReasons::SW_THERMAL_SLOWDOWN | ThrottleReasons::HW_THERMAL_SLOWDOWN;
        count(slowed_share(gpu, NVML_FI_DEV_PERF_POLICY_THERMAL, reasons)? > 0.0)
    }),
    ('m', "fb", "MB", |gpu| gpu.read("memory.used")),
    ('m', "bar1", "MB", |gpu| gpu.read("bar1.used")),
    ('m', "ccpm", "MB", |gpu| gpu.read("protected_memory.used")),
    ('e', "sbecc", "errs", |gpu| gpu.read("ecc.errors.corrected.volatile.total")),
    ('e', "dbecc", "errs", |gpu| gpu.read("ecc.errors.uncorrected.volatile.total")),
    ('e', "pci", "errs", |gpu| gpu.read("pcie.replays")),
    ('t', "rxpci", "MB/s", |gpu| count(gpu.traffic()[1]? / 1_024)),
    ('t', "txpci", "MB/s", |gpu| count(gpu.traffic()[0]? / 1_024)),
];

pub const PMON: &[Column<OfProcess>] = &[
    ('u', "sm", "%", |_, _, sample| percent(sample.map(|sample| sample.sm_util))),
    ('u', "mem", "%", |_, _, sample| percent(sample.map(|sample| sample.mem_util))),
    ('u', "enc", "%", |_, _, sample| percent(sample.map(|sample| sample.enc_util).filter(|&used| used > 0))),
    ('u', "dec", "%", |_, _, sample| percent(sample.map(|sample| sample.dec_util).filter(|&used| used > 0))),
    ('u', "jpg", "%", |_, _, _| Err(Gap::Unavailable)),
    ('u', "ofa", "%", |_, _, _| Err(Gap::Unavailable)),
    ('m', "fb", "MB", |_, process, _| processes::used(process)),
    // A process's share is known only when there is nothing to share.
    ('m', "ccpm", "MB", |gpu, _, _| match gpu.once(Device::protected_memory)?.used {
        0 => count(0_u32),
        _ => Err(Gap::Unavailable),
    }),
];

fn percent(value: Option<u32>) -> Cell {
    count(value.filter(|&value| value <= 100).ok_or(Gap::Unavailable)?)
}

/// The share of the time since the last round in which a limit held the GPU back. The first round has no such
/// time, and tells whether it is held back now.
fn slowed_share(gpu: &Gpu, counter: u32, reasons: ThrottleReasons) -> Result<f64, Gap> {
    let (slowed_ns, now) = (gpu.device.throttled_ns(counter)?, Instant::now());
    Ok(match gpu.session.slowed.borrow_mut().insert((gpu.device.index, counter), (now, slowed_ns)) {
        Some((then, before)) => {
            (slowed_ns.saturating_sub(before) as f64 / (now - then).as_nanos() as f64).min(1.0)
        }
        None => f64::from(gpu.device.throttle_reasons()? & reasons.bits() != 0),
    })
}

/// What `-s` and `-o` chose.
pub struct Columns<R: 'static> {
    chosen: Vec<&'static Column<R>>,
    date: bool,
    time: bool,
}

impl<R> Columns<R> {
    pub fn new(columns: &'static [Column<R>], letters: &str, options: &str) -> Result<Self, Exit> {
        let invalid = |words| Exit::theirs(OTHER, format!("{words}\nFailed to process command line \n\n"));
        let group = |wanted| columns.iter().filter(move |&&(letter, ..)| letter == wanted);
        if letters.is_empty() || letters.chars().any(|letter| group(letter).next().is_none()) {
            return Err(invalid("Failed to find any metric to display").unless_real());
        }
        if options.contains(|option| option != 'D' && option != 'T') {
            return Err(invalid("Error in parsing options"));
        }
        let first_uses =
            letters.char_indices().filter(|&(place, letter)| letters.find(letter) == Some(place));
        let chosen = first_uses.flat_map(|(_, letter)| group(letter)).collect();
        Ok(Self { chosen, date: options.contains('D'), time: options.contains('T') })
    }

    fn has(&self, group: char) -> bool {
        self.chosen.iter().any(|&&(letter, ..)| letter == group)
    }

    fn cells(&self, cell: impl Fn(&Column<R>) -> Cell) -> String {
        let shown = |column| cell(column).map_or("-".into(), |value| value.to_string());
        self.chosen.iter().map(|column| format!("{:>6} ", shown(column))).collect()
    }

    /// The start of a line: its mark, then the date and the time if they were chosen.
    fn lead(&self, mark: char, date: &str, time: &str) -> String {
        let chosen = [(self.date, date), (self.time, time)].into_iter().filter(|&(is_chosen, _)| is_chosen);
        chosen.fold(mark.into(), |lead, (_, word)| format!("{lead}{word:<12}"))
    }

    fn lead_now(&self) -> String {
        let now = unix_ms();
        self.lead(' ', &local_time(now, c"%Y%m%d"), &local_time(now, c"%H:%M:%S"))
    }

    /// The two lines of titles and units, with these words before and after the chosen columns.
    fn header(&self, before: [&str; 2], after: [&str; 2]) -> String {
        let titles = self.cells(|(_, title, ..)| text(*title));
        let units = self.cells(|(_, _, unit, _)| text(*unit));
        let first = [&self.lead('#', "Date", "Time"), before[0], &titles, after[0], "\n"].concat();
        first + &[&self.lead('#', "YYYYMMDD", "HH:MM:SS"), before[1], &units, after[1], "\n"].concat()
    }
}

pub fn dmon_header(columns: &Columns<OfGpu>) -> String {
    columns.header([" gpu ", " Idx "], ["", ""])
}

pub fn dmon(columns: &Columns<OfGpu>, gpus: &[Gpu]) -> String {
    if columns.has('t') {
        gpus.iter().for_each(Gpu::start_traffic);
    }
    let lead = columns.lead_now();
    let line =
        |gpu: &Gpu| format!("{lead}{:>4} {}\n", gpu.device.index, columns.cells(|(.., read)| read(gpu)));
    gpus.iter().map(line).collect()
}

pub fn pmon_header(columns: &Columns<OfProcess>) -> String {
    columns.header([" gpu         pid   type ", " Idx           #    C/G "], ["   command ", "   name "])
}

pub fn pmon(columns: &Columns<OfProcess>, gpus: &[Gpu], since_us: u64) -> String {
    let (lead, mut lines) = (columns.lead_now(), String::new());
    for gpu in gpus {
        let mut line = |pid: &str, kind: &str, cells: String, name: &str| {
            lines += &format!("{lead}{:>4} {pid:>10} {kind:>5} {cells}   {name:<15.15}\n", gpu.device.index);
        };
        let processes = processes::or_fail(gpu, processes::all(gpu));
        if processes.is_empty() {
            line("-", "-", columns.cells(|_| Err(Gap::Unavailable)), "-");
            continue;
        }
        let samples = columns.has('u').then(|| gpu.device.process_utilization_stats(since_us).ok());
        let samples = samples.flatten().unwrap_or_default();
        for process in &processes {
            let own = samples.iter().filter(|sample| sample.pid == process.pid);
            let latest = own.max_by_key(|sample| sample.timestamp);
            let path = processes::name(process).unwrap_or_else(|_| "-".into());
            let name = path.rsplit('/').next().unwrap_or("-");
            let cells = columns.cells(|(.., read)| read(gpu, process, latest));
            line(&process.pid.to_string(), &processes::kind(process), cells, name);
        }
    }
    lines
}
