//! How long the collector waits, and which of its costlier readings a command wants.

use std::time::Duration;

use crate::monitor::sample::IDLE_TIME_MS;

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    /// How long the driver may show no progress in starting.
    pub start_timeout: Duration,
    /// How long a sample waits for a GPU's reading.
    pub reading_timeout: Duration,
    /// Whether other processes' memory may be read.
    pub peeks: bool,
    /// Whether to read the lesser sensors, whose first reading costs several milliseconds.
    pub sensors: bool,
    /// Whether to trace the connections of suspected orphans, which only a verdict on them needs.
    pub traces: bool,
    /// How long an orphan must be seen idle before it is certain.
    pub idle_time: Duration,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            start_timeout: Duration::from_secs(4),
            reading_timeout: Duration::from_secs(1),
            peeks: true,
            sensors: true,
            traces: true,
            idle_time: Duration::from_millis(IDLE_TIME_MS),
        }
    }
}
