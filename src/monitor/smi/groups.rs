//! The longer groups of `-q`, which `layout` puts in order. They are written in the language of `outline`.

use super::gpu::Gpu;
use super::outline::Entry::{self, Blank, Either, Group};
use super::outline::{item, suffixed};
use super::value::Value;
use crate::monitor::nvml::{Device, DeviceArchitecture};

fn has_architecture(gpu: &Gpu, test: fn(DeviceArchitecture) -> bool) -> bool {
    gpu.device.architecture().is_ok_and(test)
}

/// Older GPUs answer the query too, with values that mean nothing.
fn knows_its_platform(gpu: &Gpu) -> bool {
    has_architecture(gpu, |it| it == DeviceArchitecture::Blackwell)
}

/// From Turing on, errors are counted for SRAM and DRAM, and no longer for each part of the chip.
fn counts_errors_by_part(gpu: &Gpu) -> bool {
    use DeviceArchitecture::{Kepler, Maxwell, Pascal, Volta};
    has_architecture(gpu, |it| matches!(it, Kepler | Maxwell | Pascal | Volta))
}

fn details_sram(gpu: &Gpu) -> bool {
    gpu.once(Device::sram_errors).is_ok()
}

fn has_ecc(gpu: &Gpu) -> bool {
    matches!(gpu.read("ecc.mode.current"), Ok(Value::Flag(true, _)))
}

macro_rules! ecc_parts {
    ($label:literal, $tag:literal, $name:expr) => {
        ecc_parts!($label, $tag, $name; "Device Memory" device_memory, "Register File" register_file,
            "L1 Cache" l1_cache, "L2 Cache" l2_cache, "Texture Memory" texture_memory, "Texture Shared" texture_shm,
            "CBU" cbu, "Total" total)
    };
    ($label:literal, $tag:literal, $name:expr; $($part_label:literal $part:ident),+) => {
        Group($label, $tag, &[$(item($part_label, stringify!($part), concat!($name, ".", stringify!($part)))),+])
    };
}

/// The errors of one span, in whichever of the three layouts the GPU has.
macro_rules! ecc {
    ($label:literal, $span:literal $(, $more:expr)?) => {
        Group($label, $span, &[Either(counts_errors_by_part, &[
            ecc_parts!("Single Bit            ", "single_bit", concat!("ecc.errors.corrected.", $span)),
            ecc_parts!("Double Bit            ", "double_bit", concat!("ecc.errors.uncorrected.", $span)),
        ], &[
            item("SRAM Correctable", "sram_correctable", concat!("ecc.errors.corrected.", $span, ".sram")),
            Either(details_sram, &[
                item("SRAM Uncorrectable Parity", "sram_uncorrectable_parity",
                    concat!("ecc.errors.uncorrected.", $span, ".sram.parity")),
                item("SRAM Uncorrectable SEC-DED", "sram_uncorrectable_secded",
                    concat!("ecc.errors.uncorrected.", $span, ".sram.secded")),
            ], &[
                item("SRAM Uncorrectable", "sram_uncorrectable", concat!("ecc.errors.uncorrected.", $span, ".sram")),
            ]),
            item("DRAM Correctable", "dram_correctable", concat!("ecc.errors.corrected.", $span, ".dram")),
            item("DRAM Uncorrectable", "dram_uncorrectable", concat!("ecc.errors.uncorrected.", $span, ".dram")),
            $(Either(details_sram, &[$more], &[]))?
        ])])
    };
}

/// A line of power smoothing, whose tags and fields all begin alike. Those of a profile go on with its name.
macro_rules! smoothing {
    ($profile:literal: $label:literal, $tag:literal, $field:literal $(, $suffix:literal)?) => {
        smoothing!($label, concat!($profile, "_", $tag), concat!($profile, ".", $field) $(, $suffix)?)
    };
    ($label:literal, $tag:expr, $field:expr $(, $suffix:literal)?) => {
        Entry::Item($label, concat!("power_smoothing_", $tag), concat!("power_smoothing.", $field),
            [$(Some($suffix),)? None][0])
    };
}

macro_rules! smoothing_profile {
    ($name:literal, $offset_tag:literal) => {
        &[
            smoothing!($name: "% TMP Floor", "percent_tmp_floor", "floor", "%"),
            smoothing!($name: "Ramp Up Rate", "ramp_up_rate", "up"),
            smoothing!($name: "Ramp Down Rate", "ramp_down_rate", "down"),
            smoothing!($name: "Ramp Down Hysteresis", "ramp_down_hysteresis", "hysteresis"),
            smoothing!($name: "Secondary Power Floor", "secondary_power_floor", "secondary_power_floor"),
            smoothing!($name: "Primary Floor Activation Window Multiplier",
                "primary_floor_activation_window_multiplier", "primary_floor_act_window_multiplier"),
            smoothing!($name: "Primary Floor Target Window Multiplier",
                "primary_floor_target_window_multiplier", "primary_floor_tar_window_multiplier"),
            smoothing!($name: "Primary Floor Activation Offset", $offset_tag, "primary_floor_act_offset"),
        ]
    };
}

#[rustfmt::skip]
pub const VGPU_HOST: &[Entry] = &[Group("vGPU Device Capability", "vgpu_device_capability", &[
    item("Fractional Multi-vGPU", "fractional_multiVgpu", "vgpu_device_capability.fractional_multiVgpu"),
    item("Heterogeneous Time-Slice Profiles", "heterogeneous_timeSlice_profile",
        "vgpu_device_capability.heterogeneous_timeSlice_profile"),
    item("Heterogeneous Time-Slice Sizes", "heterogeneous_timeSlice_sizes",
        "vgpu_device_capability.heterogeneous_timeSlice_sizes"),
    item("Homogeneous Placements", "homogeneous_placements", "vgpu_device_capability.homogeneous_placements"),
    item("MIG Time-Slicing", "mig_timeSlicing", "vgpu_device_capability.mig_timeSlicing"),
    item("MIG Time-Slicing Mode", "mig_timeSlicing_mode", "vgpu_device_capability.mig_timeSlicing_mode"),
])];

#[rustfmt::skip]
pub const BOARD: &[Entry] = &[
    Group("Driver Model", "driver_model", &[
        item("Current", "current_dm", "driver_model.current"),
        item("Pending", "pending_dm", "driver_model.pending"),
    ]),
    item("Serial Number", "serial", "serial"),
    item("GPU UUID", "uuid", "uuid"),
    item("GPU PDI", "pdi", "pdi"),
    item("Minor Number", "minor_number", "minor_number"),
    item("VBIOS Version", "vbios_version", "vbios_version"),
    item("MultiGPU Board", "multigpu_board", "board.multi_gpu"),
    item("Board ID", "board_id", "board.id"),
    item("Board Part Number", "board_part_number", "board.part_number"),
    item("GPU Part Number", "gpu_part_number", "private"),
    item("FRU Part Number", "gpu_fru_part_number", "private"),
    Group("Platform Info", "platformInfo", &[
        Blank(knows_its_platform, &[
            item("Chassis Serial Number", "chassis_serial_number", "platform.chassis_serial_number"),
            item("Slot Number", "slot_number", "platform.slot_number"),
            item("Tray Index", "tray_index", "platform.tray_index"),
            item("Host ID", "host_id", "platform.host_id"),
            item("Peer Type", "peer_type", "platform.peer_type"),
        ]),
        item("Module Id", "module_id", "module_id"),
        Blank(knows_its_platform, &[item("GPU Fabric GUID", "gpu_fabric_guid", "platform.gpu_fabric_guid")]),
    ]),
    Group("Inforom Version", "inforom_version", &[
        item("Image Version", "img_version", "inforom.img"),
        item("OEM Object", "oem_object", "inforom.oem"),
        item("ECC Object", "ecc_object", "inforom.ecc"),
        item("Power Management Object", "pwr_object", "inforom.pwr"),
    ]),
    Group("Inforom BBX Object Flush", "inforom_bbx_flush", &[
        item("Latest Timestamp", "latest_timestamp", "bbx.time"),
        item("Latest Duration", "latest_duration", "bbx.duration"),
    ]),
    Group("GPU Operation Mode", "gpu_operation_mode", &[
        item("Current", "current_gom", "gom.current"),
        item("Pending", "pending_gom", "gom.pending"),
    ]),
    item("GPU C2C Mode", "c2c_mode", "c2c.mode"),
    Group("GPU Virtualization Mode", "gpu_virtualization_mode", &[
        item("Virtualization Mode", "virtualization_mode", "virtualization"),
        item("Host VGPU Mode", "host_vgpu_mode", "vgpu.host_mode"),
        item("vGPU Heterogeneous Mode", "vgpu_heterogeneous_mode", "vgpu.heterogeneous"),
    ]),
    Either(|gpu| gpu.read("vgpu.product").is_ok(), &[
        Group("vGPU Software Licensed Product", "vgpu_software_licensed_product", &[
            item("Product Name", "licensed_product_name", "vgpu.product"),
            item("License Status", "license_status", "vgpu.licence"),
        ]),
    ], &[]),
    item("GPU Recovery Action", "gpu_recovery_action", "gpu_recovery_action"),
];

#[rustfmt::skip]
pub const PCI: &[Entry] = &[
    item("Bus", "pci_bus", "pci.bus"),
    item("Device", "pci_device", "pci.device"),
    item("Domain", "pci_domain", "pci.domain"),
    item("Base Classcode", "pci_base_class", "pci.baseClass"),
    item("Sub Classcode", "pci_sub_class", "pci.subClass"),
    item("Device Id", "pci_device_id", "pci.device_id"),
    item("Bus Id", "pci_bus_id", "pci.bus_id"),
    item("Sub System Id", "pci_sub_system_id", "pci.sub_device_id"),
    Group("GPU Link Info", "pci_gpu_link_info", &[
        Group("PCIe Generation", "pcie_gen", &[
            item("Max", "max_link_gen", "pcie.link.gen.max"),
            item("Current", "current_link_gen", "pcie.link.gen.current"),
            item("Device Current", "device_current_link_gen", "pcie.link.gen.gpucurrent"),
            item("Device Max", "max_device_link_gen", "pcie.link.gen.gpumax"),
            item("Host Max", "max_host_link_gen", "pcie.link.gen.hostmax"),
        ]),
        Group("Link Width", "link_widths", &[
            suffixed("Max", "max_link_width", "pcie.link.width.max", "x"),
            suffixed("Current", "current_link_width", "pcie.link.width.current", "x"),
        ]),
    ]),
    Group("Bridge Chip", "pci_bridge_chip", &[
        item("Type", "bridge_chip_type", "bridge.type"),
        item("Firmware", "bridge_chip_fw", "bridge.firmware"),
    ]),
    item("Replays Since Reset", "replay_counter", "pcie.replays"),
    item("Replay Number Rollovers", "replay_rollover_counter", "pcie.rollovers"),
    item("Tx Throughput", "tx_util", "pcie.sent"),
    item("Rx Throughput", "rx_util", "pcie.received"),
    item("Atomic Caps Outbound", "atomic_caps_outbound", "pcie.atomics.outbound"),
    item("Atomic Caps Inbound", "atomic_caps_inbound", "pcie.atomics.inbound"),
];

#[rustfmt::skip]
pub const PERFORMANCE: &[Entry] = &[
    item("Performance State", "performance_state", "pstate"),
    Group("Clocks Event Reasons", "clocks_event_reasons", &[
        item("Idle", "clocks_event_reason_gpu_idle", "clocks_event_reasons.gpu_idle"),
        item("Applications Clocks Setting", "clocks_event_reason_applications_clocks_setting",
            "clocks_event_reasons.applications_clocks_setting"),
        item("SW Power Cap", "clocks_event_reason_sw_power_cap", "clocks_event_reasons.sw_power_cap"),
        item("HW Slowdown", "clocks_event_reason_hw_slowdown", "clocks_event_reasons.hw_slowdown"),
        item("    HW Thermal Slowdown", "clocks_event_reason_hw_thermal_slowdown",
            "clocks_event_reasons.hw_thermal_slowdown"),
        item("    HW Power Brake Slowdown", "clocks_event_reason_hw_power_brake_slowdown",
            "clocks_event_reasons.hw_power_brake_slowdown"),
        item("Sync Boost", "clocks_event_reason_sync_boost", "clocks_event_reasons.sync_boost"),
        item("SW Thermal Slowdown", "clocks_event_reason_sw_thermal_slowdown",
            "clocks_event_reasons.sw_thermal_slowdown"),
        item("Display Clock Setting", "clocks_event_reason_display_clocks_setting", "clocks_event_reasons.display"),
    ]),
    Group("Clocks Event Reasons Counters", "clocks_event_reasons_counters", &[
        item("SW Power Capping", "clocks_event_reasons_counters_sw_power_cap",
            "clocks_event_reasons_counters.sw_power_cap"),
        item("Sync Boost", "clocks_event_reasons_counters_sync_boost", "clocks_event_reasons_counters.sync_boost"),
        item("SW Thermal Slowdown", "clocks_event_reasons_counters_sw_therm_slowdown",
            "clocks_event_reasons_counters.sw_thermal_slowdown"),
        item("HW Thermal Slowdown", "clocks_event_reasons_counters_hw_therm_slowdown",
            "clocks_event_reasons_counters.hw_thermal_slowdown"),
        item("HW Power Braking", "clocks_event_reasons_counters_hw_power_brake",
            "clocks_event_reasons_counters.hw_power_brake_slowdown"),
    ]),
    item("Sparse Operation Mode", "sparse_operation_mode", "private"),
];

#[rustfmt::skip]
pub const ECC: &[Entry] = &[
    Group("ECC Mode", "ecc_mode", &[
        item("Current", "current_ecc", "ecc.mode.current"),
        item("Pending", "pending_ecc", "ecc.mode.pending"),
    ]),
    Group("ECC Errors", "ecc_errors", &[
        // With ECC off, the driver counts nothing and still answers with zeros for the SRAM.
        Blank(has_ecc, &[
            ecc!("Volatile", "volatile"),
            ecc!("Aggregate", "aggregate", item("SRAM Threshold Exceeded", "sram_threshold_exceeded",
                "ecc.errors.uncorrected.aggregate.sram.thresholdExceeded")),
            Either(details_sram, &[
                Group("Aggregate Uncorrectable SRAM Sources", "aggregate_uncorrectable_sram_sources", &[
                    item("SRAM L2", "sram_l2", "ecc.errors.uncorrected.aggregate.sram.l2"),
                    item("SRAM SM", "sram_sm", "ecc.errors.uncorrected.aggregate.sram.sm"),
                    item("SRAM Microcontroller", "sram_microcontroller", "ecc.errors.uncorrected.aggregate.sram.mcu"),
                    item("SRAM PCIE", "sram_pcie", "ecc.errors.uncorrected.aggregate.sram.pcie"),
                    item("SRAM Other", "sram_other", "ecc.errors.uncorrected.aggregate.sram.other"),
                ]),
            ], &[]),
        ]),
        item("Channel Repair Pending", "channel_repair_pending", "repair.channel"),
        item("TPC Repair Pending", "tpc_repair_pending", "repair.tpc"),
        item("Unrepairable Memory", "unrepairable_memory", "repair.impossible"),
    ]),
];

#[rustfmt::skip]
pub const REMAPPED: &[Entry] = &[
    item("Correctable Error", "remapped_row_corr", "remapped_rows.correctable"),
    item("Inactive Correctable Error", "remapped_row_corr_inactive", "remapped_rows.correctable_inactive"),
    item("Uncorrectable Error", "remapped_row_unc", "remapped_rows.uncorrectable"),
    item("Inactive Uncorrectable Error", "remapped_row_unc_inactive", "remapped_rows.uncorrectable_inactive"),
    item("Pending", "remapped_row_pending", "remapped_rows.pending"),
    item("Remapping Failure Occurred", "remapped_row_failure", "remapped_rows.failure"),
    Either(|gpu| gpu.once(Device::remap_histogram).is_ok(), &[
        Group("Bank Remap Availability Histogram", "row_remapper_histogram", &[
            suffixed("Max", "row_remapper_histogram_max", "remapped_rows.histogram.max", " bank(s)"),
            suffixed("High", "row_remapper_histogram_high", "remapped_rows.histogram.high", " bank(s)"),
            suffixed("Partial", "row_remapper_histogram_partial", "remapped_rows.histogram.partial", " bank(s)"),
            suffixed("Low", "row_remapper_histogram_low", "remapped_rows.histogram.low", " bank(s)"),
            suffixed("None", "row_remapper_histogram_none", "remapped_rows.histogram.none", " bank(s)"),
        ]),
    ], &[item("Bank Remap Availability Histogram", "row_remapper_histogram", "remapped_rows.histogram.max")]),
];

#[rustfmt::skip]
pub const SMOOTHING: &[Entry] = &[
    smoothing!("Enabled", "enabled", "enabled"),
    smoothing!("Delayed Power Smoothing Supported", "delayed_power_smoothing_supported",
        "delayed_power_smoothing_supported"),
    smoothing!("Privilege Level", "priv_level", "privilege"),
    smoothing!("Immediate Ramp Down", "imm_ramp_down", "immediate"),
    smoothing!("Current TMP", "curr_tmp", "ceiling"),
    smoothing!("Current TMP Floor", "curr_tmp_floor", "floor"),
    smoothing!("Max % TMP Floor", "max_percent_tmp_floor", "floor.max", "%"),
    smoothing!("Min % TMP Floor", "min_percent_tmp_floor", "floor.min", "%"),
    smoothing!("HW Lifetime % Remaining", "hw_circuitry_percent_lifetime_remaining", "lifetime", "%"),
    smoothing!("Current Primary Power Floor", "curr_primary_power_floor", "primary_power_floor"),
    smoothing!("Current Secondary Power Floor", "curr_secondary_power_floor", "secondary_power_floor"),
    smoothing!("Min Primary Floor Activation Offset", "min_primary_floor_activation_offset",
        "min_primary_floor_activation_offset"),
    smoothing!("Min Primary Floor Activation Point", "min_primary_floor_activation_point",
        "min_primary_floor_activation_point"),
    smoothing!("Window Multiplier", "window_multiplier", "window_multiplier"),
    smoothing!("Number of Preset Profiles", "num_preset_profiles", "profiles"),
    // The misspelt tag is nvidia-smi's.
    Group("Current Profile", "power_smoothing_current_profile",
        smoothing_profile!("curr_profile", "primary_floor_activatin_offset")),
    smoothing!("Active Preset Profile Number", "active_profile", "profile"),
    Group("Admin Overrides", "power_smoothing_admin_overrides",
        smoothing_profile!("admin_override", "primary_floor_activation_offset")),
];

#[rustfmt::skip]
pub const CLOCKS: &[Entry] = &[
    Group("Clocks", "clocks", &[
        item("Graphics", "graphics_clock", "clocks.gr"),
        item("SM", "sm_clock", "clocks.sm"),
        item("Memory", "mem_clock", "clocks.mem"),
        item("Video", "video_clock", "clocks.video"),
    ]),
    Group("Applications Clocks", "applications_clocks", &[
        item("Graphics", "graphics_clock", "clocks.applications.gr"),
        item("Memory", "mem_clock", "clocks.applications.mem"),
    ]),
    Group("Default Applications Clocks", "default_applications_clocks", &[
        item("Graphics", "graphics_clock", "clocks.default_applications.gr"),
        item("Memory", "mem_clock", "clocks.default_applications.mem"),
    ]),
    Group("Deferred Clocks", "deferred_clocks", &[item("Memory", "mem_clock", "private")]),
    Group("Max Clocks", "max_clocks", &[
        item("Graphics", "graphics_clock", "clocks.max.gr"),
        item("SM", "sm_clock", "clocks.max.sm"),
        item("Memory", "mem_clock", "clocks.max.mem"),
        item("Video", "video_clock", "clocks.max.video"),
    ]),
    Group("Max Customer Boost Clocks", "max_customer_boost_clocks", &[
        item("Graphics", "graphics_clock", "clocks.max.boost"),
    ]),
];

#[rustfmt::skip]
pub const FABRIC: &[Entry] = &[
    item("State", "state", "fabric.state"),
    item("Status", "status", "fabric.status"),
    item("CliqueId", "cliqueId", "fabric.cliqueId"),
    item("ClusterUUID", "clusterUuid", "fabric.clusterUuid"),
    Group("Health", "health", &[
        item("Summary", "summary", "fabric.health.summary"),
        item("Bandwidth", "bandwidth", "fabric.health.bandwidth"),
        item("Route Recovery in progress", "route_recovery_in_progress", "fabric.health.route_recovery_in_progress"),
        item("Route Unhealthy", "route_unhealthy", "fabric.health.route_unhealthy"),
        item("Access Timeout Recovery", "access_timeout_recovery", "fabric.health.access_timeout_recovery"),
        item("Incorrect Configuration", "incorrect_configuration", "fabric.health.incorrect_configuration"),
        item("Partition Assigned", "partition_assigned", "fabric.health.partition_assigned"),
    ]),
];
