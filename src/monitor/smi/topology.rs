//! `topo -m`: how each GPU and network card reaches each other one, and the processors that are near each GPU.
//!
//! The driver tells the paths between GPUs, and `pci` those to the cards.

use super::gpu::Gpu;
use super::pci::{self, Place};
use super::value::shown;
use crate::monitor::nvml::{Device, LinkState, Peer, TopologyLevel};
use crate::monitor::text::ranges;

const LEGEND: &str = "
Legend:

  X    = Self
  SYS  = Connection traversing PCIe as well as the SMP interconnect between NUMA nodes (e.g., QPI/UPI)
  NODE = Connection traversing PCIe as well as the interconnect between PCIe Host Bridges within a NUMA node
  PHB  = Connection traversing PCIe as well as a PCIe Host Bridge (typically the CPU)
  PXB  = Connection traversing multiple PCIe bridges (without traversing the PCIe Host Bridge)
  PIX  = Connection traversing at most a single PCIe bridge
";
const NVLINK_LEGEND: &str = "  NV#  = Connection traversing a bonded set of # NVLinks\n";

/// A row and a column of the matrix.
struct End<'a> {
    name: String,
    place: Option<Place>,
    gpu: Option<&'a Device>,
    /// How the NVLinks of other GPUs would name this one.
    address: Option<Peer>,
    /// Where each of its working NVLinks leads.
    peers: Vec<Peer>,
}

pub fn matrix(gpus: &[Gpu], with_nvlink: bool) -> String {
    let mut ends: Vec<End> = gpus.iter().map(|gpu| End::of(gpu.device, with_nvlink)).collect();
    let mut cards = String::new();
    for (number, (card, place)) in pci::network_cards().into_iter().enumerate() {
        let name = format!("NIC{number}");
        cards += &format!("  {name}: {card}\n");
        ends.push(End { name, place: Some(place), gpu: None, address: None, peers: Vec::new() });
    }
    let names: String = ends.iter().map(|end| format!("{}\t", end.name)).collect();
    let mut text = format!("\t\x1b[4m{names}CPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m\n");
    for end in &ends {
        let paths: String = ends.iter().map(|other| end.path_to(other) + "\t").collect();
        let [processors, nodes, own_node] = end.gpu.map_or_else(Default::default, |gpu| {
            let own_node = gpu.numa_node_id().map(|node| node.to_string());
            [gpu.near_processors().map(ranges), gpu.near_memory_nodes().map(ranges), own_node]
                .map(|it| shown(it, ""))
        });
        text += &format!("{}\t{paths}{processors}\t{nodes}\t\t{own_node}\n", end.name);
    }
    text.extend([LEGEND, if with_nvlink { NVLINK_LEGEND } else { "" }]);
    if cards.is_empty() { text } else { format!("{text}\nNIC Legend:\n\n{cards}\n") }
}

impl<'a> End<'a> {
    fn of(gpu: &'a Device, with_nvlink: bool) -> Self {
        let links = if with_nvlink { gpu.links().unwrap_or_default() } else { Vec::new() };
        let working = links.into_iter().filter(|&(_, state)| state != LinkState::Inactive);
        let bus_id = gpu.pci_info().ok().map(|pci| pci.bus_id);
        Self {
            name: format!("GPU{}", gpu.index),
            place: bus_id.as_deref().and_then(Place::of),
            gpu: Some(gpu),
            address: bus_id.map(Peer::Device),
            peers: working.filter_map(|(link, _)| gpu.link_peer(link).ok()).collect(),
        }
    }

    fn path_to(&self, other: &Self) -> String {
        if self.name == other.name {
            return " X ".into();
        }
        let links =
            |from: &Self, to: Option<&Peer>| from.peers.iter().filter(|&peer| Some(peer) == to).count();
        let switched = links(self, Some(&Peer::Switch)).min(links(other, Some(&Peer::Switch)));
        if let bonded @ 1.. = switched + links(self, other.address.as_ref()) {
            return format!("NV{bonded}");
        }
        let level = match self.gpu.zip(other.gpu) {
            Some((ours, theirs)) => ours.common_ancestor(theirs).ok(),
            None => self
                .place
                .as_ref()
                .zip(other.place.as_ref())
                .map(|(ours, theirs)| ours.common_ancestor(theirs)),
        };
        match level {
            Some(TopologyLevel::Internal | TopologyLevel::Single) => "PIX",
            Some(TopologyLevel::Multiple) => "PXB",
            Some(TopologyLevel::HostBridge) => "PHB",
            Some(TopologyLevel::Node) => "NODE",
            Some(TopologyLevel::System) => "SYS",
            None => "N/A",
        }
        .into()
    }
}
