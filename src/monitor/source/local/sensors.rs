//! A GPU's lesser readings, which `reader` adds to its sample. Any that fails is simply absent.

use super::traffic::Meter;
use crate::monitor::nvml::{Clock, Device, EccCounter, MemoryError, ThrottleReasons as Reasons};
use crate::monitor::sample::Sensors;
use crate::monitor::text::Text;

const THROTTLE_WORDS: [(u64, &str); 9] = [
    (Reasons::APPLICATIONS_CLOCKS_SETTING.bits(), "a clock setting"),
    (Reasons::SW_POWER_CAP.bits(), "the power cap"),
    (Reasons::SW_THERMAL_SLOWDOWN.bits() | Reasons::HW_THERMAL_SLOWDOWN.bits(), "heat"),
    (Reasons::HW_POWER_BRAKE_SLOWDOWN.bits(), "the power supply's brake"),
    (Reasons::HW_SLOWDOWN.bits(), "a hardware slowdown"),
    (Reasons::SYNC_BOOST.bits(), "a slower GPU in its sync group"),
    (Reasons::DISPLAY_CLOCK_SETTING.bits(), "the display's clock"),
    // These two are newer than the binding.
    (0x200, "the board's limit"),
    (0x400, "the reliability limit"),
];

/// Those that seldom change, and whether there is a fan to read. Without `all`, only the one that
/// calls for a warning is read.
pub fn seldom(device: &Device, all: bool) -> Sensors {
    let errors = |kind| device.total_ecc_errors(kind, EccCounter::Volatile).ok();
    let warning = Sensors { ecc_uncorrected: errors(MemoryError::Uncorrected), ..Sensors::default() };
    if !all {
        return warning;
    }
    Sensors {
        fan_percent: device.fan_speed(0).ok(),
        ecc_enabled: device.is_ecc_enabled().ok().map(|mode| mode.currently_enabled),
        ecc_corrected: errors(MemoryError::Corrected),
        ..warning
    }
}

/// With no `meter`, only throttling is read.
pub fn read(device: &Device, seldom: &Sensors, meter: Option<&Meter>) -> Sensors {
    let throttled_by = device.throttle_reasons().ok().map(in_words);
    let Some(meter) = meter else { return Sensors { throttled_by, ..seldom.clone() } };
    Sensors {
        fan_percent: seldom.fan_percent.and_then(|_| device.fan_speed(0).ok()),
        pcie: meter.pcie,
        nvlink: meter.nvlink,
        sm_clock_mhz: device.clock_info(Clock::SM).ok(),
        memory_clock_mhz: device.clock_info(Clock::Memory).ok(),
        performance_state: device.performance_state().map(|state| state.as_c()).ok().filter(|&n| n < 16),
        throttled_by,
        encoder_percent: device.encoder_utilization().ok().map(|use_of| use_of.utilization),
        decoder_percent: device.decoder_utilization().ok().map(|use_of| use_of.utilization),
        ..seldom.clone()
    }
}

fn in_words(active: u64) -> Vec<Text> {
    // An idle GPU slows its clocks too, and that is not throttling.
    let unknown =
        THROTTLE_WORDS.iter().fold(active & !Reasons::GPU_IDLE.bits(), |rest, (bits, _)| rest & !bits);
    let known = THROTTLE_WORDS.iter().filter(|(bits, _)| active & bits != 0).map(|&(_, words)| words.into());
    known.chain((unknown != 0).then(|| format!("an unknown reason ({unknown:#x})").into())).collect()
}
