//! `-q -d`: the indented log, in the five sections that scripts use. Most of its values are `fields`.

use super::exit::Exit;
use super::fields::MEMORY_SCOPE;
use super::gpu::Gpu;
use super::processes;
use super::time::local_time;
use super::value::{Cell, Gap, Value, count, or_unavailable, shown, text};
use crate::channel::unix_ms;
use crate::monitor::nvml::TemperatureThreshold;
use crate::monitor::nvml::field_id::*;
use crate::monitor::sample::Memory;

pub type Section = fn(&mut Log, &Gpu);

/// In the order of the output, whatever the order of the request.
const SECTIONS: [(&str, Section); 5] = [
    ("MEMORY", memory),
    ("UTILIZATION", utilization),
    ("TEMPERATURE", temperature),
    ("POWER", power),
    ("PIDS", pids),
];
/// The values of `nvmlSamplingType_t`.
const POWER_SAMPLES: u32 = 0;
const UTILIZATION_SAMPLES: [(&str, u32); 6] =
    [("GPU", 1), ("Memory", 2), ("ENC", 3), ("DEC", 4), ("JPG", 8), ("OFA", 9)];

pub fn parse(display: Option<String>) -> Result<Vec<Section>, Exit> {
    let all = "-q without -d MEMORY, UTILIZATION, TEMPERATURE, POWER or PIDS";
    let display = display.ok_or_else(|| Exit::lacking(all))?.to_uppercase();
    if let Some(name) = display.split(',').find(|name| SECTIONS.iter().all(|(known, _)| known != name)) {
        return Err(Exit::lacking(format!("`-d {name}`")));
    }
    let chosen = SECTIONS.iter().filter(|(known, _)| display.split(',').any(|name| name == *known));
    Ok(chosen.map(|&(_, section)| section).collect())
}

pub struct Log(String);

impl Log {
    fn line(&mut self, label: &str, value: &str) {
        self.0 += &format!("{label:<55}: {value}\n");
    }

    fn title(&mut self, title: &str) {
        self.0 += &format!("    {title}\n");
    }

    fn item(&mut self, label: &str, reading: Cell, unit: &str) {
        self.line(&format!("        {label}"), &shown(reading, unit));
    }

    fn sizes(&mut self, title: &str, sizes: Result<Memory, Gap>) {
        self.title(title);
        self.item("Total", sizes.map(|sizes| Value::Size(sizes.total)), " MiB");
        self.item("Used", sizes.map(|sizes| Value::Size(sizes.used)), " MiB");
        self.item("Free", sizes.map(|sizes| Value::Size(sizes.free)), " MiB");
    }

    fn samples(&mut self, gpu: &Gpu, title: &str, sampled: u32, value: fn(f64) -> Value, unit: &str) {
        let figures = gpu.device.samples(sampled).map_err(Gap::from).and_then(|samples| {
            let (times, values): (Vec<u64>, Vec<f64>) = samples.into_iter().unzip();
            let (first, last) = times.iter().min().zip(times.iter().max()).ok_or(Gap::NotFound)?;
            Ok([
                text(format!("{:.2}", (last - first) as f64 / 1e6))?,
                Value::Count(values.len() as u64),
                value(values.iter().copied().fold(f64::MIN, f64::max)),
                value(values.iter().copied().fold(f64::MAX, f64::min)),
                value(values.iter().sum::<f64>() / values.len() as f64),
            ])
        });
        self.title(title);
        let rows =
            [("Duration", " sec"), ("Number of Samples", ""), ("Max", unit), ("Min", unit), ("Avg", unit)];
        for (place, (label, unit)) in rows.into_iter().enumerate() {
            self.item(label, figures.clone().map(|figures| figures[place].clone()), unit);
        }
    }

    fn power_readings(&mut self, gpu: &Gpu, title: &str, prefix: &str) {
        self.title(title);
        for (label, field) in [
            ("Average Power Draw", "power.draw.average"),
            ("Instantaneous Power Draw", "power.draw.instant"),
            ("Current Power Limit", "enforced.power.limit"),
            ("Requested Power Limit", "power.limit"),
            ("Default Power Limit", "power.default_limit"),
            ("Min Power Limit", "power.min_limit"),
            ("Max Power Limit", "power.max_limit"),
        ] {
            self.item(label, gpu.read(&format!("{prefix}{field}")), " W");
        }
    }
}

pub fn log(sections: &[Section], gpus: &[Gpu]) -> String {
    let session = gpus[0].session;
    let mut log = Log("\n==============NVSMI LOG==============\n\n".into());
    log.line("Timestamp", &local_time(unix_ms(), c"%c"));
    log.line("Driver Version", &shown(session.driver(), ""));
    log.line("CUDA Version", &shown(session.cuda(), ""));
    log.0.push('\n');
    log.line("Attached GPUs", &session.library.count.to_string());
    for gpu in gpus {
        log.0 += &format!("GPU {}\n", shown(gpu.read("pci.bus_id"), ""));
        sections.iter().for_each(|section| section(&mut log, gpu));
        log.0.push('\n');
    }
    log.0
}

fn memory(log: &mut Log, gpu: &Gpu) {
    log.title("FB Memory Usage");
    for label in ["Total", "Reserved", "Used", "Free"] {
        log.item(label, gpu.read(&format!("memory.{}", label.to_lowercase())), " MiB");
    }
    log.sizes("BAR1 Memory Usage", gpu.bar1());
    log.sizes("Conf Compute Protected Memory Usage", gpu.protected_memory());
}

fn utilization(log: &mut Log, gpu: &Gpu) {
    log.title("Utilization");
    for label in ["GPU", "Memory", "Encoder", "Decoder", "JPEG", "OFA"] {
        log.item(label, gpu.read(&format!("utilization.{}", label.to_lowercase())), " %");
    }
    for (name, sampled) in UTILIZATION_SAMPLES {
        let title = format!("{name} Utilization Samples");
        log.samples(gpu, &title, sampled, |used| Value::Count(used as u64), " %");
    }
}

fn temperature(log: &mut Log, gpu: &Gpu) {
    // Newer GPUs state their limits as margins, and older ones as temperatures.
    let limit = |log: &mut Log, name: &str, id, threshold| match gpu.device.field(id, 0) {
        Ok(margin) => log.item(&format!("{name} T.Limit Temp"), Ok(Value::Real(margin)), " C"),
        Err(_) => log.item(&format!("{name} Temp"), degrees(gpu, threshold), " C"),
    };
    log.title("Temperature");
    log.item("GPU Current Temp", gpu.read("temperature.gpu"), " C");
    log.item("GPU T.Limit Temp", gpu.read("temperature.gpu.tlimit"), " C");
    limit(log, "GPU Shutdown", NVML_FI_DEV_TEMPERATURE_SHUTDOWN_TLIMIT, TemperatureThreshold::Shutdown);
    limit(log, "GPU Slowdown", NVML_FI_DEV_TEMPERATURE_SLOWDOWN_TLIMIT, TemperatureThreshold::Slowdown);
    limit(log, "GPU Max Operating", NVML_FI_DEV_TEMPERATURE_GPU_MAX_TLIMIT, TemperatureThreshold::GpuMax);
    log.item("GPU Target Temperature", degrees(gpu, TemperatureThreshold::AcousticCurr), " C");
    log.item("Memory Current Temp", gpu.read("temperature.memory"), " C");
    limit(
        log,
        "Memory Max Operating",
        NVML_FI_DEV_TEMPERATURE_MEM_MAX_TLIMIT,
        TemperatureThreshold::MemoryMax,
    );
}

fn degrees(gpu: &Gpu, threshold: TemperatureThreshold) -> Cell {
    count(gpu.device.temperature_threshold(threshold)?)
}

fn power(log: &mut Log, gpu: &Gpu) {
    log.power_readings(gpu, "GPU Power Readings", "");
    log.samples(gpu, "Power Samples", POWER_SAMPLES, Value::Milliwatts, " W");
    log.title("GPU Memory Power Readings ");
    log.item("Average Power Draw", gpu.power(NVML_FI_DEV_POWER_AVERAGE, MEMORY_SCOPE), " W");
    log.item("Instantaneous Power Draw", gpu.power(NVML_FI_DEV_POWER_INSTANT, MEMORY_SCOPE), " W");
    log.power_readings(gpu, "Module Power Readings", "module.");
}

fn pids(log: &mut Log, gpu: &Gpu) {
    let listed = processes::all(gpu);
    match processes::why_unknown(&listed) {
        Some(why) => log.line("    Processes", &why),
        None if listed.processes.is_empty() => log.line("    Processes", "None"),
        None => log.title("Processes"),
    }
    for process in &listed.processes {
        for (label, value) in [
            ("GPU instance ID", or_unavailable(process.instance_ids[0])),
            ("Compute instance ID", or_unavailable(process.instance_ids[1])),
            ("Process ID", process.pid.to_string()),
            ("    Type", processes::kind(process)),
            ("    Name", processes::name(process).unwrap_or_default().to_string()),
            ("    Used GPU Memory", shown(processes::used(process), " MiB")),
        ] {
            log.0 += &format!("        {label:<34}: {value}\n");
        }
    }
}
