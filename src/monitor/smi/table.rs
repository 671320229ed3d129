//! The classic table, and the two short summaries: `-L` and `--version`.
//!
//! Their values are `fields` and `processes`. The layout is that of nvidia-smi 580, on every driver.

use unicode_width::UnicodeWidthStr;

use super::gpu::{Gpu, bar1};
use super::processes;
use super::session::Session;
use super::time::local_time;
use super::value::{Gap, Value, brief, or_unavailable, shown};
use crate::channel::unix_ms;
use crate::monitor::nvml::{Device, EccCounter, MemoryError};
use crate::monitor::text::Text;
use crate::monitor::units::Bytes;

const RULE: &str =
    "+-----------------------------------------------------------------------------------------+\n";
const GPU_RULE: &str =
    "+-----------------------------------------+------------------------+----------------------+\n";
const GPU_HEAD: &str = "\
| GPU  Name                 Persistence-M | Bus-Id          Disp.A | Volatile Uncorr. ECC |
| Fan  Temp   Perf          Pwr:Usage/Cap |           Memory-Usage | GPU-Util  Compute M. |
|                                         |                        |               MIG M. |
|=========================================+========================+======================|
";
const MIG_RULE: &str =
    "+------------------+----------------------------------+-----------+-----------------------+\n";
const MIG_HEAD: &str = "\
| GPU  GI  CI  MIG |              Shared Memory-Usage |        Vol|        Shared         |
|      ID  ID  Dev |                Shared BAR1-Usage | SM     Unc| CE ENC  DEC  OFA  JPG |
|                  |                                  |        ECC|                       |
|==================+==================================+===========+=======================|
";
const PROCESS_HEAD: &str = "\
| Processes:                                                                              |
|  GPU   GI   CI              PID   Type   Process name                        GPU Memory |
|        ID   ID                                                               Usage      |
|=========================================================================================|
";
const GPU_NAME_WIDTH: usize = 27;
const PROCESS_NAME_WIDTH: usize = 32;

pub fn version(session: &Session) -> String {
    let (driver, cuda) = (shown(session.driver(), ""), shown(session.cuda(), ""));
    let library = driver.split('.').take(2).collect::<Vec<_>>().join(".");
    format!(
        "NVIDIA-SMI version  : {driver}\nNVML version        : {library}\n\
         DRIVER version      : {driver}\nCUDA Version        : {cuda}\n"
    )
}

/// The line that names a GPU in `-L` and `nvlink`.
pub fn heading(gpu: &Gpu) -> String {
    let [name, uuid] = ["name", "uuid"].map(|field| shown(gpu.read(field), ""));
    format!("GPU {}: {name} (UUID: {uuid})\n", gpu.device.index)
}

pub fn list(gpus: &[Gpu]) -> String {
    let mut text = String::new();
    for gpu in gpus {
        text += &heading(gpu);
        for (index, instance) in gpu.instances() {
            let [name, uuid] = [instance.name(), instance.uuid()].map(|text| cell(text.map(Text::from), ""));
            let profile = name.rsplit("MIG ").next().unwrap_or_default();
            text += &format!("  MIG {profile:<11} Device {index:>2}: (UUID: {uuid})\n");
        }
    }
    text
}

pub fn table(gpus: &[Gpu]) -> String {
    let (driver, cuda) = (cell(gpus[0].session.driver(), ""), cell(gpus[0].session.cuda(), ""));
    let mut text = format!("{}       \n{RULE}", local_time(unix_ms(), c"%c"));
    text += &format!("| NVIDIA-SMI {driver:<22} Driver Version: {driver:<14} CUDA Version: {cuda:<8} |\n");
    text.extend([GPU_RULE, GPU_HEAD]);
    text.extend(gpus.iter().map(gpu_rows));
    if gpus.iter().any(Gpu::is_mig) {
        text.extend(["\n", RULE, &wide("MIG devices:"), MIG_RULE, MIG_HEAD]);
        let rows: String = gpus.iter().map(mig_rows).collect();
        text += &if rows.is_empty() { wide(" No MIG devices found") + RULE } else { rows };
    }
    text.extend(["\n", RULE, PROCESS_HEAD]);
    let rows: String = gpus.iter().map(process_rows).collect();
    text += &if rows.is_empty() { wide(" No running processes found") } else { rows };
    text + RULE
}

fn wide(words: &str) -> String {
    format!("| {words:<88}|\n")
}

/// The columns are too narrow for reasons.
fn cell(reading: Result<impl std::fmt::Display, impl Into<Gap>>, unit: &str) -> String {
    match reading.map_err(Into::into) {
        Err(Gap::Lost | Gap::NeedsReset | Gap::Unknown) => "ERR!".into(),
        reading => shown(reading.map_err(|_| Gap::Unavailable), unit),
    }
}

fn gpu_rows(gpu: &Gpu) -> String {
    let read = |field, unit| cell(gpu.read(field).map(brief), unit);
    let mut name = read("name", "");
    if name.chars().count() > GPU_NAME_WIDTH {
        name = format!("{name:.0$}...", GPU_NAME_WIDTH - 3);
    }
    let ecc = match gpu.read("ecc.mode.current") {
        Ok(Value::Flag(true, _)) if !gpu.is_mig() => read("ecc.errors.uncorrected.volatile.total", ""),
        other => cell(other.map(brief), ""),
    };
    let (index, bus) = (gpu.device.index, read("pci.bus_id", ""));
    let (persistent, display) = (read("persistence_mode", ""), read("display_active", ""));
    let (fan, heat, state) = (read("fan.speed", "%"), read("temperature.gpu", "C"), read("pstate", ""));
    let [draw, cap] = ["power.draw", "enforced.power.limit"].map(|field| read(field, "W"));
    let memory = match gpu.read("memory.total") {
        Err(Gap::Unavailable) => format!("{:<22}", "Not Supported"),
        _ => format!("{:>10} /{:>10}", read("memory.used", "MiB"), read("memory.total", "MiB")),
    };
    let (busy, mode) = (read("utilization.gpu", "%"), read("compute_mode", ""));
    format!(
        "|{index:>4}  {name:<31}{persistent:<4}|{bus:>19} {display:>3} |{ecc:>21} |\n\
         |{fan:>4}{heat:>6}{state:>6}{draw:>16} /{cap:>6} | {memory} |{busy:>8}{mode:>13} |\n\
         |{0:41}|{0:24}|{1:>21} |\n{GPU_RULE}",
        "",
        cell(gpu.read("mig.mode.current"), ""),
    )
}

fn mig_rows(gpu: &Gpu) -> String {
    let usage = |sizes: Option<[Bytes; 2]>| {
        let sizes = sizes.map(|sizes| sizes.map(|size| Value::Size(size).to_string()));
        shown(sizes.map(|[used, total]| format!("{used}MiB / {total:>5}MiB")).ok_or(Gap::Unavailable), "")
    };
    let rows = |(place, device): (u32, Device)| {
        let [gi, ci] = [device.gpu_instance(), device.compute_instance()].map(|id| or_unavailable(id.ok()));
        let memory = usage(device.memory().ok().map(|(memory, _)| [memory.used, memory.total]));
        let bar1 = usage(bar1(&device).ok().map(|memory| [memory.used, memory.total]));
        let ecc = cell(device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile), "");
        let engines = device.attributes().map(|has| {
            [
                has.multiprocessor_count,
                has.shared_copy_engine_count,
                has.shared_encoder_count,
                has.shared_decoder_count,
                has.shared_ofa_count,
                has.shared_jpeg_count,
            ]
            .map(Some)
        });
        let [sm, copy, enc, dec, ofa, jpg] = engines.unwrap_or_default().map(or_unavailable);
        format!(
            "|{0:>3}{gi:>5}{ci:>4}{place:>4}  |{memory:>30}    |{sm:>3}{ecc:>7} \
             |{copy:>3}{enc:>4}{dec:>5}{ofa:>5}{jpg:>5} |\n|{1:18}|{bar1:>30}    |{1:11}|{1:23}|\n{MIG_RULE}",
            gpu.device.index, "",
        )
    };
    gpu.instances().into_iter().map(rows).collect()
}

fn process_rows(gpu: &Gpu) -> String {
    let (listed, index) = (processes::all(gpu), gpu.device.index);
    let unknown = |why| wide(&format!(" The processes of GPU {index} are unknown: {why}"));
    let mut text = processes::why_unknown(&listed).map(unknown).unwrap_or_default();
    for process in &listed.processes {
        // nvidia-smi leaves out a process that it cannot name, such as a dead one.
        let Ok(name) = processes::name(process).map(|name| tail(&name)) else { continue };
        // A number ends one place before N/A does.
        let [gi, ci] = process.instance_ids.map(|id| shown(id.ok_or(Gap::Unavailable), " "));
        let used =
            processes::used(process).map_or_else(|gap| format!("{gap}     "), |used| format!("{used}MiB"));
        let (pid, kind) = (process.pid, processes::kind(process));
        text += &format!("|{index:>5}{gi:>6}{ci:>5}{pid:>16}{kind:>7}   {name}{used:>14} |\n");
    }
    text
}

/// Fills the name's column exactly, keeping the end of a long name.
fn tail(name: &str) -> String {
    let mut kept = name.to_owned();
    if name.width() > PROCESS_NAME_WIDTH {
        let ends = name.char_indices().rev().map(|(start, _)| &name[start..]);
        let longest = ends.take_while(|end| end.width() <= PROCESS_NAME_WIDTH - 3).last();
        kept = format!("...{}", longest.unwrap_or_default());
    }
    let padding = " ".repeat(PROCESS_NAME_WIDTH.saturating_sub(kept.width()));
    kept + &padding
}
