//! GPUs whose processes are unknown, so that "none" is never said of them.

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::monitor::sample::Gpu;
use crate::monitor::text::{self, Text};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("The processes of {} are unknown: {reason}", text::gpus(gpus))]
pub struct Unlisted {
    gpus: Vec<u32>,
    reason: Text,
}

/// One for each reason.
pub fn among<'a>(gpus: impl IntoIterator<Item = &'a Gpu>) -> Vec<Unlisted> {
    let reasons = gpus.into_iter().filter_map(|gpu| Some((gpu.why_unlisted()?, gpu.index))).into_group_map();
    reasons.into_iter().sorted().map(|(reason, gpus)| Unlisted { gpus, reason: reason.into() }).collect()
}
