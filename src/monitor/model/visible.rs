//! Which GPUs a CUDA program would get under the monitor's own `CUDA_VISIBLE_DEVICES`.
//!
//! An index there is CUDA's, not NVML's: it counts only the GPUs that the process may open, and by default
//! puts the fastest first. The list ends at its first entry that names nothing.

use crate::monitor::sample::{Gpu, Sample};
use crate::monitor::text::Text;

/// Why the indices in the variable cannot be matched to GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unclear {
    UnlikeGpus,
    /// CUDA may or may not count this GPU.
    GpuInError(u32),
    Mig,
}

enum Entry<'a> {
    Index(usize),
    /// A GPU, or one MIG instance of it.
    Device(&'a Gpu, Option<&'a Text>),
}

/// The visible GPUs, each with only its visible MIG instances. All of them if the variable is not set.
pub fn gpus(sample: &Sample) -> Result<Vec<Gpu>, Unclear> {
    let Some(list) = &sample.host.visible_devices else { return Ok(sample.gpus.clone()) };
    let permitted: Vec<&Gpu> = sample.gpus.iter().filter(|gpu| !gpu.is_forbidden).collect();
    let mut indices = Vec::new();
    let mut devices = Vec::new();
    for text in list.split(',').map(str::trim) {
        match entry(&permitted, text)? {
            Some(Entry::Index(index)) => indices.push(index),
            Some(Entry::Device(gpu, instance)) => devices.push((gpu.index, instance)),
            None => break,
        }
    }
    indices.sort_unstable();
    indices.dedup();
    // The order does not matter to a list that has them all.
    if let Some(&last) = indices.last().filter(|_| indices.len() < permitted.len()) {
        check_order(&permitted, last, sample.host.device_order.as_deref() == Some("PCI_BUS_ID"))?;
    }
    devices.extend(indices.into_iter().map(|index| (permitted[index].index, None)));

    let narrowed = |gpu: &Gpu| {
        let is_named = |instance: Option<&Text>| devices.contains(&(gpu.index, instance));
        let mig = gpu.mig.iter().filter(|instance| is_named(None) || is_named(instance.uuid.as_ref()));
        let mig: Vec<_> = mig.cloned().collect();
        (is_named(None) || !mig.is_empty()).then(|| Gpu { mig, ..gpu.clone() })
    };
    Ok(permitted.into_iter().filter_map(narrowed).collect())
}

fn entry<'a>(permitted: &[&'a Gpu], text: &str) -> Result<Option<Entry<'a>>, Unclear> {
    if text.starts_with("MIG-GPU-") {
        // The old form names an instance by numbers that a sample does not have.
        return Err(Unclear::Mig);
    }
    if !text.starts_with("GPU-") && !text.starts_with("MIG-") {
        // CUDA reads the digits, and ignores whatever follows them.
        let digits = text.trim_start_matches('+').split(|letter: char| !letter.is_ascii_digit()).next();
        let index = digits.and_then(|digits| digits.parse().ok());
        return Ok(index.filter(|&index| index < permitted.len()).map(Entry::Index));
    }
    let is_named = |uuid: &Option<Text>| {
        uuid.as_ref()
            .and_then(|uuid| uuid.get(..text.len()))
            .is_some_and(|start| start.eq_ignore_ascii_case(text))
    };
    let mut named = permitted.iter().flat_map(|&gpu| {
        let instances = gpu.mig.iter().filter(|instance| is_named(&instance.uuid));
        let instances = instances.map(move |instance| Entry::Device(gpu, instance.uuid.as_ref()));
        instances.chain(is_named(&gpu.uuid).then_some(Entry::Device(gpu, None)))
    });
    // The start of a UUID will do, if only one begins so.
    Ok(named.next().filter(|_| named.next().is_none()))
}

/// Whether CUDA numbers these GPUs as NVML does, up to the index `last`.
fn check_order(permitted: &[&Gpu], last: usize, is_in_bus_order: bool) -> Result<(), Unclear> {
    let mut names = permitted.iter().filter(|gpu| gpu.error.is_none()).map(|gpu| &gpu.name);
    let first = names.next();
    if let Some(faulty) = permitted[..=last].iter().find(|gpu| gpu.error.is_some()) {
        Err(Unclear::GpuInError(faulty.index))
    } else if permitted.iter().any(|gpu| !gpu.mig.is_empty()) {
        Err(Unclear::Mig)
    } else if is_in_bus_order || names.all(|name| Some(name) == first) {
        Ok(())
    } else {
        Err(Unclear::UnlikeGpus)
    }
}
