//! Puts one question to a job, or to each rank of a launcher, and prints the answers.
//!
//! On a terminal it first offers to attach. What is asked, and how an answer reads, is the caller's.

use serde::Serialize;

use super::args::Options;
use super::attach;
use super::failure::{Done, Failure};
use super::output::{complain, conclude, print, print_json};
use crate::monitor::action::ranks::{ANY, Targets, in_parallel};
use crate::monitor::model::Look;
use crate::monitor::sample::Pid;
use crate::monitor::source::Scan;

/// A rank's own document, with these two fields added. It is part of the JSON contract.
#[derive(Serialize)]
struct OfRank<'a, T> {
    pid: Pid,
    error: Option<&'a String>,
    #[serde(flatten)]
    answer: Option<&'a T>,
}

pub fn ask<T: Serialize + Send>(
    options: &Options,
    pid: Pid,
    ask: impl Fn(&Look, Pid) -> Result<T, String> + Sync,
    render: impl Fn(Pid, &T) -> String,
) -> Done {
    let monitor = options.monitor()?;
    let look = monitor.look(Scan::Routine);
    let targets = Targets::of(&look, &[pid]);
    let look = attach::offer(options, &monitor, look, &targets)?;
    if !targets.has_launcher {
        let answer = ask(&look, pid).map_err(Failure::Failed)?;
        return if options.json { print_json(&answer) } else { print(&render(pid, &answer)) };
    }
    let answers = in_parallel(&targets.pids, |&pid| ask(&look, pid));
    let ranks = targets.pids.iter().zip(&answers);
    let ranks: Vec<_> = ranks
        .map(|(&pid, answer)| OfRank { pid, error: answer.as_ref().err(), answer: answer.as_ref().ok() })
        .collect();
    let printed = if options.json {
        print_json(&serde_json::json!({"results": ranks}))
    } else {
        print(
            &targets
                .once_each(ranks.iter().filter_map(|rank| Some((rank.pid, render(ANY, rank.answer?)))))
                .join("\n"),
        )
    };
    // A refusal opens by naming its process, as in "cannot ask 7: ".
    let of_any = |pid: Pid, refusal: &String| refusal.replacen(&format!(" {pid}: "), &format!(" {ANY}: "), 1);
    let refusals =
        targets.once_each(ranks.iter().filter_map(|rank| Some((rank.pid, of_any(rank.pid, rank.error?)))));
    refusals.iter().for_each(|refusal| complain(refusal));
    conclude(printed, refusals.is_empty())
}
