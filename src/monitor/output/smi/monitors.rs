//! `dmon` and `pmon`: a line for each GPU, or each process, in every round. Most of the columns are `fields`.

use super::exit::Exit;
use super::fields::OfGpu;
use super::gpu::Gpu;
use super::processes;
use super::value::{Cell, Gap, Value, brief, count, text};
use crate::monitor::nvml::{PcieUtilCounter, Process, ProcessUtilizationSample};

/// The letter by which `-s` selects it, its title, its unit and its reader.
type Column<R> = (char, &'static str, &'static str, R);
type OfProcess = fn(&Gpu, &Process, Option<&ProcessUtilizationSample>) -> Cell;

const DMON: &[Column<OfGpu>] = &[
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
    ('m', "fb", "MB", |gpu| gpu.read("memory.used")),
    ('m', "bar1", "MB", |gpu| Ok(Value::Size(gpu.bar1()?.used))),
    ('m', "ccpm", "MB", |gpu| gpu.read("protected_memory.used")),
    ('e', "sbecc", "errs", |gpu| gpu.read("ecc.errors.corrected.volatile.total")),
    ('e', "dbecc", "errs", |gpu| gpu.read("ecc.errors.uncorrected.volatile.total")),
    ('e', "pci", "errs", |gpu| count(gpu.device.pcie_replay_counter()?)),
    ('t', "rxpci", "MB/s", |gpu| count(gpu.device.pcie_throughput(PcieUtilCounter::Receive)? / 1_024)),
    ('t', "txpci", "MB/s", |gpu| count(gpu.device.pcie_throughput(PcieUtilCounter::Send)? / 1_024)),
];

const PMON: &[Column<OfProcess>] = &[
    ('u', "sm", "%", |_, _, sample| percent(sample.map(|sample| sample.sm_util))),
    ('u', "mem", "%", |_, _, sample| percent(sample.map(|sample| sample.mem_util))),
    ('u', "enc", "%", |_, _, sample| percent(sample.map(|sample| sample.enc_util).filter(|&used| used > 0))),
    ('u', "dec", "%", |_, _, sample| percent(sample.map(|sample| sample.dec_util).filter(|&used| used > 0))),
    ('u', "jpg", "%", |_, _, _| Err(Gap::Unavailable)),
    ('u', "ofa", "%", |_, _, _| Err(Gap::Unavailable)),
    ('m', "fb", "MB", |_, process, _| processes::used(process)),
    // A process's share is known only when there is nothing to share.
    ('m', "ccpm", "MB", |gpu, _, _| match gpu.protected_memory()?.used.0 {
        0 => count(0_u32),
        _ => Err(Gap::Unavailable),
    }),
];

fn percent(value: Option<u32>) -> Cell {
    count(value.filter(|&value| value <= 100).ok_or(Gap::Unavailable)?)
}

pub fn dmon_groups(groups: Option<String>) -> Result<String, Exit> {
    check(DMON, groups.unwrap_or_else(|| "puc".into()))
}

pub fn pmon_groups(groups: Option<String>) -> Result<String, Exit> {
    check(PMON, groups.unwrap_or_else(|| "u".into()))
}

fn check<R>(columns: &[Column<R>], groups: String) -> Result<String, Exit> {
    match groups.chars().find(|&group| columns.iter().all(|&(letter, ..)| letter != group)) {
        Some(group) => Err(Exit::lacking(format!("`-s {group}`"))),
        None => Ok(groups),
    }
}

fn cells<R>(columns: &[Column<R>], groups: &str, cell: impl Fn(&Column<R>) -> Cell) -> String {
    let chosen =
        groups.chars().flat_map(|group| columns.iter().filter(move |&&(letter, ..)| letter == group));
    chosen
        .map(|column| format!("{:>6} ", cell(column).map_or("-".into(), |value| value.to_string())))
        .collect()
}

fn titles<R>(columns: &[Column<R>], groups: &str) -> (String, String) {
    (
        cells(columns, groups, |(_, title, ..)| text(*title)),
        cells(columns, groups, |(_, _, unit, _)| text(*unit)),
    )
}

pub fn dmon_header(groups: &str) -> String {
    let (titles, units) = titles(DMON, groups);
    format!("# gpu {titles}\n# Idx {units}\n")
}

pub fn dmon(groups: &str, gpus: &[Gpu]) -> String {
    let line =
        |gpu: &Gpu| format!("{:>5} {}\n", gpu.device.index, cells(DMON, groups, |(.., read)| read(gpu)));
    gpus.iter().map(line).collect()
}

pub fn pmon_header(groups: &str) -> String {
    let (titles, units) = titles(PMON, groups);
    format!("# gpu         pid   type {titles}   command \n# Idx           #    C/G {units}   name \n")
}

pub fn pmon(groups: &str, gpus: &[Gpu], since_us: u64) -> String {
    let mut lines = String::new();
    for gpu in gpus {
        let mut line = |pid: &str, kind: &str, cells: String, name: &str| {
            lines += &format!("{:>5} {pid:>10} {kind:>5} {cells}   {name:<15.15}\n", gpu.device.index);
        };
        let processes = processes::or_fail(gpu, processes::all(gpu));
        if processes.is_empty() {
            line("-", "-", cells(PMON, groups, |_| Err(Gap::Unavailable)), "-");
            continue;
        }
        let samples = groups.contains('u').then(|| gpu.device.process_utilization_stats(since_us).ok());
        let samples = samples.flatten().unwrap_or_default();
        for process in &processes {
            let own = samples.iter().filter(|sample| sample.pid == process.pid);
            let latest = own.max_by_key(|sample| sample.timestamp);
            let path = processes::name(process).unwrap_or_else(|_| "-".into());
            let cells = cells(PMON, groups, |(.., read)| read(gpu, process, latest));
            line(
                &process.pid.to_string(),
                &processes::kind(process),
                cells,
                path.rsplit('/').next().unwrap_or("-"),
            );
        }
    }
    lines
}
