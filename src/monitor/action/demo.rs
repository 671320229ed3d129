//! What one job of the demo answered while that was recorded, so that `holders` and `peak` can be tried with no GPU.

use flate2::read::GzDecoder;
use serde::Deserialize;
use serde_json::Value;

use super::holders::{Holdings, Question};
use super::jobs::{Answer, Answers, Targets};
use super::refusal::Refusal;
use super::{Action, Outcome, Reply, Request, Step};
use crate::monitor::profile::Profile;
use crate::monitor::sample::Pid;

const ANSWERS: &[u8] = include_bytes!("../../../assets/demo-answers.json.gz");

/// What the commands printed with `--json`.
#[derive(Deserialize)]
struct Recorded {
    pid: Pid,
    holders: Value,
    growth: Value,
    peak: Profile,
}

pub(super) fn answer(request: &Request) -> Reply {
    let Recorded { pid, holders, growth, peak } =
        serde_json::from_reader(GzDecoder::new(ANSWERS)).expect("a test opens what is embedded");
    let is_asked = match &request.targets {
        Targets::Pids(pids) => *pids == [pid],
        Targets::Seen(seen) => seen.iter().map(|seen| seen.pid).eq([pid]),
        _ => false,
    };
    let holdings = |document: Value| Holdings {
        other: Vec::deserialize(&document["other"]).ok().map(Ok),
        over_ms: document["over_ms"].as_u64(),
        live: serde_json::from_value(document).ok(),
        is_late: false,
        has_no_pool: false,
    };
    Ok(Step::Done(match request.action {
        Action::Holders(Question::Growth { .. }) if is_asked => Outcome::Holders(only(pid, holdings(growth))),
        Action::Holders(_) if is_asked => Outcome::Holders(only(pid, holdings(holders))),
        Action::Peak(_) if is_asked => Outcome::Peak(only(pid, peak)),
        _ => return Err(Refusal::NotInDemo(pid).into()),
    }))
}

fn only<T>(pid: Pid, value: T) -> Answers<Option<T>> {
    Answers { has_launcher: false, each: vec![Answer { pid, value: Some(value), refusal: None }] }
}
