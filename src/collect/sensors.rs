//! A GPU's lesser readings. Any that fails is simply absent.

use nvml_wrapper::Device;
use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::{Clock, EccCounter, MemoryError};

use super::traffic::Meter;
use crate::sample::Sensors;

/// Those that seldom change, and whether there is a fan to read.
pub fn seldom(device: &Device) -> Sensors {
    let ecc_enabled = device.is_ecc_enabled().ok().map(|mode| mode.currently_enabled);
    let errors = |kind| {
        ecc_enabled
            .filter(|&enabled| enabled)
            .and_then(|_| device.total_ecc_errors(kind, EccCounter::Volatile).ok())
    };
    Sensors {
        fan_percent: device.fan_speed(0).ok(),
        ecc_enabled,
        ecc_corrected: errors(MemoryError::Corrected),
        ecc_uncorrected: errors(MemoryError::Uncorrected),
        ..Sensors::default()
    }
}

/// With no `meter`, only throttling is read.
pub fn read(device: &Device, seldom: &Sensors, meter: Option<&Meter>) -> Sensors {
    // An idle GPU slows its clocks too, and that is not throttling.
    let words = [
        (ThrottleReasons::APPLICATIONS_CLOCKS_SETTING, "a clock setting"),
        (ThrottleReasons::SW_POWER_CAP, "the power cap"),
        (ThrottleReasons::SW_THERMAL_SLOWDOWN | ThrottleReasons::HW_THERMAL_SLOWDOWN, "heat"),
        (ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN, "the power supply's brake"),
        (ThrottleReasons::HW_SLOWDOWN, "a hardware slowdown"),
        (ThrottleReasons::SYNC_BOOST, "a slower GPU in its sync group"),
        (ThrottleReasons::DISPLAY_CLOCK_SETTING, "the display's clock"),
    ];
    let in_words = |active: ThrottleReasons| {
        words
            .iter()
            .filter(|(reason, _)| active.intersects(*reason))
            .map(|&(_, words)| words.into())
            .collect()
    };
    let throttled_by = device.current_throttle_reasons().ok().map(in_words);
    let Some(meter) = meter else { return Sensors { throttled_by, ..Sensors::default() } };
    Sensors {
        fan_percent: seldom.fan_percent.and_then(|_| device.fan_speed(0).ok()),
        pcie: meter.pcie,
        nvlink: meter.nvlink,
        sm_clock_mhz: device.clock_info(Clock::SM).ok(),
        memory_clock_mhz: device.clock_info(Clock::Memory).ok(),
        performance_state: device
            .performance_state()
            .ok()
            .map(|state| state.as_c())
            .filter(|&state| state < 16),
        throttled_by,
        encoder_percent: device.encoder_utilization().ok().map(|use_of| use_of.utilization),
        decoder_percent: device.decoder_utilization().ok().map(|use_of| use_of.utilization),
        ..seldom.clone()
    }
}
