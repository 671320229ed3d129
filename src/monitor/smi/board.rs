//! The fields that say what a GPU is and how it is connected: its board, its virtualisation and its fabric.
//!
//! They are groups of the table in `fields`.

use super::field::{Field, OfGpu, field, unlisted};
use super::gpu::Gpu;
use super::pci;
use super::time::local_time;
use super::value::{Cell, Gap, Value, count, enabled, hex, known, text, yes};
use crate::monitor::nvml::field_id::*;
use crate::monitor::nvml::{
    Brand, BridgeChip, BridgeChipInfo, Device, DeviceArchitecture, Fabric, FabricState, FirmwareVersion,
    GpuVirtualizationMode, HostVgpuMode, NvmlError,
};

#[rustfmt::skip]
pub const BOARD: &[Field<OfGpu>] = &[
    field("pci.baseClass", "", "The PCI class.",
        |gpu| hex(gpu.once(Device::pci_class)?[0], 1)),
    field("pci.subClass", "", "The PCI subclass.",
        |gpu| hex(gpu.once(Device::pci_class)?[1], 1)),
    field("pcie.link.gen.hostmax", "", "The best generation that the host's port has.", host_generation),
    field("addressing_mode", "", "How the GPU reaches memory that the system allocated.",
        |gpu| text(gpu.device.addressing()?.to_string())),
    field("inforom.checksum_validation", "", "Whether the InfoROM's checksum is right.",
        |gpu| match gpu.device.validate_info_rom() {
            Err(NvmlError::CorruptedInfoROM) => text("corrupted"),
            other => text(other.map(|()| "valid")?) }),
    field("gpu_recovery_action", "", "What it takes to recover the GPU.",
        |gpu| text(gpu.device.recovery()?.to_string())),
    field("c2c.mode", "", "Whether the link between the GPU and its CPU is on.",
        |gpu| enabled(gpu.device.has_chip_to_chip()?)),
    field("hostname", "", "The name that the fabric knows this GPU's host by.",
        |gpu| text(gpu.device.hostname()?)),
    field("platform.chassis_serial_number", "", "The serial number of the rack's chassis.",
        |gpu| text(gpu.once(Device::platform)?.chassis_serial)),
    field("platform.slot_number", "", "The slot in the chassis.",
        |gpu| count(known(gpu.once(Device::platform)?.slot)?)),
    field("platform.tray_index", "", "The tray among the chassis's compute trays.",
        |gpu| count(known(gpu.once(Device::platform)?.tray)?)),
    field("platform.host_id", "", "The node within the slot.",
        |gpu| count(known(gpu.once(Device::platform)?.host)?)),
    field("platform.peer_type", "", "Whether the NVLinks go to a switch.",
        |gpu| Ok(Value::Flag(gpu.once(Device::platform)?.has_switch, ["Switch Connected", "Direct Connected"]))),
    field("platform.module_id", "", "The GPU's place in the node.",
        |gpu| count(known(gpu.once(Device::platform)?.module)?)),
    field("platform.gpu_fabric_guid", "", "The GPU's identifier in the fabric.",
        |gpu| text(format!("{:#018x}", gpu.once(Device::platform)?.fabric_guid))),
    unlisted("brand", "", brand),
    unlisted("architecture", "", architecture),
    unlisted("pdi", "", |gpu| text(format!("{:#018x}", gpu.device.chip_id()?))),
    unlisted("minor_number", "", |gpu| count(gpu.device.minor_number()?)),
    unlisted("board.multi_gpu", "", |gpu| yes(gpu.device.is_multi_gpu_board()?)),
    unlisted("board.id", "", |gpu| text(format!("{:#x}", gpu.device.board_id()?))),
    unlisted("board.part_number", "", |gpu| text(gpu.device.board_part_number()?)),
    unlisted("module_id", "", |gpu| count(gpu.device.module_id()?)),
    unlisted("bbx.time", "",
        |gpu| text(local_time(gpu.once(Device::black_box_flush)?.0.saturating_mul(1_000), c"%Y/%m/%d %H:%M:%S.000"))),
    unlisted("bbx.duration", "us", |gpu| count(gpu.once(Device::black_box_flush)?.1)),
    unlisted("gsp.version", "", |gpu| text(known(Some(gpu.device.gsp_firmware_version()?).filter(|it| !it.is_empty()))?)),
    unlisted("bridge.type", "",
        |gpu| text(match bridge(gpu)?.chip_type { BridgeChip::PLX => "PLX", BridgeChip::BRO4 => "BR04" })),
    unlisted("bridge.firmware", "", |gpu| match bridge(gpu)?.fw_version {
        FirmwareVersion::Version(version) => hex(version, 1), _ => Err(Gap::Unavailable) }),
    unlisted("pcie.replays", "", |gpu| count(gpu.device.pcie_replay_counter()?)),
    unlisted("pcie.rollovers", "", |gpu| count(gpu.device.counter(NVML_FI_DEV_PCIE_REPLAY_ROLLOVER_COUNTER, 0)?)),
    unlisted("pcie.sent", "KB/s", |gpu| count(gpu.traffic()[0]?)),
    unlisted("pcie.received", "KB/s", |gpu| count(gpu.traffic()[1]?)),
    unlisted("pcie.atomics.outbound", "", |gpu| atomics(gpu, NVML_FI_DEV_PCIE_OUTBOUND_ATOMICS_MASK)),
    unlisted("pcie.atomics.inbound", "", |gpu| atomics(gpu, NVML_FI_DEV_PCIE_INBOUND_ATOMICS_MASK)),
    unlisted("egm", "", |gpu| Ok(Value::Flag(gpu.device.has_extended_memory()?, ["enabled", "disabled"]))),
];

#[rustfmt::skip]
pub const VIRTUAL: &[Field<OfGpu>] = &[
    field("vgpu_driver_capability.heterogenous_multivGPU", "", "Whether a guest may have vGPUs of several types.",
        |gpu| supported(gpu.session.library.has_mixed_vgpus()?)),
    field("vgpu_device_capability.fractional_multiVgpu", "", "Whether a guest may have several fractions of GPUs.",
        |gpu| supported(gpu.device.vgpu_capability(0)? != 0)),
    field("vgpu_device_capability.heterogeneous_timeSlice_profile", "", "Whether its vGPUs may differ in type.",
        |gpu| supported(gpu.device.vgpu_capability(1)? != 0)),
    field("vgpu_device_capability.heterogeneous_timeSlice_sizes", "", "Whether its vGPUs may differ in size.",
        |gpu| supported(gpu.device.vgpu_capability(2)? != 0)),
    field("vgpu_device_capability.homogeneous_placements", "", "Whether it reports where equal vGPUs are placed.",
        |gpu| supported(gpu.device.vgpu_capability(9)? != 0)),
    field("vgpu_device_capability.mig_timeSlicing", "", "Whether vGPUs can share a MIG instance.",
        |gpu| supported(gpu.device.vgpu_capability(10)? != 0)),
    field("vgpu_device_capability.mig_timeSlicing_mode", "", "Whether they do.",
        |gpu| enabled(gpu.device.vgpu_capability(11)? != 0)),
    unlisted("virtualization", "", virtualization),
    unlisted("vgpu.host_mode", "",
        |gpu| Ok(Value::Flag(gpu.device.vgpu_host_mode()? == HostVgpuMode::Sriov, ["SR-IOV", "Non SR-IOV"]))),
    unlisted("vgpu.heterogeneous", "", |gpu| enabled(gpu.device.has_mixed_vgpus()?)),
    unlisted("vgpu.product", "", |gpu| text(gpu.device.licence()?.product)),
    unlisted("vgpu.licence", "", licence),
];

#[rustfmt::skip]
pub const FABRIC: &[Field<OfGpu>] = &[
    field("fabric.state", "", "How far the GPU has come in joining the NVLink fabric.",
        |gpu| text(fabric(gpu)?.state.to_string())),
    field("fabric.status", "", "How that ended.",
        |gpu| text(match joined(gpu)?.status {
            0 => "Success".into(), code => NvmlError::from(code).to_string() })),
    field("fabric.cliqueId", "", "The group of GPUs that it can reach.",
        |gpu| count(joined(gpu)?.clique)),
    field("fabric.clusterUuid", "", "The cluster that it belongs to.",
        |gpu| text(joined(gpu)?.cluster.to_string())),
    field("fabric.health.summary", "", "The fabric's health in a word.",
        |gpu| text(fabric(gpu)?.health.ok_or(Gap::Absent)?.to_string())),
    field("fabric.health.bandwidth", "", "Whether the bandwidth is full or degraded.",
        |gpu| Ok(Value::Flag(fabric(gpu)?.is_degraded.ok_or(Gap::Absent)?, ["Degraded", "Full"]))),
    field("fabric.health.route_recovery_in_progress", "", "Whether a route is being recovered.",
        |gpu| truth(fabric(gpu)?.is_recovering_route)),
    field("fabric.health.route_unhealthy", "", "Whether a route has failed.",
        |gpu| truth(fabric(gpu)?.has_unhealthy_route)),
    field("fabric.health.access_timeout_recovery", "", "Whether a timeout is being recovered from.",
        |gpu| truth(fabric(gpu)?.is_recovering_timeout)),
    field("fabric.health.incorrect_configuration", "", "What is set up wrongly.",
        |gpu| text(fabric(gpu)?.fault.ok_or(Gap::Absent)?.to_string())),
    field("fabric.health.partition_assigned", "", "Whether the GPU has a partition.",
        |gpu| truth(fabric(gpu)?.has_partition)),
];

fn supported(state: bool) -> Cell {
    Ok(Value::Flag(state, ["Supported", "Not Supported"]))
}

fn truth(state: Option<bool>) -> Cell {
    Ok(Value::Flag(state.ok_or(Gap::Absent)?, ["True", "False"]))
}

fn fabric(gpu: &Gpu) -> Result<Fabric, Gap> {
    gpu.once(Device::fabric).map_err(Gap::or_absent)
}

/// The status, the clique and the cluster mean nothing until the GPU has joined.
fn joined(gpu: &Gpu) -> Result<Fabric, Gap> {
    Some(fabric(gpu)?).filter(|fabric| fabric.state == FabricState::Completed).ok_or(Gap::Absent)
}

fn brand(gpu: &Gpu) -> Cell {
    text(match gpu.device.brand()? {
        Brand::Unknown => "Unknown",
        Brand::Quadro => "Quadro",
        Brand::Tesla => "Tesla",
        Brand::NVS => "NVS",
        Brand::GRID => "GRID",
        Brand::GeForce => "GeForce",
        Brand::Titan => "Titan",
        Brand::VApps => "NVIDIA Virtual Applications",
        Brand::VPC => "NVIDIA Virtual PC",
        Brand::VCS => "NVIDIA Virtual Compute Server",
        Brand::VWS => "NVIDIA RTX Virtual Workstation",
        Brand::CloudGaming | Brand::VGaming => "NVIDIA Cloud Gaming",
        Brand::QuadroRTX => "Quadro RTX",
        Brand::NvidiaRTX => "NVIDIA RTX",
        Brand::Nvidia => "NVIDIA",
        Brand::GeForceRTX => "GeForce RTX",
        Brand::TitanRTX => "Titan RTX",
    })
}

fn architecture(gpu: &Gpu) -> Cell {
    match gpu.device.architecture()? {
        DeviceArchitecture::Ada => text("Ada Lovelace"),
        other => text(other.to_string()),
    }
}

fn virtualization(gpu: &Gpu) -> Cell {
    text(match gpu.device.virtualization_mode()? {
        GpuVirtualizationMode::Bare => "None",
        GpuVirtualizationMode::PassThrough => "Pass-Through",
        GpuVirtualizationMode::Vgpu => "VGPU",
        GpuVirtualizationMode::HostVgpu => "Host VGPU",
        GpuVirtualizationMode::HostVsga => "Host VSGA",
    })
}

fn licence(gpu: &Gpu) -> Cell {
    let licence = gpu.device.licence()?;
    match licence.expiry {
        _ if !licence.is_held => text("Unlicensed"),
        None => text("Licensed (Expiry: N/A)"),
        Some([year, month, day, hour, minute, second]) => {
            text(format!("Licensed (Expiry: {year}-{month}-{day} {hour}:{minute}:{second} GMT)"))
        }
    }
}

/// The driver does not tell it, but the kernel does. A guest's port is made up, so its speed says nothing.
fn host_generation(gpu: &Gpu) -> Cell {
    match gpu.device.virtualization_mode()? {
        GpuVirtualizationMode::PassThrough | GpuVirtualizationMode::Vgpu => Err(Gap::Unavailable),
        _ => count(known(
            pci::Place::of(&gpu.once(Device::pci_info)?.bus_id).and_then(|it| it.host_generation()),
        )?),
    }
}

/// The first bridge.
fn bridge(gpu: &Gpu) -> Result<BridgeChipInfo, Gap> {
    let bridges = gpu.device.bridge_chip_info()?;
    known(bridges.chips_hierarchy.into_iter().take(bridges.chip_count.into()).next())
}

/// Each name ends in a space, the last one too.
fn atomics(gpu: &Gpu, id: u32) -> Cell {
    let mask = gpu.device.counter(id, 0)?;
    let names = ["FETCHADD_32 ", "FETCHADD_64 ", "SWAP_32 ", "SWAP_64 ", "CAS_32 ", "CAS_64 ", "CAS_128 "];
    let set: String =
        (0..).zip(names).filter(|(bit, _)| mask >> bit & 1 != 0).map(|(_, name)| name).collect();
    if set.is_empty() { Err(Gap::Unavailable) } else { text(set) }
}
