//! PCIe and NVLink traffic. These are rates that need a wait, so they are measured after a reading
//! has been handed over, and go out with the next. A command that looks once never waits for them.

use std::time::{Duration, Instant};

use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::PcieUtilCounter;

use super::nvlink;
use super::nvml::logged;
use crate::sample::Traffic;
use crate::units::Bytes;

/// Long enough that one-shot commands have ended.
const FIRST_AFTER: Duration = Duration::from_millis(900);
const EVERY: Duration = Duration::from_secs(10);

pub struct Meter {
    next: Instant,
    is_first: bool,
    totals: Option<([u64; 2], Instant)>,
    pub pcie: Option<Traffic>,
    pub nvlink: Option<Traffic>,
}

impl Meter {
    pub fn new() -> Self {
        Self { next: Instant::now() + FIRST_AFTER, is_first: true, totals: None, pcie: None, nvlink: None }
    }

    /// Blocks for about 40 ms when a measurement is due.
    pub fn measure(&mut self, gpu: u32, device: &Device) {
        let now = Instant::now();
        if now < self.next {
            return;
        }
        // NVLink's rate takes two readings, so the second comes soon.
        self.next = now + if self.is_first { FIRST_AFTER } else { EVERY };
        self.is_first = false;
        let totals = nvlink::totals(device).map(|totals| (totals, now));
        self.nvlink = totals.zip(std::mem::replace(&mut self.totals, totals)).and_then(
            |((after, _), (before, then))| {
                let rate = |place: usize| {
                    Some(Bytes(
                        (after[place].checked_sub(before[place])? as f64 * 1024.0
                            / (now - then).as_secs_f64()) as u64,
                    ))
                };
                Some(Traffic { received: rate(0)?, sent: rate(1)? })
            },
        );
        let rate = |counter| {
            logged(gpu, "pcie_throughput", device.pcie_throughput(counter))
                .ok()
                .map(|kib| Bytes(u64::from(kib) << 10))
        };
        self.pcie = rate(PcieUtilCounter::Receive)
            .and_then(|received| Some(Traffic { received, sent: rate(PcieUtilCounter::Send)? }));
    }
}
