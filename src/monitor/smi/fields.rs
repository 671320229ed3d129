//! The one table of readings: every field of a GPU, with its names, its unit, its help and how to read it.
//!
//! A field is read only when a report asks for it. `csv` prints these tables as they are, and the other reports
//! pick from them by name. Some groups of rows are in `board`, `health` and `power`.

use std::collections::HashMap;
use std::sync::LazyLock;

use super::field::{Field, OfApp, OfGpu, Table, field, unlisted};
use super::gpu::{Gpu, bar1};
use super::split::{self, Part};
use super::time::local_time;
use super::value::{Cell, Gap, count, enabled, hex, known, operation_mode, size, text, yes};
use super::{board, health, power, processes};
use crate::channel::unix_ms;
use crate::monitor::nvml::field_id::*;
use crate::monitor::nvml::{Device, InfoRom, ThrottleReasons as Reasons};
use crate::monitor::units::Bytes;

/// The field that a report names.
pub fn named(name: &str) -> &'static Field<OfGpu> {
    static BY_NAME: LazyLock<HashMap<&str, &Field<OfGpu>>> = LazyLock::new(|| {
        GPU.iter().copied().flatten().flat_map(|field| field.names().map(move |name| (name, field))).collect()
    });
    BY_NAME.get(name).unwrap_or_else(|| panic!("the table has no field {name}"))
}

impl Gpu<'_> {
    /// Reads a field of the table, which the other reports are made of.
    pub fn read(&self, name: &str) -> Cell {
        (named(name).read)(self)
    }
}

fn timestamp() -> Cell {
    let now = unix_ms();
    text(format!("{}.{:03}", local_time(now, c"%Y/%m/%d %H:%M:%S"), now % 1_000))
}

const LIVE: &str = "Memory held by tensors or buffers. Only vramscope has this field.";
const CACHED: &str = "Memory kept by the allocator for reuse. Only vramscope has this field.";
const RELEASABLE: &str = "What empty-cache would return; <= marks a bound. Only vramscope has this field.";

#[rustfmt::skip]
pub const GPU: &Table<OfGpu> = &[&[
    field("timestamp", "", "The local time of the query.",
        |_| timestamp()),
    field("driver_version", "", "The version of the NVIDIA driver.",
        |gpu| gpu.session.driver()),
    field("count", "", "How many GPUs the machine has.",
        |gpu| count(gpu.session.library.count)),
    field("index", "", "The GPU's number, from 0.",
        |gpu| count(gpu.device.index)),
    field("name gpu_name", "", "The product's name.",
        |gpu| text(gpu.device.name()?)),
    field("serial gpu_serial", "", "The number printed on the board.",
        |gpu| text(gpu.device.serial()?)),
    field("uuid gpu_uuid", "", "The identifier that never changes.",
        |gpu| text(gpu.device.uuid()?)),
    field("pci.bus_id gpu_bus_id", "", "The PCI address, as domain:bus:device.function.",
        |gpu| text(gpu.once(Device::pci_info)?.bus_id)),
    field("pci.domain", "", "The address's domain.",
        |gpu| hex(gpu.once(Device::pci_info)?.domain, 4)),
    field("pci.bus", "", "The address's bus.",
        |gpu| hex(gpu.once(Device::pci_info)?.bus, 2)),
    field("pci.device", "", "The address's device.",
        |gpu| hex(gpu.once(Device::pci_info)?.device, 2)),
    field("pci.device_id", "", "The PCI device and vendor ids.",
        |gpu| hex(gpu.once(Device::pci_info)?.pci_device_id, 8)),
    field("pci.sub_device_id", "", "The PCI subsystem's ids.",
        |gpu| hex(gpu.once(Device::pci_info)?.pci_sub_system_id.ok_or(Gap::Unavailable)?, 8)),
    field("pcie.link.gen.current", "", "The link's PCIe generation now.",
        |gpu| count(gpu.device.current_pcie_link_gen()?)),
    field("pcie.link.gen.gpucurrent", "", "The same, under its newer name.",
        |gpu| count(gpu.device.current_pcie_link_gen()?)),
    field("pcie.link.gen.max", "", "The best generation that GPU and host share.",
        |gpu| count(gpu.device.max_pcie_link_gen()?)),
    field("pcie.link.gen.gpumax", "", "The best generation that the GPU has.",
        |gpu| count(gpu.device.own_max_link_generation()?)),
    field("pcie.link.width.current", "", "The lanes in use.",
        |gpu| count(gpu.device.current_pcie_link_width()?)),
    field("pcie.link.width.max", "", "The most lanes that the link can use.",
        |gpu| count(gpu.device.max_pcie_link_width()?)),
    field("display_mode", "", "Retired: ask for display_attached.",
        |_| Err(Gap::Deprecated)),
    field("display_attached", "", "Whether a display is plugged in.",
        |gpu| yes(gpu.device.is_display_connected()?)),
    field("display_active", "", "Whether the GPU drives a display.",
        |gpu| enabled(gpu.device.is_display_active()?)),
    field("persistence_mode", "", "Whether the driver stays loaded with no clients.",
        |gpu| enabled(gpu.device.is_in_persistent_mode()?)),
    field("accounting.mode", "", "Whether the driver keeps statistics of processes.",
        |gpu| enabled(gpu.device.is_accounting_enabled()?)),
    field("accounting.buffer_size", "", "How many processes it keeps them for.",
        |gpu| count(gpu.device.accounting_buffer_size()?)),
    field("driver_model.current", "", "Only Windows has one.",
        |_| Err(Gap::Unavailable)),
    field("driver_model.pending", "", "Only Windows has one.",
        |_| Err(Gap::Unavailable)),
    field("vbios_version", "", "The version of the board's firmware.",
        |gpu| text(gpu.device.vbios_version()?)),
    field("inforom.img inforom.image", "", "The version of the InfoROM as a whole.",
        |gpu| text(gpu.device.info_rom_image_version()?)),
    field("inforom.oem", "", "The version of its maker's data.",
        |gpu| text(gpu.device.info_rom_version(InfoRom::OEM)?)),
    field("inforom.ecc", "", "The version of its ECC data.",
        |gpu| text(gpu.device.info_rom_version(InfoRom::ECC)?)),
    field("inforom.pwr inforom.power", "", "The version of its power data.",
        |gpu| text(gpu.device.info_rom_version(InfoRom::Power)?)),
    field("gom.current gpu_operation_mode.current", "", "The operation mode now.",
        |gpu| operation_mode(gpu.device.gpu_operation_mode()?.current)),
    field("gom.pending gpu_operation_mode.pending", "", "The operation mode after the next reboot.",
        |gpu| operation_mode(gpu.device.gpu_operation_mode()?.pending)),
    field("fan.speed", "%", "The speed asked of the first fan.",
        |gpu| count(gpu.device.fan_speed(0)?)),
    field("pstate", "", "The performance state; P0 is the fastest.",
        |gpu| gpu.pstate()),
    field("clocks_event_reasons.supported clocks_throttle_reasons.supported", "",
        "The reasons that it can report.", |gpu| hex(gpu.device.supported_throttle_reasons()?, 16)),
    field("clocks_event_reasons.active clocks_throttle_reasons.active", "",
        "The reasons for lower clocks now.", |gpu| hex(gpu.once(Device::throttle_reasons)?, 16)),
    field("clocks_event_reasons.gpu_idle clocks_throttle_reasons.gpu_idle", "",
        "Nothing is running.", |gpu| gpu.is_slowed_by(Reasons::GPU_IDLE)),
    field("clocks_event_reasons.applications_clocks_setting clocks_throttle_reasons.applications_clocks_setting", "",
        "Set clocks are the limit.", |gpu| gpu.is_slowed_by(Reasons::APPLICATIONS_CLOCKS_SETTING)),
    field("clocks_event_reasons.sw_power_cap clocks_throttle_reasons.sw_power_cap", "",
        "The power limit is reached.", |gpu| gpu.is_slowed_by(Reasons::SW_POWER_CAP)),
    field("clocks_event_reasons.hw_slowdown clocks_throttle_reasons.hw_slowdown", "",
        "The hardware has cut the clocks.", |gpu| gpu.is_slowed_by(Reasons::HW_SLOWDOWN)),
    field("clocks_event_reasons.hw_thermal_slowdown clocks_throttle_reasons.hw_thermal_slowdown", "",
        "It has cut them for heat.", |gpu| gpu.is_slowed_by(Reasons::HW_THERMAL_SLOWDOWN)),
    field("clocks_event_reasons.hw_power_brake_slowdown clocks_throttle_reasons.hw_power_brake_slowdown", "",
        "The power supply asked for it.", |gpu| gpu.is_slowed_by(Reasons::HW_POWER_BRAKE_SLOWDOWN)),
    field("clocks_event_reasons.sw_thermal_slowdown clocks_throttle_reasons.sw_thermal_slowdown", "",
        "The driver is holding heat down.", |gpu| gpu.is_slowed_by(Reasons::SW_THERMAL_SLOWDOWN)),
    field("clocks_event_reasons.sync_boost clocks_throttle_reasons.sync_boost", "",
        "It keeps pace with its group.", |gpu| gpu.is_slowed_by(Reasons::SYNC_BOOST)),
    field("clocks_event_reasons_counters.sw_power_cap", "us", "Time slowed by the power limit.",
        |gpu| gpu.slowed_us(NVML_FI_DEV_CLOCKS_EVENT_REASON_SW_POWER_CAP)),
    field("clocks_event_reasons_counters.sync_boost", "us", "Time slowed by its group.",
        |gpu| gpu.slowed_us(NVML_FI_DEV_CLOCKS_EVENT_REASON_SYNC_BOOST)),
    field("clocks_event_reasons_counters.sw_thermal_slowdown", "us", "Time slowed by the driver, for heat.",
        |gpu| gpu.slowed_us(NVML_FI_DEV_CLOCKS_EVENT_REASON_SW_THERM_SLOWDOWN)),
    field("clocks_event_reasons_counters.hw_thermal_slowdown", "us", "Time slowed by the hardware, for heat.",
        |gpu| gpu.slowed_us(NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_THERM_SLOWDOWN)),
    field("clocks_event_reasons_counters.hw_power_brake_slowdown", "us", "Time slowed by the power supply.",
        |gpu| gpu.slowed_us(NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN)),
    field("memory.total", "MiB", "All of the GPU's memory.",
        |gpu| size(gpu.once(Device::memory)?.0.total)),
    field("memory.reserved", "MiB", "What the driver keeps for itself.",
        |gpu| size(known(gpu.once(Device::memory)?.1)?)),
    field("memory.used", "MiB", "What processes hold.",
        |gpu| size(gpu.once(Device::memory)?.0.used)),
    field("memory.free", "MiB", "What is left.",
        |gpu| size(gpu.once(Device::memory)?.0.free)),
    field("live_memory", "MiB", LIVE,
        |gpu| split::of_gpu(gpu, Part::Live)),
    field("cached_memory", "MiB", CACHED,
        |gpu| split::of_gpu(gpu, Part::Cached)),
    field("releasable_memory", "MiB", RELEASABLE,
        |gpu| split::of_gpu(gpu, Part::Releasable)),
    field("compute_mode", "", "Whether many processes, one or none may compute.",
        |gpu| gpu.compute_mode()),
    field("compute_cap", "", "The CUDA compute capability.",
        |gpu| text(gpu.device.cuda_compute_capability().map(|it| format!("{}.{}", it.major, it.minor))?)),
    field("utilization.gpu", "%", "The share of recent time in which a kernel ran.",
        |gpu| count(gpu.device.utilization_rates()?.gpu)),
    field("utilization.memory", "%", "The share in which memory was read or written.",
        |gpu| count(gpu.device.utilization_rates()?.memory)),
    field("utilization.encoder", "%", "The share in which the video encoder worked.",
        |gpu| count(gpu.device.encoder_utilization()?.utilization)),
    field("utilization.decoder", "%", "The share in which the video decoder worked.",
        |gpu| count(gpu.device.decoder_utilization()?.utilization)),
    field("utilization.jpeg", "%", "The share in which the JPEG decoder worked.",
        |gpu| count(gpu.device.jpeg_utilization()?)),
    field("utilization.ofa", "%", "The share in which the optical flow engine worked.",
        |gpu| count(gpu.device.ofa_utilization()?)),
    field("encoder.stats.sessionCount", "", "Open encoder sessions.",
        |gpu| count(gpu.device.encoder_stats()?.session_count)),
    field("encoder.stats.averageFps", "", "Their mean frames a second.",
        |gpu| count(gpu.device.encoder_stats()?.average_fps)),
    field("encoder.stats.averageLatency", "", "Their mean latency, in microseconds.",
        |gpu| count(gpu.device.encoder_stats()?.average_latency)),
    ],
    health::MODES,
    health::ECC[0], health::ECC[1], health::ECC[2], health::ECC[3],
    health::REPAIRS,
    health::REMAPPED,
    power::POWER,
    power::SMOOTHING,
    power::CLOCKS,
    board::BOARD,
    board::VIRTUAL,
    board::FABRIC,
    &[
    field("mig.mode.current", "", "Whether MIG is on now.",
        |gpu| enabled(gpu.device.mig_mode()?.current == 1)),
    field("mig.mode.pending", "", "Whether MIG is on after the next reset.",
        |gpu| enabled(gpu.device.mig_mode()?.pending == 1)),
    field("gsp.mode.current", "", "Whether the GSP firmware is in use.",
        |gpu| enabled(gpu.device.gsp_firmware_mode()?.enabled)),
    field("gsp.mode.default", "", "Whether it is by default.",
        |gpu| enabled(gpu.device.gsp_firmware_mode()?.default)),
    field("protected_memory.total", "MiB", "The memory set aside for confidential computing.",
        |gpu| size(Bytes(gpu.once(Device::protected_memory)?.total))),
    field("protected_memory.used", "MiB", "The part of it in use.",
        |gpu| size(Bytes(gpu.once(Device::protected_memory)?.used))),
    field("protected_memory.free", "MiB", "The rest of it.",
        |gpu| size(Bytes(gpu.once(Device::protected_memory)?.free))),
    unlisted("bar1.total", "MiB", |gpu| size(gpu.once(bar1)?.total)),
    unlisted("bar1.used", "MiB", |gpu| size(gpu.once(bar1)?.used)),
    unlisted("bar1.free", "MiB", |gpu| size(gpu.once(bar1)?.free)),
    unlisted("clocks_event_reasons.display", "", |gpu| gpu.is_slowed_by(Reasons::DISPLAY_CLOCK_SETTING)),
    unlisted("fbc.sessions", "", |gpu| count(gpu.device.fbc_stats()?.sessions_count)),
    unlisted("fbc.fps", "", |gpu| count(gpu.device.fbc_stats()?.average_fps)),
    unlisted("fbc.latency", "", |gpu| count(gpu.device.fbc_stats()?.average_latency)),
    // nvidia-smi reads a few values through a private interface of the driver, which NVML has no call for.
    unlisted("private", "", |_| Err(Gap::Unavailable)),
]];

#[rustfmt::skip]
pub const APP: &Table<OfApp> = &[&[
    field("timestamp", "", "The local time of the query.", |_, _| timestamp()),
    field("gpu_name", "", "The GPU's product name.", |gpu, _| gpu.read("name")),
    field("gpu_bus_id", "", "The GPU's PCI address.", |gpu, _| gpu.read("pci.bus_id")),
    field("gpu_serial", "", "The GPU's serial number.", |gpu, _| gpu.read("serial")),
    field("gpu_uuid", "", "The GPU's UUID.", |gpu, _| gpu.read("uuid")),
    field("pid", "", "The process's id.", |_, it| count(it.pid)),
    field("process_name name", "", "The first word of its command line.", |_, it| text(processes::name(it)?)),
    field("used_gpu_memory used_memory", "MiB", "What the driver charges it.", |_, it| processes::used(it)),
    field("live_memory", "MiB", LIVE, |gpu, it| split::of_process(gpu, it.pid, Part::Live)),
    field("cached_memory", "MiB", CACHED, |gpu, it| split::of_process(gpu, it.pid, Part::Cached)),
    field("releasable_memory", "MiB", RELEASABLE, |gpu, it| split::of_process(gpu, it.pid, Part::Releasable)),
]];

#[rustfmt::skip]
pub const REMAPPED: &Table<OfGpu> = &[&[
    field("timestamp", "", "The local time of the query.", |_| timestamp()),
    field("gpu_name", "", "The GPU's product name.", |gpu| gpu.read("name")),
    field("gpu_bus_id", "", "The GPU's PCI address.", |gpu| gpu.read("pci.bus_id")),
    field("gpu_serial", "", "The GPU's serial number.", |gpu| gpu.read("serial")),
    field("gpu_uuid", "", "The GPU's UUID.", |gpu| gpu.read("uuid")),
], health::REMAPPED];

/// The fields that the real program would call invalid.
pub const OURS: [&str; 3] = ["live_memory", "cached_memory", "releasable_memory"];
