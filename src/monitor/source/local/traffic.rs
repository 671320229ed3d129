//! PCIe and NVLink traffic. These are rates that need a wait, so they are measured after a reading
//! has been handed over, and go out with the next. A command that looks once never waits for them.

use std::time::{Duration, Instant};

use crate::monitor::nvml::field_id::{
    NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX, NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX,
};
use crate::monitor::nvml::{Device, PcieUtilCounter};
use crate::monitor::sample::Traffic;
use crate::monitor::units::Bytes;

/// Long enough that one-shot commands have ended.
const FIRST_AFTER: Duration = Duration::from_millis(900);
const EVERY: Duration = Duration::from_secs(10);
/// The scope of a field that is summed over all links.
const ALL_LINKS: u32 = u32::MAX;

pub struct Meter {
    next: Instant,
    is_first: bool,
    /// The KiB that NVLink had received and sent, and when.
    totals: Option<([f64; 2], Instant)>,
    pub pcie: Option<Traffic>,
    pub nvlink: Option<Traffic>,
}

impl Meter {
    pub fn new() -> Self {
        Self { next: Instant::now() + FIRST_AFTER, is_first: true, totals: None, pcie: None, nvlink: None }
    }

    /// Blocks for about 40 ms when a measurement is due.
    pub fn measure(&mut self, device: &Device) {
        let now = Instant::now();
        if now < self.next {
            return;
        }
        // NVLink's rate takes two readings, so the second comes soon.
        self.next = now + if self.is_first { FIRST_AFTER } else { EVERY };
        self.is_first = false;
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
