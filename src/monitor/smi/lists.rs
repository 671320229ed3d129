//! The parts of `-q` that hold as many entries as the driver gives: instances, processes, pages, clocks and samples.
//!
//! `layout` gives them their places.

use super::gpu::{Gpu, bar1};
use super::processes;
use super::tree::{Content, Node};
use super::value::{Cell, Gap, MIB, Value, count, fixed, known, text};
use crate::monitor::nvml::{AccountingStats, Device, EccCounter, MemoryError, Process, RetirementCause};
use crate::monitor::units::Bytes;

/// The list, or the reason that there is none.
fn list(nodes: Result<Vec<Node>, impl Into<Gap>>) -> Content {
    nodes.map_or_else(|gap| Content::Value(Err(gap.into()), String::new()), Content::List)
}

fn number(label: &'static str, tag: &'static str, read: Result<impl Into<u64>, impl Into<Gap>>) -> Node {
    Node::value(label, tag, read.map_err(Into::into).and_then(count), "")
}

fn size(label: &'static str, tag: &'static str, size: Result<Bytes, Gap>) -> Node {
    Node::value(label, tag, size.map(Value::Size), " MiB")
}

pub fn instances(gpu: &Gpu) -> Content {
    let nodes: Vec<Node> = gpu.instances().iter().map(|(index, device)| instance(*index, device)).collect();
    if nodes.is_empty() { Content::Nothing } else { Content::Group(nodes) }
}

#[rustfmt::skip]
fn instance(index: u32, device: &Device) -> Node {
    let has = device.attributes();
    let (has, memory, bar1) = (has.as_ref(), device.memory().map_err(Gap::from), bar1(device));
    let errors = device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile);
    Node::group("MIG Device", "mig_device", vec![
        Node::value("Index", "index", count(index), ""),
        number("GPU Instance ID", "gpu_instance_id", device.gpu_instance()),
        number("Compute Instance ID", "compute_instance_id", device.compute_instance()),
        Node::group("Device Attributes", "device_attributes", vec![Node::group("Shared", "shared", vec![
            number("Multiprocessor count", "multiprocessor_count", has.map(|has| has.multiprocessor_count)),
            number("Copy Engine count", "copy_engine_count", has.map(|has| has.shared_copy_engine_count)),
            number("Encoder count", "encoder_count", has.map(|has| has.shared_encoder_count)),
            number("Decoder count", "decoder_count", has.map(|has| has.shared_decoder_count)),
            number("OFA count", "ofa_count", has.map(|has| has.shared_ofa_count)),
            number("JPG count", "jpg_count", has.map(|has| has.shared_jpeg_count)),
        ])]),
        Node::group("ECC Errors", "ecc_error_count", vec![Node::group("Volatile", "volatile_count", vec![
            number("SRAM Uncorrectable", "sram_uncorrectable", errors),
        ])]),
        Node::group("Shared FB Memory Usage", "fb_memory_usage", vec![
            size("Total", "total", memory.map(|(memory, _)| memory.total)),
            size("Reserved", "reserved", memory.and_then(|(_, reserve)| known(reserve))),
            size("Used", "used", memory.map(|(memory, _)| memory.used)),
            size("Free", "free", memory.map(|(memory, _)| memory.free)),
        ]),
        Node::group("Shared BAR1 Memory", "bar1_memory_usage", vec![
            size("Total", "total", bar1.map(|bar1| bar1.total)),
            size("Used", "used", bar1.map(|bar1| bar1.used)),
            size("Free", "free", bar1.map(|bar1| bar1.free)),
        ]),
    ])
}

pub fn running(gpu: &Gpu) -> Content {
    let entry = |process: &Process| {
        let lines = vec![
            number("GPU instance ID", "gpu_instance_id", known(process.instance_ids[0])),
            number("Compute instance ID", "compute_instance_id", known(process.instance_ids[1])),
            Node::value("Process ID", "pid", count(process.pid), ""),
            Node::value("    Type", "type", text(processes::kind(process)), ""),
            Node::value("    Name", "process_name", text(processes::name(process).unwrap_or_default()), ""),
            Node::value("    Used GPU Memory", "used_memory", processes::used(process), " MiB"),
        ];
        Node::new("", "process_info", Content::Narrow(lines))
    };
    let listed = processes::all(gpu);
    let mut nodes: Vec<Node> = listed.processes.iter().map(entry).collect();
    match processes::why_unknown(&listed) {
        Some(why) if nodes.is_empty() => return Content::Value(text(why), String::new()),
        Some(why) => nodes.push(Node::value("Other Processes", "error_string", text(why), "")),
        None => {}
    }
    Content::List(nodes)
}

pub fn accounted(gpu: &Gpu) -> Content {
    let entry = |pid: u32| {
        let stats = gpu.device.accounting_stats_for(pid);
        let line = |label, tag, figure: fn(&AccountingStats) -> Cell, suffix| {
            Node::value(label, tag, stats.as_ref().map_err(Gap::from).and_then(figure), suffix)
        };
        let peak = |it: &AccountingStats| count(known(it.max_memory_usage)? / MIB);
        let lines = vec![
            Node::value("Process ID", "pid", count(pid), ""),
            line("    GPU Utilization", "gpu_util", |it| count(known(it.gpu_utilization)?), " %"),
            line("    Memory Utilization", "memory_util", |it| count(known(it.memory_utilization)?), " %"),
            line("    Max memory usage", "max_memory_usage", peak, " MiB"),
            line("    Time", "time", |it| count(it.time), " ms"),
            line("    Is Running", "is_running", |it| count(it.is_running), ""),
        ];
        Node::group("", "accounted_process_info", lines)
    };
    list(gpu.device.accounting_pids().map(|pids| pids.into_iter().map(entry).collect()))
}

pub fn retired(gpu: &Gpu, cause: RetirementCause) -> Content {
    let entry = |address: u64, time: u64| {
        let address = Node::value("", "retired_page_address", text(format!("{address:#018x}")), "");
        let time = Node::value("", "retired_page_timestamp", count(time), "");
        Node::group("", "retired_page", vec![address, time])
    };
    let pages = gpu.device.retired_pages(cause);
    list(pages.map(|pages| pages.iter().map(|page| entry(page.address, page.timestamp)).collect()))
}

pub fn supported_clocks(gpu: &Gpu) -> Content {
    let entry = |memory: u32| {
        let graphics = |clock: Cell| Node::value("    Graphics", "supported_graphics_clock", clock, " MHz");
        let mut lines = vec![Node::value("Memory", "value", count(memory), " MHz")];
        match gpu.device.supported_graphics_clocks(memory) {
            Ok(clocks) => lines.extend(clocks.into_iter().map(count).map(graphics)),
            Err(error) => lines.push(graphics(Err(error.into()))),
        }
        Node::group("", "supported_mem_clock", lines)
    };
    list(gpu.device.supported_memory_clocks().map(|clocks| clocks.into_iter().map(entry).collect()))
}

/// A summary of the driver's recent samples of one `nvmlSamplingType_t`.
pub fn samples(gpu: &Gpu, sampled: u32, value: fn(f64) -> Cell, suffix: &str) -> Content {
    let figures = gpu.device.samples(sampled).map_err(Gap::from).and_then(|samples| {
        let (times, values): (Vec<u64>, Vec<f64>) = samples.into_iter().unzip();
        let (first, last) = times.iter().min().zip(times.iter().max()).ok_or(Gap::NotFound)?;
        Ok([
            fixed((last - first) as f64 / 1e6, 2),
            count(values.len() as u64),
            value(values.iter().copied().fold(f64::MIN, f64::max)),
            value(values.iter().copied().fold(f64::MAX, f64::min)),
            value(values.iter().sum::<f64>() / values.len() as f64),
        ])
    });
    let cells = figures.unwrap_or_else(|gap| std::array::from_fn(|_| Err(gap)));
    let rows =
        [("Duration", " sec"), ("Number of Samples", ""), ("Max", suffix), ("Min", suffix), ("Avg", suffix)];
    let line = |((label, suffix), cell)| Node::value(label, "", cell, suffix);
    Content::Group(rows.into_iter().zip(cells).map(line).collect())
}
