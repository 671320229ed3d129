//! `pick` over several hosts: the one with the most room, and its GPUs.

use std::cmp::Reverse;
use std::time::Duration;

use serde::Serialize;

use super::group::{Document, Group, PerHost, same_as};
use crate::monitor::cli::args::{Options, Pick};
use crate::monitor::cli::failure::{Done, Failure};
use crate::monitor::cli::output::{complain, conclude, print, print_json};
use crate::monitor::cli::pick::{attempts, wanted};
use crate::monitor::model::pick::{Choice, Shortage, choose};
use crate::monitor::source::Scan;
use crate::monitor::text::Text;

#[derive(Serialize)]
struct Picked<'a> {
    #[serde(flatten)]
    document: Document<'a, Offer<'a>>,
    picked: Option<&'a Text>,
}

#[derive(Serialize)]
struct Offer<'a> {
    #[serde(flatten)]
    choice: Option<&'a Choice>,
    shortage: Option<&'a str>,
}

fn is_plain(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || "-,/".contains(letter)
}

pub fn pick(group: &Group, options: &Options, request: &Pick) -> Done {
    let mut reported = Vec::new();
    for may_retry in attempts(options, request) {
        let looks = group.ask(Duration::ZERO, |_, host| host.monitor.next_look(Scan::Routine));
        let offers: PerHost<Result<Choice, Shortage>> = (looks.iter())
            .map(|look| {
                look.as_ref().map(|look| choose(&look.model.sample, wanted(request))).map_err(String::clone)
            })
            .collect();
        let choices = group
            .targets()
            .zip(&offers)
            .filter_map(|(target, offer)| Some((target, offer.as_ref().ok()?.as_ref().ok()?)));
        let best = choices.min_by_key(|(_, choice)| Reverse(choice.room()));
        // A host that is missing may come back.
        let is_hopeless =
            offers.iter().all(|offer| matches!(offer, Ok(Err(Shortage { is_hopeless: true, .. }))));
        if best.is_none() && !is_hopeless && may_retry() {
            // Whoever waits for a misspelt host should hear of it now, and only once.
            let missing: Vec<bool> = offers.iter().map(Result::is_err).collect();
            if std::mem::replace(&mut reported, missing) != reported {
                group.report_missing(&offers);
            }
            continue;
        }
        let printed = match best {
            _ if options.json => {
                let document = group.document(&offers, &same_as(&looks), |offer| Offer {
                    choice: offer.as_ref().ok(),
                    shortage: offer.as_ref().err().map(|shortage| &*shortage.message),
                });
                print_json(&Picked { document, picked: best.map(|(target, _)| target) })
            }
            // A script may give these words to a shell, and a host chooses its own UUIDs.
            Some((target, choice)) if !choice.cuda_visible_devices.chars().all(is_plain) => {
                Err(Failure::Failed(format!("{target}: it names its GPUs with what is not a UUID")))
            }
            Some((target, choice)) => print(&format!("{target} {}\n", choice.cuda_visible_devices)),
            None => Ok(()),
        };
        for (target, offer) in group.targets().zip(&offers).filter(|_| best.is_none()) {
            if let Ok(Err(shortage)) = offer {
                complain(&format!("{target}: {}", shortage.message));
            }
        }
        return conclude(printed, group.report_missing(&offers) && best.is_some());
    }
    Err(Failure::PipeClosed)
}
