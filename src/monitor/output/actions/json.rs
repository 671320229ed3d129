//! The JSON for the last step of a command. Its names are a contract: add to them, and rename none.

use serde_json::{Value, json};

use crate::monitor::action::empty::Cache;
use crate::monitor::action::holders::Holdings;
use crate::monitor::action::jobs::{Answer, Answers};
use crate::monitor::action::tidy::Tidy;
use crate::monitor::action::{Consent, Outcome::*, Proposal, Step, Step::*, kill};
use crate::monitor::units::Bytes;

pub fn document(step: &Step, consent: Consent) -> Option<Value> {
    Some(match step {
        Done(Attached(answers)) => results(answers, |attached| json!(attached)),
        Done(NoneAttached(_)) => json!({"results": []}),
        Done(Emptied(answers)) | Proposed(Proposal::EmptyCache(answers), _) => results(answers, cache),
        Done(Tidied(answers)) | Proposed(Proposal::Tidy(answers), _) => results(answers, tidy),
        Done(Holders(answers)) if answers.has_launcher => {
            results(answers, |it| it.as_ref().map_or(Value::Null, holdings))
        }
        Done(Holders(answers)) => holdings(answers.each.first()?.value.as_ref()?),
        Done(Peak(answers)) if answers.has_launcher => results(answers, |profile| json!(profile)),
        Done(Peak(answers)) => json!(answers.each.first()?.value.as_ref()?),
        Done(Ended(outcome)) => ended(outcome),
        Proposed(Proposal::Clean(survey), _) if consent == Consent::DryRun => {
            let pids = Vec::from_iter(survey.victims.listed.iter().map(|victim| victim.process.pid));
            json!({"would_end": pids, "expected": survey.victims.expected})
        }
        Proposed(Proposal::Clean(_), _) => {
            ended(&kill::Ended { returned: Some(Bytes::ZERO), ..Default::default() })
        }
        _ => return None,
    })
}

fn results<T>(answers: &Answers<T>, fields: impl Fn(&T) -> Value) -> Value {
    let result = |Answer { pid, value, refusal }: &Answer<T>| {
        let mut result = fields(value);
        result["pid"] = json!(pid);
        result["error"] = json!(refusal.as_ref().map(|why| why.advice(&[*pid]).to_string()));
        result
    };
    json!({"results": Vec::from_iter(answers.each.iter().map(result))})
}

fn holdings(Holdings { live, other, over_ms, .. }: &Holdings) -> Value {
    let mut document = live.as_ref().map_or(json!({"live": null, "holders": null}), |report| json!(report));
    let why = other
        .as_ref()
        .map_or(Some("it has no native part".into()), |found| Some(found.as_ref().err()?.to_string()));
    document["other"] = json!(other.as_ref().and_then(|found| found.as_ref().ok()));
    document["other_unknown_reason"] = json!(why);
    if let Some(over_ms) = over_ms.filter(|_| live.is_none()) {
        document["over_ms"] = json!(over_ms);
    }
    document
}

fn cache(Cache { predicted, is_upper_bound, returned, driver_returned, .. }: &Cache) -> Value {
    let exact = predicted.map(|_| !is_upper_bound);
    json!({"predicted": predicted, "predicted_exact": exact, "returned": returned, "driver_returned": driver_returned})
}

fn tidy(Tidy { predicted, returned, items, notes, .. }: &Tidy) -> Value {
    let names = Vec::from_iter(items.iter().map(|item| &item.name));
    json!({"predicted": predicted, "returned": returned, "dropped": names, "items": items, "notes": notes})
}

fn ended(kill::Ended { ended, forced, gone, returned, failures }: &kill::Ended) -> Value {
    let failures = Vec::from_iter(failures.iter().map(|failure| format!("{failure}.")));
    json!({"ended": ended, "forced": forced, "gone": gone, "returned": returned, "failures": failures})
}
