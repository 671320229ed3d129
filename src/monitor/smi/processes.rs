//! A GPU's processes as nvidia-smi shows them. `nvml` merges the lists, and the names come from `/proc`.

use super::exit::Exit;
use super::gpu::Gpu;
use super::value::{Cell, Gap, MIB, count};
use crate::monitor::nvml::{Device, List, Listed, Process};
use crate::monitor::proc::PROC;
use crate::monitor::text::Text;

/// The first word of the command line. A dead process has none.
pub fn name(process: &Process) -> Result<Text, Gap> {
    PROC.program(process.pid).ok_or(Gap::NotFound)
}

pub fn used(process: &Process) -> Cell {
    count(process.used.ok_or(Gap::Unavailable)?.0 / MIB)
}

/// `C`, `G`, `C+G` or `M+C`.
pub fn kind(process: &Process) -> String {
    let letter = |list: &List| match list {
        List::Compute => "C",
        List::Graphics => "G",
        List::Mps => "M",
    };
    process.lists.iter().map(letter).collect::<Vec<_>>().join("+")
}

/// Why there may be other processes than these.
pub fn why_unknown(listed: &Listed) -> Option<String> {
    let gap = Gap::from(&listed.error()?.1);
    Some(if gap == Gap::Unavailable { "Not Supported".into() } else { gap.to_string() })
}

/// For a report with no place to say that a list failed, so that its silence would read as "none".
pub fn or_fail(gpu: &Gpu, listed: Listed) -> Vec<Process> {
    if let Some(((_, error), why)) = listed.error().zip(why_unknown(&listed)) {
        gpu.session.trouble.borrow_mut().get_or_insert(Exit::unlisted(gpu.device.index, error, &why));
    }
    listed.processes
}

pub fn computing(gpu: &Gpu) -> Listed {
    gather(gpu, &[List::Mps, List::Compute])
}

pub fn all(gpu: &Gpu) -> Listed {
    let mut listed = gather(gpu, &[List::Mps, List::Compute, List::Graphics]);
    listed.processes.sort_by_key(|process| (process.instance_ids[0], process.pid));
    listed
}

fn gather(gpu: &Gpu, lists: &[List]) -> Listed {
    let inside = |(_, instance): (u32, Device)| {
        let ids = [instance.gpu_instance().ok(), instance.compute_instance().ok()];
        let mut listed = Listed::default().read(&instance, lists);
        listed.processes.iter_mut().for_each(|process| process.instance_ids = ids);
        listed
    };
    Listed::default().read(gpu.device, lists).with_instances(gpu.instances().into_iter().map(inside))
}
