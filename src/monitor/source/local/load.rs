//! The host's own CPU and memory use.

use std::time::Instant;

use sysinfo::{MINIMUM_CPU_UPDATE_INTERVAL, MemoryRefreshKind, System};

use crate::monitor::sample::{Host, Memory};
use crate::monitor::units::Bytes;

#[derive(Default)]
pub struct Load {
    system: Option<System>,
    samples: u64,
    cpu_read: Option<Instant>,
    cpu: Option<u32>,
}

impl Load {
    pub fn fill(&mut self, host: &mut Host) {
        self.system = self.system.take().or_else(|| System::new().ok());
        let Some(system) = &mut self.system else { return };
        system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
        let (total, free) = (Bytes(system.total_memory()), Bytes(system.available_memory()));
        host.memory = (total > Bytes::ZERO).then_some(Memory { total, used: total - free, free });

        // CPU use is a rate, which a command that looks once has no time for.
        self.samples += 1;
        if self.samples > 1 && self.cpu_read.is_none_or(|then| then.elapsed() >= MINIMUM_CPU_UPDATE_INTERVAL)
        {
            system.refresh_cpu_usage();
            self.cpu =
                self.cpu_read.replace(Instant::now()).map(|_| system.global_cpu_usage().round() as u32);
        }
        host.cpu_percent = self.cpu;
    }
}
