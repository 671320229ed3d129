//! Sizes and spans of time, and how they are written for people.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, Sub};

use serde::{Deserialize, Serialize};

/// A size. Its arithmetic saturates: figures read at different moments can disagree.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Bytes(pub u64);

impl Bytes {
    pub const ZERO: Self = Self(0);

    pub const fn mib(count: u64) -> Self {
        Self(count << 20)
    }

    pub fn gib(self) -> f64 {
        self.0 as f64 / f64::from(1 << 30)
    }

    /// For a column: `518M`, `46.2G`.
    pub fn short(self) -> String {
        match self.scaled() {
            _ if self == Self::ZERO => "0".into(),
            (number, unit) => format!("{number}{}", &unit[..1]),
        }
    }

    fn scaled(self) -> (String, &'static str) {
        let size = self.0 as f64;
        // Each limit is where the smaller unit would round up to 1024.
        match self.0 {
            0..1024 => (self.0.to_string(), "B"),
            1024..1_048_064 => (format!("{:.0}", size / 1024.0), "KiB"),
            1_048_064..1_073_217_536 => (format!("{:.0}", size / 1_048_576.0), "MiB"),
            _ if self.gib() < 1023.95 => (format!("{:.1}", self.gib()), "GiB"),
            _ => (format!("{:.1}", self.gib() / 1024.0), "TiB"),
        }
    }
}

/// For a sentence: `518 MiB`, `46.2 GiB`.
impl fmt::Display for Bytes {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let (number, unit) = self.scaled();
        formatter.pad(&format!("{number} {unit}"))
    }
}

impl Add for Bytes {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sub for Bytes {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Sum for Bytes {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self::ZERO, Add::add)
    }
}

/// A span of time to one unit: `45 s`, `12 min`, `3 h`, `9 days`.
pub fn span(ms: u64) -> String {
    match ms / 1000 {
        seconds @ 0..120 => format!("{seconds} s"),
        seconds @ 120..7_200 => format!("{} min", seconds / 60),
        seconds @ 7_200..172_800 => format!("{} h", seconds / 3_600),
        seconds => format!("{} days", seconds / 86_400),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_change_unit_before_they_reach_1024() {
        let written =
            [0, 512, 1024, (1 << 20) - 1, 518 << 20, (1 << 30) - 1, 1 << 40].map(|n| Bytes(n).short());
        assert_eq!(written, ["0", "512B", "1K", "1M", "518M", "1.0G", "1.0T"]);
        assert_eq!(Bytes::mib(4706).to_string(), "4.6 GiB");
    }

    #[test]
    fn sizes_and_spans_are_written_as_the_agent_writes_them() {
        let cases: std::collections::BTreeMap<String, Vec<(u64, String)>> =
            serde_json::from_str(include_str!("../../tests/data/units.json")).unwrap();
        cases["sizes"].iter().for_each(|(count, text)| assert_eq!(Bytes(*count).to_string(), *text));
        cases["spans"].iter().for_each(|(ms, text)| assert_eq!(span(*ms), *text));
    }

    #[test]
    fn arithmetic_saturates() {
        assert_eq!(Bytes(1) - Bytes(2), Bytes::ZERO);
        assert_eq!(Bytes(u64::MAX) + Bytes(1), Bytes(u64::MAX));
    }
}
