//! What the kernel knows of the PCIe tree and the driver does not tell: the network cards, and the host's ports.
//!
//! It only reads `/sys`. Where a container hides that, there are no cards and no places.

use std::fs;
use std::path::{Path, PathBuf};

use itertools::Itertools;

use crate::monitor::nvml::TopologyLevel;
use crate::monitor::text::Text;

/// A device's directory, such as `/sys/devices/pci0000:00/0000:00:01.0/0000:01:00.0`, which names each bridge
/// above it.
pub struct Place(PathBuf);

impl Place {
    /// The driver gives the domain eight digits, and the kernel at least four.
    pub fn of(bus_id: &str) -> Option<Self> {
        let (domain, rest) = bus_id.split_once(':')?;
        let name = format!("{:04x}:{}", u32::from_str_radix(domain, 16).ok()?, rest.to_lowercase());
        Self::at(&Path::new("/sys/bus/pci/devices").join(name))
    }

    fn at(link: &Path) -> Option<Self> {
        Some(Self(link.canonicalize().ok()?)).filter(|place| !place.chain().is_empty())
    }

    /// The host bridge, the port on it, each bridge below that, and last the device.
    fn chain(&self) -> Vec<&Path> {
        let is_host =
            |path: &&Path| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"pci"));
        let mut chain: Vec<&Path> = self.0.ancestors().collect();
        chain.truncate(chain.iter().position(is_host).map_or(0, |host| host + 1));
        chain.reverse();
        chain
    }

    pub fn host_generation(&self) -> Option<u32> {
        let [_, port, _, ..] = self.chain()[..] else { return None };
        let speed = fs::read_to_string(port.join("max_link_speed")).ok()?;
        let rate: f32 = speed.split(' ').next()?.parse().ok()?;
        (1..)
            .zip([2.5, 5.0, 8.0, 16.0, 32.0, 64.0])
            .find(|&(_, known)| known == rate)
            .map(|(number, _)| number)
    }

    pub fn common_ancestor(&self, other: &Self) -> TopologyLevel {
        let node = |place: &Self| fs::read(place.0.join("numa_node")).ok();
        let (ours, theirs) = (self.chain(), other.chain());
        match ours.iter().zip(&theirs).take_while(|(ours, theirs)| ours == theirs).count() {
            0 if node(self) == node(other) => TopologyLevel::Node,
            0 => TopologyLevel::System,
            1 => TopologyLevel::HostBridge,
            // Below a switch's upper port come one of its lower ports, and then the device.
            shared if ours.len().max(theirs.len()) <= shared + 2 => TopologyLevel::Single,
            _ => TopologyLevel::Multiple,
        }
    }
}

/// The cards that can do RDMA, with `mlx5_2` before `mlx5_10`.
pub fn network_cards() -> Vec<(Text, Place)> {
    let entries = fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
    let card = |entry: fs::DirEntry| {
        Some((Text::from_os(entry.file_name()), Place::at(&entry.path().join("device"))?))
    };
    entries.filter_map(card).sorted_by_key(|(name, _)| (name.len(), name.clone())).collect()
}
