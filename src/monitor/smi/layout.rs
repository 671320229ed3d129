//! The `outline` of `-q`: each line's label in the text, its tag in the XML and its field, in nvidia-smi's order.
//!
//! The values come from the table in `fields`, and from `lists` where their number varies. The longer
//! groups are in `groups`.

use super::groups::{BOARD, CLOCKS, ECC, FABRIC, PCI, PERFORMANCE, REMAPPED, SMOOTHING, VGPU_HOST};
use super::lists::{self, samples};
use super::outline::Entry::{self, Either, Group, Made};
use super::outline::{item, suffixed};
use super::value::{Cell, count, watts};
use crate::monitor::nvml::{GpuVirtualizationMode, RetirementCause};

#[derive(PartialEq, Eq)]
pub enum Shown {
    Always,
    /// In the text only if `-d` names its section.
    IfNamed,
}
use Shown::{Always, IfNamed};

fn whole(number: f64) -> Cell {
    count(number as u64)
}

/// Newer GPUs state a limit as a margin, and older ones as a temperature.
macro_rules! limit {
    ($label:literal, $tag:literal, $field:literal) => {
        Either(
            |gpu| gpu.read(concat!($field, ".tlimit")).is_ok(),
            &[item(
                concat!($label, " T.Limit Temp"),
                concat!($tag, "_tlimit_threshold"),
                concat!($field, ".tlimit"),
            )],
            &[item(concat!($label, " Temp"), concat!($tag, "_threshold"), $field)],
        )
    };
}

macro_rules! power {
    ($label:literal, $tag:literal, $prefix:literal) => {
        Group(
            $label,
            $tag,
            &[
                item("", "power_state", "pstate"),
                item("Average Power Draw", "average_power_draw", concat!($prefix, "power.draw.average")),
                item(
                    "Instantaneous Power Draw",
                    "instant_power_draw",
                    concat!($prefix, "power.draw.instant"),
                ),
                item("Current Power Limit", "current_power_limit", concat!($prefix, "enforced.power.limit")),
                item("Requested Power Limit", "requested_power_limit", concat!($prefix, "power.limit")),
                item("Default Power Limit", "default_power_limit", concat!($prefix, "power.default_limit")),
                item("Min Power Limit", "min_power_limit", concat!($prefix, "power.min_limit")),
                item("Max Power Limit", "max_power_limit", concat!($prefix, "power.max_limit")),
            ],
        )
    };
}

/// Each part has the name by which `-d` chooses it, if there is one.
#[rustfmt::skip]
pub const PARTS: &[(&str, Shown, &[Entry])] = &[
    ("", Always, &[
        item("Product Name", "product_name", "name"),
        item("Product Brand", "product_brand", "brand"),
        item("Product Architecture", "product_architecture", "architecture"),
        item("Display Mode", "display_mode", "display_mode"),
        item("Display Attached", "display_attached", "display_attached"),
        item("Display Active", "display_active", "display_active"),
        item("Persistence Mode", "persistence_mode", "persistence_mode"),
        item("Addressing Mode", "addressing_mode", "addressing_mode"),
        Either(|gpu| matches!(gpu.device.virtualization_mode(), Ok(GpuVirtualizationMode::HostVgpu)), VGPU_HOST, &[]),
        Group("MIG Mode", "mig_mode", &[
            item("Current", "current_mig", "mig.mode.current"),
            item("Pending", "pending_mig", "mig.mode.pending"),
        ]),
        Made("", "mig_devices", lists::instances),
    ]),
    ("ACCOUNTING", Always, &[
        item("Accounting Mode", "accounting_mode", "accounting.mode"),
        item("Accounting Mode Buffer Size", "accounting_mode_buffer_size", "accounting.buffer_size"),
    ]),
    ("", Always, BOARD),
    ("GSP_FIRMWARE_VERSION", Always, &[item("GSP Firmware Version", "gsp_firmware_version", "gsp.version")]),
    ("", Always, &[
        Group("IBMNPU", "ibmnpu", &[item("Relaxed Ordering Mode", "relaxed_ordering_mode", "private")]),
        Group("PCI", "pci", PCI),
        item("Fan Speed", "fan_speed", "fan.speed"),
    ]),
    ("PERFORMANCE", Always, PERFORMANCE),
    ("MEMORY", Always, &[
        Group("FB Memory Usage", "fb_memory_usage", &[
            item("Total", "total", "memory.total"),
            item("Reserved", "reserved", "memory.reserved"),
            item("Used", "used", "memory.used"),
            item("Free", "free", "memory.free"),
        ]),
        Group("BAR1 Memory Usage", "bar1_memory_usage", &[
            item("Total", "total", "bar1.total"),
            item("Used", "used", "bar1.used"),
            item("Free", "free", "bar1.free"),
        ]),
        Group("Conf Compute Protected Memory Usage", "cc_protected_memory_usage", &[
            item("Total", "total", "protected_memory.total"),
            item("Used", "used", "protected_memory.used"),
            item("Free", "free", "protected_memory.free"),
        ]),
    ]),
    ("COMPUTE", Always, &[item("Compute Mode", "compute_mode", "compute_mode")]),
    ("UTILIZATION", Always, &[Group("Utilization", "utilization", &[
        item("GPU", "gpu_util", "utilization.gpu"),
        item("Memory", "memory_util", "utilization.memory"),
        item("Encoder", "encoder_util", "utilization.encoder"),
        item("Decoder", "decoder_util", "utilization.decoder"),
        item("JPEG", "jpeg_util", "utilization.jpeg"),
        item("OFA", "ofa_util", "utilization.ofa"),
    ])]),
    ("UTILIZATION", IfNamed, &[
        Made("GPU Utilization Samples", "", |gpu| samples(gpu, 1, whole, " %")),
        Made("Memory Utilization Samples", "", |gpu| samples(gpu, 2, whole, " %")),
        Made("ENC Utilization Samples", "", |gpu| samples(gpu, 3, whole, " %")),
        Made("DEC Utilization Samples", "", |gpu| samples(gpu, 4, whole, " %")),
        Made("JPG Utilization Samples", "", |gpu| samples(gpu, 8, whole, " %")),
        Made("OFA Utilization Samples", "", |gpu| samples(gpu, 9, whole, " %")),
    ]),
    ("ENCODER_STATS", Always, &[Group("Encoder Stats", "encoder_stats", &[
        item("Active Sessions", "session_count", "encoder.stats.sessionCount"),
        item("Average FPS", "average_fps", "encoder.stats.averageFps"),
        item("Average Latency", "average_latency", "encoder.stats.averageLatency"),
    ])]),
    ("FBC_STATS", Always, &[Group("FBC Stats", "fbc_stats", &[
        item("Active Sessions", "session_count", "fbc.sessions"),
        item("Average FPS", "average_fps", "fbc.fps"),
        item("Average Latency", "average_latency", "fbc.latency"),
    ])]),
    ("", Always, &[Group("DRAM Encryption Mode", "dram_encryption_mode", &[
        item("Current", "current_dram_encryption", "dramEncryption.mode.current"),
        item("Pending", "pending_dram_encryption", "dramEncryption.mode.pending"),
    ])]),
    ("ECC", Always, ECC),
    ("PAGE_RETIREMENT", Always, &[Group("Retired Pages", "retired_pages", &[
        Group("", "multiple_single_bit_retirement", &[
            item("Single Bit ECC", "retired_count", "retired_pages.sbe"),
            Made("", "retired_pagelist", |gpu| lists::retired(gpu, RetirementCause::MultipleSingleBitEccErrors)),
        ]),
        Group("", "double_bit_retirement", &[
            item("Double Bit ECC", "retired_count", "retired_pages.dbe"),
            Made("", "retired_pagelist", |gpu| lists::retired(gpu, RetirementCause::DoubleBitEccError)),
        ]),
        item("Pending Page Blacklist", "pending_blacklist", "retired_pages.pending"),
        item("", "pending_retirement", "retired_pages.pending"),
    ])]),
    ("ROW_REMAPPER", Always, &[Either(|gpu| gpu.read("remapped_rows.correctable").is_ok(),
        &[Group("Remapped Rows", "remapped_rows", REMAPPED)],
        &[item("Remapped Rows", "remapped_rows", "remapped_rows.correctable")],
    )]),
    ("TEMPERATURE", Always, &[Group("Temperature", "temperature", &[
        suffixed("GPU Current Temp", "gpu_temp", "temperature.gpu", " C"),
        suffixed("GPU T.Limit Temp", "gpu_temp_tlimit", "temperature.gpu.tlimit", " C"),
        limit!("GPU Shutdown", "gpu_temp_max", "temperature.shutdown"),
        limit!("GPU Slowdown", "gpu_temp_slow", "temperature.slowdown"),
        limit!("GPU Max Operating", "gpu_temp_max_gpu", "temperature.gpu_max"),
        item("GPU Target Temperature", "gpu_target_temperature", "temperature.target"),
        suffixed("Memory Current Temp", "memory_temp", "temperature.memory", " C"),
        limit!("Memory Max Operating", "gpu_temp_max_mem", "temperature.memory_max"),
    ])]),
    ("SUPPORTED_GPU_TARGET_TEMP", IfNamed, &[Group("Supported GPU_TARGET_TEMP", "supported_gpu_target_temp", &[
        item("Min", "gpu_target_temp_min", "temperature.target.min"),
        item("Max", "gpu_target_temp_max", "temperature.target.max"),
    ])]),
    ("POWER", Always, &[power!("GPU Power Readings", "gpu_power_readings", "")]),
    ("POWER", IfNamed, &[Made("Power Samples", "", |gpu| samples(gpu, 0, watts, " W"))]),
    ("POWER", Always, &[
        Group("GPU Memory Power Readings ", "gpu_memory_power_readings", &[
            item("Average Power Draw", "average_power_draw", "memory.power.draw.average"),
            item("Instantaneous Power Draw", "instant_power_draw", "memory.power.draw.instant"),
        ]),
        power!("Module Power Readings", "module_power_readings", "module."),
    ]),
    ("POWER_SMOOTHING", Always, &[Either(|gpu| gpu.read("power_smoothing.enabled").is_ok(),
        &[Group("Power Smoothing", "power_smoothing", SMOOTHING)],
        &[item("Power Smoothing", "power_smoothing", "power_smoothing.enabled")],
    )]),
    ("POWER_PROFILES", Always, &[Group("Workload Power Profiles", "power_profiles", &[
        item("Requested Profiles", "power_profile_requested_profiles", "power.profiles.requested"),
        item("Enforced Profiles", "power_profile_enforced_profiles", "power.profiles.enforced"),
    ])]),
    ("CLOCK", Always, CLOCKS),
    ("CLOCK", IfNamed, &[
        Made("SM Clock Samples", "", |gpu| samples(gpu, 5, whole, " MHz")),
        Made("Memory Clock Samples", "", |gpu| samples(gpu, 6, whole, " MHz")),
    ]),
    ("CLOCK", Always, &[Group("Clock Policy", "clock_policy", &[
        item("Auto Boost", "auto_boost", "clocks.auto_boost"),
        item("Auto Boost Default", "auto_boost_default", "clocks.auto_boost.default"),
    ])]),
    // nvidia-smi still accepts this name, and prints nothing for it.
    ("VOLTAGE", Always, &[]),
    ("", Always, &[Group("Fabric", "fabric", FABRIC)]),
    ("SUPPORTED_CLOCKS", IfNamed, &[Made("Supported Clocks", "supported_clocks", lists::supported_clocks)]),
    ("PIDS", Always, &[Made("Processes", "processes", lists::running)]),
    ("ACCOUNTING", IfNamed, &[Made("Accounted Processes", "accounted_processes", lists::accounted)]),
    ("", Always, &[Group("Capabilities", "capabilities", &[item("EGM", "egm", "egm")])]),
];
