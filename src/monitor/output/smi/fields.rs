//! Every field that can be queried: its names, its unit, its help and how to read it.
//!
//! A field is read only when a report asks for it. `csv` prints these tables as they are, and the other reports
//! pick from them by name.

use super::gpu::Gpu;
use super::processes;
use super::split::{self, Part};
use super::time::local_time;
use super::value::{Cell, Gap, Value, count, enabled, operation_mode, text, watts, yes};
use crate::channel::unix_ms;
use crate::monitor::nvml::field_id::*;
use crate::monitor::nvml::{
    Clock, EccCounter, InfoRom, MemoryError, MemoryLocation, Process, RetirementCause, TemperatureSensor,
    ThrottleReasons as Reasons,
};

pub type OfGpu = fn(&Gpu) -> Cell;
pub type OfApp = fn(&Gpu, &Process) -> Cell;

/// Fields in groups, so that a macro can write a group. Only their order matters.
pub type Table<R> = [&'static [Field<R>]];

pub struct Field<R> {
    /// The name in the header, then its aliases, with spaces between.
    names: &'static str,
    pub unit: &'static str,
    pub help: &'static str,
    pub read: R,
}

impl<R> Field<R> {
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.names.split(' ')
    }

    pub fn name(&self) -> &'static str {
        self.names().next().unwrap_or_default()
    }
}

pub fn find<R>(fields: &'static Table<R>, name: &str) -> Option<&'static Field<R>> {
    fields.iter().copied().flatten().find(|field| field.names().any(|known| known == name))
}

impl Gpu<'_> {
    /// Reads a field of `--query-gpu`, which the other reports are made of.
    pub fn read(&self, name: &str) -> Cell {
        (find(GPU, name).expect("reports name fields of the table").read)(self)
    }
}

const fn field(names: &'static str, unit: &'static str, help: &'static str, read: OfGpu) -> Field<OfGpu> {
    Field { names, unit, help, read }
}

const fn app(names: &'static str, unit: &'static str, help: &'static str, read: OfApp) -> Field<OfApp> {
    Field { names, unit, help, read }
}

/// The counters of one kind of error over one span: one for each part of the memory, and their total.
macro_rules! ecc {
    ($name:literal, $kind:ident, $span:ident) => {
        ecc!($name, MemoryError::$kind, EccCounter::$span; device_memory Device, dram Device,
            register_file RegisterFile, l1_cache L1Cache, l2_cache L2Cache, texture_memory Texture, cbu Cbu, sram SRAM)
    };
    ($name:literal, $kind:expr, $span:expr; $($part:ident $place:ident),+) => {
        &[$(field(concat!("ecc.errors.", $name, ".", stringify!($part)), "", ECC,
                |gpu| count(gpu.device.memory_error_counter($kind, $span, MemoryLocation::$place)?)),)+
            field(concat!("ecc.errors.", $name, ".total"), "", ECC,
                |gpu| count(gpu.device.total_ecc_errors($kind, $span)?))]
    };
}

fn timestamp() -> Cell {
    let now = unix_ms();
    text(format!("{}.{:03}", local_time(now, c"%Y/%m/%d %H:%M:%S"), now % 1_000))
}

fn hex(bits: impl Into<u64>, digits: usize) -> Cell {
    Ok(Value::Hex(bits.into(), digits))
}

const GPU_SCOPE: u32 = 0;
const MODULE_SCOPE: u32 = 1;
pub const MEMORY_SCOPE: u32 = 2;

const ECC: &str = "A count of memory errors: volatile since the driver loaded, aggregate for all time.";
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
        |gpu| text(gpu.device.pci_info()?.bus_id)),
    field("pci.domain", "", "The address's domain.",
        |gpu| hex(gpu.device.pci_info()?.domain, 4)),
    field("pci.bus", "", "The address's bus.",
        |gpu| hex(gpu.device.pci_info()?.bus, 2)),
    field("pci.device", "", "The address's device.",
        |gpu| hex(gpu.device.pci_info()?.device, 2)),
    field("pci.device_id", "", "The PCI device and vendor ids.",
        |gpu| hex(gpu.device.pci_info()?.pci_device_id, 8)),
    field("pci.sub_device_id", "", "The PCI subsystem's ids.",
        |gpu| hex(gpu.device.pci_info()?.pci_sub_system_id.ok_or(Gap::Unavailable)?, 8)),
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
        "The reasons for lower clocks now.", |gpu| hex(gpu.device.throttle_reasons()?, 16)),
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
        |gpu| gpu.memory(|memory, _| Some(memory.total))),
    field("memory.reserved", "MiB", "What the driver keeps for itself.",
        |gpu| gpu.memory(|_, reserve| reserve)),
    field("memory.used", "MiB", "What processes hold.",
        |gpu| gpu.memory(|memory, _| Some(memory.used))),
    field("memory.free", "MiB", "What is left.",
        |gpu| gpu.memory(|memory, _| Some(memory.free))),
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
    field("ecc.mode.current", "", "Whether ECC is on now.",
        |gpu| enabled(gpu.device.is_ecc_enabled()?.currently_enabled)),
    field("ecc.mode.pending", "", "Whether ECC is on after the next reboot.",
        |gpu| enabled(gpu.device.is_ecc_enabled()?.pending_enabled)),
    ],
    ecc!("corrected.volatile", Corrected, Volatile),
    ecc!("corrected.aggregate", Corrected, Aggregate),
    ecc!("uncorrected.volatile", Uncorrected, Volatile),
    ecc!("uncorrected.aggregate", Uncorrected, Aggregate),
    &[
    field("retired_pages.single_bit_ecc.count retired_pages.sbe", "", "Pages retired for repeated small errors.",
        |gpu| count(gpu.device.retired_pages(RetirementCause::MultipleSingleBitEccErrors)?.len() as u64)),
    field("retired_pages.double_bit.count retired_pages.dbe", "", "Pages retired for an uncorrected error.",
        |gpu| count(gpu.device.retired_pages(RetirementCause::DoubleBitEccError)?.len() as u64)),
    field("retired_pages.pending", "", "Whether a retirement awaits a reboot.",
        |gpu| yes(gpu.device.are_pages_pending_retired()?)),
    field("remapped_rows.correctable remapped_rows.sbe", "", "Rows replaced for corrected errors.",
        |gpu| Ok(Value::Real(gpu.device.field(NVML_FI_DEV_REMAPPED_COR, 0)?))),
    field("remapped_rows.uncorrectable remapped_rows.dbe", "", "Rows replaced for uncorrected errors.",
        |gpu| Ok(Value::Real(gpu.device.field(NVML_FI_DEV_REMAPPED_UNC, 0)?))),
    field("remapped_rows.pending", "", "Whether a replacement awaits a reset.",
        |gpu| yes(gpu.device.field(NVML_FI_DEV_REMAPPED_PENDING, 0)? != 0.0)),
    field("remapped_rows.failure", "", "Whether a replacement has ever failed.",
        |gpu| yes(gpu.device.field(NVML_FI_DEV_REMAPPED_FAILURE, 0)? != 0.0)),
    field("temperature.gpu", "", "The core's temperature, in degrees C.",
        |gpu| count(gpu.device.temperature(TemperatureSensor::Gpu)?)),
    field("temperature.gpu.tlimit", "", "Degrees left before its operating limit.",
        |gpu| Ok(Value::Real(gpu.device.temperature_margin()?.into()))),
    field("temperature.memory", "", "The memory's temperature, in degrees C.",
        |gpu| Ok(Value::Real(gpu.device.field(NVML_FI_DEV_MEMORY_TEMP, 0)?))),
    field("power.management", "", "Whether the GPU has a power limit.",
        |gpu| enabled(gpu.device.power_management_limit().map(|_| true)?)),
    field("power.draw", "W", "What the board draws.",
        |gpu| watts(gpu.device.power_usage()?)),
    field("power.draw.average gpu.power.draw.average", "W", "Its mean over the last second.",
        |gpu| gpu.power(NVML_FI_DEV_POWER_AVERAGE, GPU_SCOPE)),
    field("power.draw.instant gpu.power.draw.instant", "W", "Its latest reading.",
        |gpu| gpu.power(NVML_FI_DEV_POWER_INSTANT, GPU_SCOPE)),
    field("power.limit gpu.power.requested_limit", "W", "The limit that was asked for.",
        |gpu| watts(gpu.device.power_management_limit()?)),
    field("enforced.power.limit gpu.power.current_limit", "W", "The limit in force.",
        |gpu| watts(gpu.device.enforced_power_limit()?)),
    field("power.default_limit gpu.power.default_limit", "W", "The limit when the driver loads.",
        |gpu| watts(gpu.device.power_management_limit_default()?)),
    field("power.min_limit gpu.power.min_limit", "W", "The lowest limit that can be set.",
        |gpu| watts(gpu.device.power_management_limit_constraints()?.min_limit)),
    field("power.max_limit gpu.power.max_limit", "W", "The highest limit that can be set.",
        |gpu| watts(gpu.device.power_management_limit_constraints()?.max_limit)),
    field("module.power.draw.average", "W", "The module's mean draw, CPU included.",
        |gpu| gpu.power(NVML_FI_DEV_POWER_AVERAGE, MODULE_SCOPE)),
    field("module.power.draw.instant", "W", "The module's latest draw.",
        |gpu| gpu.power(NVML_FI_DEV_POWER_INSTANT, MODULE_SCOPE)),
    field("module.power.limit module.power.requested_limit", "W", "The module's requested limit.",
        |gpu| gpu.power(NVML_FI_DEV_POWER_REQUESTED_LIMIT, MODULE_SCOPE)),
    field("module.enforced.power.limit module.power.current_limit", "W", "The module's limit in force.",
        |gpu| gpu.power(NVML_FI_DEV_POWER_CURRENT_LIMIT, MODULE_SCOPE)),
    field("module.power.default_limit", "W", "The module's default limit.",
        |gpu| gpu.power(NVML_FI_DEV_POWER_DEFAULT_LIMIT, MODULE_SCOPE)),
    field("module.power.min_limit", "W", "The module's lowest limit.",
        |gpu| gpu.power(NVML_FI_DEV_POWER_MIN_LIMIT, MODULE_SCOPE)),
    field("module.power.max_limit", "W", "The module's highest limit.",
        |gpu| gpu.power(NVML_FI_DEV_POWER_MAX_LIMIT, MODULE_SCOPE)),
    field("clocks.current.graphics clocks.gr", "MHz", "The graphics clock now.",
        |gpu| count(gpu.device.clock_info(Clock::Graphics)?)),
    field("clocks.current.sm clocks.sm", "MHz", "The SM clock now.",
        |gpu| count(gpu.device.clock_info(Clock::SM)?)),
    field("clocks.current.memory clocks.mem", "MHz", "The memory clock now.",
        |gpu| count(gpu.device.clock_info(Clock::Memory)?)),
    field("clocks.current.video clocks.video", "MHz", "The video clock now.",
        |gpu| count(gpu.device.clock_info(Clock::Video)?)),
    field("clocks.applications.graphics clocks.applications.gr", "MHz", "The graphics clock for jobs.",
        |gpu| count(gpu.device.applications_clock(Clock::Graphics)?)),
    field("clocks.applications.memory clocks.applications.mem", "MHz", "The memory clock for jobs.",
        |gpu| count(gpu.device.applications_clock(Clock::Memory)?)),
    field("clocks.default_applications.graphics clocks.default_applications.gr", "MHz", "The default for jobs.",
        |gpu| count(gpu.device.default_applications_clock(Clock::Graphics)?)),
    field("clocks.default_applications.memory clocks.default_applications.mem", "MHz", "The default for jobs.",
        |gpu| count(gpu.device.default_applications_clock(Clock::Memory)?)),
    field("clocks.max.graphics clocks.max.gr", "MHz", "The highest graphics clock.",
        |gpu| count(gpu.device.max_clock_info(Clock::Graphics)?)),
    field("clocks.max.sm", "MHz", "The highest SM clock.",
        |gpu| count(gpu.device.max_clock_info(Clock::SM)?)),
    field("clocks.max.memory clocks.max.mem", "MHz", "The highest memory clock.",
        |gpu| count(gpu.device.max_clock_info(Clock::Memory)?)),
    field("mig.mode.current", "", "Whether MIG is on now.",
        |gpu| enabled(gpu.device.mig_mode()?.current == 1)),
    field("mig.mode.pending", "", "Whether MIG is on after the next reset.",
        |gpu| enabled(gpu.device.mig_mode()?.pending == 1)),
    field("gsp.mode.current", "", "Whether the GSP firmware is in use.",
        |gpu| enabled(gpu.device.gsp_firmware_mode()?.enabled)),
    field("gsp.mode.default", "", "Whether it is by default.",
        |gpu| enabled(gpu.device.gsp_firmware_mode()?.default)),
    field("protected_memory.total", "MiB", "The memory set aside for confidential computing.",
        |gpu| Ok(Value::Size(gpu.protected_memory()?.total))),
    field("protected_memory.used", "MiB", "The part of it in use.",
        |gpu| Ok(Value::Size(gpu.protected_memory()?.used))),
    field("protected_memory.free", "MiB", "The rest of it.",
        |gpu| Ok(Value::Size(gpu.protected_memory()?.free))),
]];

#[rustfmt::skip]
pub const APP: &Table<OfApp> = &[&[
    app("timestamp", "", "The local time of the query.", |_, _| timestamp()),
    app("gpu_name", "", "The GPU's product name.", |gpu, _| gpu.read("name")),
    app("gpu_bus_id", "", "The GPU's PCI address.", |gpu, _| gpu.read("pci.bus_id")),
    app("gpu_serial", "", "The GPU's serial number.", |gpu, _| gpu.read("serial")),
    app("gpu_uuid", "", "The GPU's UUID.", |gpu, _| gpu.read("uuid")),
    app("pid", "", "The process's id.", |_, it| count(it.pid)),
    app("process_name name", "", "The first word of its command line.", |_, it| text(processes::name(it)?)),
    app("used_gpu_memory used_memory", "MiB", "What the driver charges it.", |_, it| processes::used(it)),
    app("live_memory", "MiB", LIVE, |gpu, it| split::of_process(gpu, it.pid, Part::Live)),
    app("cached_memory", "MiB", CACHED, |gpu, it| split::of_process(gpu, it.pid, Part::Cached)),
    app("releasable_memory", "MiB", RELEASABLE, |gpu, it| split::of_process(gpu, it.pid, Part::Releasable)),
]];

/// How the names of nvidia-smi's other fields begin. They get a refusal, and are not called invalid.
#[rustfmt::skip]
pub const LACKING: &[&str] = &[
    "vgpu_", "pci.baseClass", "pci.subClass", "pcie.link.gen.hostmax", "addressing_mode", "inforom.checksum",
    "gpu_recovery_action", "dramEncryption.", "ecc.errors.uncorrected.volatile.sram.", "power_smoothing.",
    "ecc.errors.uncorrected.aggregate.sram.", "remapped_rows.", "c2c.", "fabric.", "platform.", "hostname",
];
