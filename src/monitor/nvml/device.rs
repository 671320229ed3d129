//! The driver's library, and a GPU or a MIG instance with the readings that the wrapper gets right. The rest are in `raw`, and the
//! process lists in `processes`.
//!
//! Only the methods named here are passed on, so no user can reach those of the wrapper that change a setting.

use std::fmt::Display;

use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::*;
use nvml_wrapper::enums::device::{DeviceArchitecture, SampleValue};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::*;
use nvml_wrapper::structs::device::*;

use super::pages;

/// A value, or why it is unknown.
pub type Reading<T> = Result<T, NvmlError>;

pub struct Device {
    pub(super) inner: nvml_wrapper::Device<'static>,
    /// For a MIG instance, this is its GPU's.
    pub index: u32,
}

/// Passes on the wrapper's methods, which are grouped by the type that they give.
macro_rules! readings {
    ($($type:ty: $($name:ident($($argument:ident: $kind:ty),*)),+;)+) => {
        impl Device {$($(
            pub fn $name(&self $(, $argument: $kind)*) -> Reading<$type> {
                self.logged(stringify!($name), self.inner.$name($($argument),*))
            }
        )+)+}
    };
}

readings! {
    String: name(), uuid(), serial(), vbios_version(), info_rom_image_version(), info_rom_version(of: InfoRom),
        board_part_number(), gsp_firmware_version();
    (): validate_info_rom();
    bool: is_display_connected(), is_display_active(), is_in_persistent_mode(), is_accounting_enabled(),
        are_pages_pending_retired(), is_multi_gpu_board();
    u32: minor_number(), accounting_buffer_size(), fan_speed(fan: u32), mig_device_count(),
        temperature(sensor: TemperatureSensor), temperature_threshold(threshold: TemperatureThreshold),
        power_usage(), enforced_power_limit(), power_management_limit(), power_management_limit_default(),
        clock_info(clock: Clock), max_clock_info(clock: Clock),
        applications_clock(clock: Clock), default_applications_clock(clock: Clock),
        current_pcie_link_gen(), max_pcie_link_gen(), current_pcie_link_width(), max_pcie_link_width(),
        pcie_replay_counter(), pcie_throughput(counter: PcieUtilCounter),
        board_id(), numa_node_id(), max_customer_boost_clock(clock: Clock);
    u64: total_ecc_errors(kind: MemoryError, span: EccCounter),
        memory_error_counter(kind: MemoryError, span: EccCounter, place: MemoryLocation);
    AccountingStats: accounting_stats_for(pid: u32);
    AutoBoostClocksEnabledInfo: auto_boosted_clocks_enabled();
    BAR1MemoryInfo: bar1_memory_info();
    Brand: brand();
    ComputeMode: compute_mode();
    CudaComputeCapability: cuda_compute_capability();
    DeviceArchitecture: architecture();
    DeviceAttributes: attributes();
    EccModeState: is_ecc_enabled();
    EncoderStats: encoder_stats();
    FbcStats: fbc_stats();
    GpuVirtualizationMode: virtualization_mode();
    GspFirmwareMode: gsp_firmware_mode();
    HostVgpuMode: vgpu_host_mode();
    BridgeChipHierarchy: bridge_chip_info();
    MigMode: mig_mode();
    OperationModeState: gpu_operation_mode();
    PciInfo: pci_info();
    PerformanceState: performance_state();
    PowerManagementConstraints: power_management_limit_constraints();
    Utilization: utilization_rates();
    UtilizationInfo: encoder_utilization(), decoder_utilization();
    Vec<u32>: accounting_pids(), supported_memory_clocks();
    Vec<ProcessUtilizationSample>: process_utilization_stats(since_us: u64);
    Vec<RetiredPage>: retired_pages(cause: RetirementCause);
}

impl Device {
    pub fn is_mig(&self) -> Reading<bool> {
        Ok(self.mig_mode()?.current == 1)
    }

    /// The MIG instances of a GPU that is in that mode, each with its number.
    pub fn instances(&self) -> Reading<Vec<(u32, Self)>> {
        let mut instances = Vec::new();
        for number in 0..optional(self.mig_device_count())?.unwrap_or(0).min(64) {
            let found = optional(self.inner.mig_device_by_index(number))?;
            instances.extend(found.map(|inner| (number, Self { inner, index: self.index })));
        }
        Ok(instances)
    }

    /// Nanoseconds slowed for one reason.
    pub fn throttled_ns(&self, id: u32) -> Reading<u64> {
        match self.renumbered(id)? {
            SampleValue::U64(nanoseconds) => Ok(nanoseconds),
            _ => Err(NvmlError::NotSupported),
        }
    }

    /// One of the binding's fields of power smoothing.
    pub fn smoothing(&self, id: u32) -> Reading<f64> {
        match self.renumbered(id)? {
            SampleValue::F64(number) => Ok(number),
            SampleValue::U32(number) => Ok(number.into()),
            SampleValue::U64(number) => Ok(number as f64),
            _ => Err(NvmlError::NotSupported),
        }
    }

    /// Drivers disagree on the ids from 251 to 273, and the wrapper translates them.
    fn renumbered(&self, id: u32) -> Reading<SampleValue> {
        let fields = self.inner.field_values_for(&[FieldId(id)]);
        let value = fields.and_then(|mut fields| fields.pop().ok_or(NvmlError::NotSupported)??.value);
        self.logged(format_args!("field {id}"), value)
    }

    pub(super) fn logged<T>(&self, call: impl Display, reading: Reading<T>) -> Reading<T> {
        logged(format_args!("GPU {}", self.index), call, reading)
    }
}

fn logged<T>(of: impl Display, call: impl Display, reading: Reading<T>) -> Reading<T> {
    reading.inspect_err(|error| {
        crate::monitor::debug_log::once("vramscope::nvml", format_args!("{of}: {call}: {error}"))
    })
}

/// Whether the error condemns the whole GPU, and not just one reading.
pub fn is_fatal(error: &NvmlError) -> bool {
    matches!(error, NvmlError::GpuLost | NvmlError::ResetRequired | NvmlError::IrqIssue)
}

/// A device cgroup's refusal may come as either.
pub fn is_refusal(error: &NvmlError) -> bool {
    matches!(error, NvmlError::NoPermission | NvmlError::OperatingSystem)
}

/// One failed query costs one field. Only a fatal error is passed on.
pub fn optional<T>(reading: Reading<T>) -> Reading<Option<T>> {
    match reading {
        Err(error) if is_fatal(&error) => Err(error),
        other => Ok(other.ok()),
    }
}

pub const LIBRARY: &str = "libnvidia-ml.so.1";

/// The driver's library. It is never shut down: a thread that is stuck in a call may hold it until the process ends.
#[derive(Clone, Copy)]
pub struct Library {
    nvml: &'static Nvml,
    pub count: u32,
}

impl Library {
    /// Opens no GPU yet, as each takes milliseconds.
    pub fn start() -> Reading<Self> {
        pages::prepare();
        let nvml = logged("the driver", "init", Nvml::builder().lib_path(LIBRARY.as_ref()).init())?;
        let nvml = Box::leak(Box::new(nvml));
        Ok(Self { count: logged("the driver", "device_count", nvml.device_count())?, nvml })
    }

    pub fn driver_version(self) -> Reading<String> {
        logged("the driver", "version", self.nvml.sys_driver_version())
    }

    /// `13.0`.
    pub fn cuda_version(self) -> Reading<String> {
        let version = logged("the driver", "cuda_version", self.nvml.sys_cuda_driver_version())?;
        Ok(format!("{}.{}", version / 1000, version % 1000 / 10))
    }

    /// How many S-class enclosures and interface cards for them there are.
    pub fn enclosure_parts(self) -> u32 {
        [self.nvml.unit_count(), self.nvml.hic_count()].into_iter().flatten().sum()
    }

    pub fn has_mixed_vgpus(self) -> Reading<bool> {
        Ok(logged("the driver", "vgpu_capabilities", self.nvml.vgpu_driver_capabilities(0))? != 0)
    }

    /// Opens that GPU alone.
    pub fn device_with(self, uuid: &str) -> Reading<Device> {
        let inner = logged(uuid, "handle", self.nvml.device_by_uuid(uuid))?;
        Ok(Device { index: inner.index().unwrap_or_default(), inner })
    }

    pub fn device(self, index: u32) -> Reading<Device> {
        let inner = logged(format_args!("GPU {index}"), "handle", self.nvml.device_by_index(index))?;
        Ok(Device { inner, index })
    }
}
