//! A GPU's lesser readings, which `reader` adds to its sample. Any that fails is simply absent.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::channel::unix_ms;
use crate::monitor::nvml::field_id::{
    NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX, NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX,
};
use crate::monitor::nvml::{
    Clock, Device, EccCounter, MemoryError, PcieUtilCounter, ProcessUtilizationSample,
    ThrottleReasons as Reasons,
};
use crate::monitor::sample::{Gpu, Listing, Pid, Sensors, Traffic};
use crate::monitor::text::Text;
use crate::monitor::units::Bytes;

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

/// Long enough that one-shot commands have ended.
const TRAFFIC_FIRST_AFTER: Duration = Duration::from_millis(900);
const TRAFFIC_EVERY: Duration = Duration::from_secs(10);
/// The scope of a field that is summed over all links.
const ALL_LINKS: u32 = u32::MAX;

/// PCIe and NVLink traffic. These are rates that need a wait, so they are measured after a reading
/// has been handed over, and go out with the next. A command that looks once never waits for them.
#[derive(Default)]
pub struct Meter {
    next: Option<Instant>,
    has_measured: bool,
    /// The KiB that NVLink had received and sent, and when.
    totals: Option<([f64; 2], Instant)>,
    pcie: Option<Traffic>,
    nvlink: Option<Traffic>,
}

impl Meter {
    /// Blocks for about 40 ms when a measurement is due.
    pub fn measure(&mut self, device: &Device) {
        let now = Instant::now();
        if now < *self.next.get_or_insert(now + TRAFFIC_FIRST_AFTER) {
            return;
        }
        // NVLink's rate takes two readings, so the second comes soon.
        self.next = Some(now + if self.has_measured { TRAFFIC_EVERY } else { TRAFFIC_FIRST_AFTER });
        self.has_measured = true;
        let ids = [NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX, NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX];
        let totals = device.fields(ids, ALL_LINKS).and_then(|[received, sent]| Ok([received?, sent?]));
        let totals = totals.ok().map(|totals| (totals, now));
        let earlier = std::mem::replace(&mut self.totals, totals);
        self.nvlink = totals.zip(earlier).and_then(|((after, _), (before, then))| {
            let moved = |place: usize| Some(after[place] - before[place]).filter(|&kib| kib >= 0.0);
            let rate = |kib: f64| Bytes((kib * 1024.0 / (now - then).as_secs_f64()) as u64);
            Some(Traffic { received: rate(moved(0)?), sent: rate(moved(1)?) })
        });
        let rate = |counter| device.pcie_throughput(counter).ok().map(|kib| Bytes(u64::from(kib) << 10));
        self.pcie = rate(PcieUtilCounter::Receive)
            .and_then(|received| Some(Traffic { received, sent: rate(PcieUtilCounter::Send)? }));
    }
}

const SHARES_EVERY: Duration = Duration::from_millis(4_500);
/// The looks on which a one-shot command rests its verdict are never given an old answer.
const ALWAYS_FRESH: u32 = 4;

/// Each process's share of a GPU's time. The query costs more than all the others together, so a monitor that
/// keeps watching asks it only every few seconds. The driver has no such figures under MIG.
#[derive(Default)]
pub struct SmShares {
    queries: u32,
    last: Option<(Instant, BTreeMap<Pid, Option<u32>>)>,
}

impl SmShares {
    pub fn fill(&mut self, device: &Device, gpu: &mut Gpu) {
        let pids: Vec<Pid> = gpu.listings().iter().map(|listing| listing.pid).collect();
        // An idle GPU answers for everyone.
        if pids.is_empty() || gpu.utilization == Some(0) {
            self.last = None;
            return gpu.listings.iter_mut().flatten().for_each(|listing| listing.sm = Some(0));
        }
        let is_recent = self.last.as_ref().is_some_and(|(then, known)| {
            then.elapsed() < SHARES_EVERY && pids.iter().all(|pid| known.contains_key(pid))
        });
        if !is_recent || self.queries < ALWAYS_FRESH {
            self.queries = self.queries.saturating_add(1);
            let samples = device.process_utilization_stats(unix_ms().saturating_sub(1_000) * 1_000);
            self.last = Some((Instant::now(), shares(gpu, &samples.unwrap_or_default())));
        }
        for listing in gpu.listings.iter_mut().flatten() {
            listing.sm = self.last.as_ref().and_then(|(_, known)| *known.get(&listing.pid)?);
        }
    }
}

/// The driver gives no sample for a process that ran no kernel. On a busy GPU that proves a process idle
/// only if the work is all put down to other listed processes, and none of them works on its behalf, as
/// the MPS server does for its clients. Inside a container, samples may bear the host's PIDs.
fn shares(gpu: &Gpu, samples: &[ProcessUtilizationSample]) -> BTreeMap<Pid, Option<u32>> {
    let mut busy = samples.iter().filter(|sample| sample.sm_util > 0).peekable();
    let is_explained = busy.peek().is_some()
        && busy.all(|sample| gpu.listings().iter().any(|listing| listing.pid == sample.pid));
    let share = |listing: &Listing| {
        let (pid, index) = (listing.pid, gpu.index);
        let latest = samples.iter().filter(|sample| sample.pid == pid).max_by_key(|sample| sample.timestamp);
        let percent = latest.map(|sample| sample.sm_util).or(is_explained.then_some(0));
        let percent = percent.filter(|&percent| percent <= 100 && (percent > 0 || !listing.mps));
        if percent.is_none() {
            let why =
                if listing.mps { "it may compute through MPS" } else { "no sample explains the GPU's work" };
            log_once!("GPU {index}: {pid} has no utilisation: {why}");
        }
        (pid, percent)
    };
    gpu.listings().iter().map(share).collect()
}
