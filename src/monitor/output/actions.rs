//! The words and the JSON for each step of an action, the same on the command line and on the screen.

use serde_json::{Value, json};

use super::{holders, table};
use crate::monitor::action::attach::Attached;
use crate::monitor::action::clean::Survey;
use crate::monitor::action::empty::Cache;
use crate::monitor::action::jobs::{Answer, Answers, Listed};
use crate::monitor::action::kill::{Ended, Manner, Reaction, Signal};
use crate::monitor::action::refusal::{Refusal, Refused};
use crate::monitor::action::tidy::Tidy;
use crate::monitor::action::victims::Victims;
use crate::monitor::action::{Action, Consent, Outcome, Proposal, Step};
use crate::monitor::channel::replies::{Dropped, Note};
use crate::monitor::sample::Pid;
use crate::monitor::text::{Text, agree, count, each_of, list};
use crate::monitor::units::{Bytes, span};

const WHAT_ATTACHING_DOES: &str = "Attaching runs vramscope's agent inside the job, on one more thread, until the job ends. \
    It is put there with ptrace, through an idle thread of the CUDA driver. None of the job's own threads is stopped.";

/// What an action is called.
pub struct Names {
    pub title: &'static str,
    /// In "cannot … 7".
    verb: &'static str,
    /// In "nothing was …".
    pub participle: &'static str,
    /// What the screen says while it plans, and while it commits.
    pub doing: [&'static str; 2],
}

#[rustfmt::skip]
pub fn names(action: Action) -> Names {
    let ending = ["Checking who holds the memory", "Waiting to see what comes back"];
    let (title, verb, participle, doing) = match action {
        Action::Attach => ("Attach", "attach", "attached", ["Checking the job", "Attaching"]),
        Action::EmptyCache => ("Empty cache", "empty the cache of", "emptied", ["Asking the job what it would return", "Emptying the cache"]),
        Action::Tidy => ("Tidy", "tidy", "dropped", ["Asking the job what it would drop", "Tidying"]),
        Action::Holders(_) => ("Holders", "name the holders in", "asked", ["Asking the job what holds its memory"; 2]),
        Action::Environment => ("Environment", "read the environment of", "read", ["Reading its environment"; 2]),
        Action::Kill(Manner::Only(_)) => ("Signal", "signal", "signalled", ending),
        Action::Kill(_) | Action::Clean(_) => ("Kill", "end", "signalled", ending),
    };
    Names { title, verb, participle, doing }
}

pub enum Line {
    /// Part of a list, which the screen cuts and scrolls.
    Row(String),
    Prose(String),
}

#[derive(Default)]
pub struct Words {
    pub lines: Vec<Line>,
    /// For a proposal: what to bear in mind, and the question itself.
    pub caveat: Option<&'static str>,
    pub question: String,
    /// What was not done, and why. Each is a sentence without its capital and full stop.
    pub failures: Vec<String>,
}

impl Words {
    pub fn text(&self) -> String {
        self.lines.iter().flat_map(|(Line::Row(line) | Line::Prose(line))| [line, "\n"]).collect()
    }

    fn say(&mut self, sentences: impl IntoIterator<Item = String>) {
        self.lines.extend(sentences.into_iter().map(Line::Prose));
    }

    fn list(&mut self, processes: &[Listed]) {
        let row = |Listed { process, user, title }: &Listed| {
            Line::Row(format!("{:>7}  {user}  {title}", process.pid))
        };
        self.lines.extend(processes.iter().map(row));
    }
}

/// Puts the steps of one action on one host into words.
#[derive(Clone, Copy)]
pub struct Writer<'a> {
    pub action: Action,
    /// `None` for this host.
    pub host: Option<&'a Text>,
}

impl Writer<'_> {
    pub fn refused(self, refused: &Refused) -> String {
        self.refusal(refused.pid.as_slice(), &refused.why)
    }

    fn refusal(self, pids: &[Pid], why: &Refusal) -> String {
        let action = if matches!(why, Refusal::Attach(_)) { Action::Attach } else { self.action };
        let advice = why.advice(pids).on(self.host);
        match pids {
            [] => advice.to_string(),
            _ => format!("cannot {} {}: {advice}", names(action).verb, each_of(pids, "each")),
        }
    }

    pub fn refusals<T>(self, answers: &Answers<T>) -> Words {
        let groups = answers.grouped(|answer| answer.refusal.as_ref());
        Words {
            failures: groups.iter().map(|(pids, why)| self.refusal(pids, why)).collect(),
            ..Words::default()
        }
    }

    pub fn words(self, step: &Step) -> Words {
        match step {
            Step::Proposed(proposal, token) => self.proposal(proposal, token.is_some()),
            Step::Done(outcome) => self.outcome(outcome),
        }
    }

    fn proposal(self, proposal: &Proposal, is_open: bool) -> Words {
        let mut words = Words::default();
        match proposal {
            Proposal::Attach(listed, answers) => {
                let pids: Vec<Pid> = listed.iter().map(|job| job.process.pid).collect();
                let (are, them) = (agree(pids.len(), "is", "are"), agree(pids.len(), "it", "them"));
                let question = format!("{} {are} not attached. Attach {them} now?", list(pids));
                words = Words { caveat: Some(WHAT_ATTACHING_DOES), question, ..self.refusals(answers) };
                words.list(listed);
            }
            Proposal::EmptyCache(answers) => {
                let pids: Vec<Pid> = answers.accepted().map(|answer| answer.pid).collect();
                words = self.caches(answers);
                words.caveat = Some(
                    match answers.accepted().any(|answer| answer.value.predicted > Some(Bytes::ZERO)) {
                        true => {
                            "Live tensors are not touched. A job that needs the memory again will take it back."
                        }
                        false => "The rest is live, or stuck beside live blocks or in graph pools.",
                    },
                );
                words.question =
                    format!("Empty the {} of {}?", agree(pids.len(), "cache", "caches"), list(pids));
            }
            Proposal::Tidy(answers) => {
                words =
                    Words { question: "No variable is touched. Go ahead?".into(), ..self.tidies(answers) };
            }
            Proposal::Kill(victims, manner) => {
                words.list(&victims.listed);
                words.say(victims.warnings.iter().map(ToString::to_string));
                words.question = kill_question(victims, *manner, "");
            }
            Proposal::Clean(survey) => {
                words = self.survey(survey);
                words.question = kill_question(&survey.victims, Manner::End(survey.grace), "");
                words.say((!is_open).then(|| nothing_signalled(&survey.victims, survey.unlisted.is_empty())));
            }
        }
        words
    }

    fn outcome(self, outcome: &Outcome) -> Words {
        let mut words = Words::default();
        match outcome {
            Outcome::Attached(answers) => {
                words = self.refusals(answers);
                let groups = answers.grouped(|answer| answer.refusal.is_none().then_some(answer.value));
                words.say(groups.into_iter().map(|(pids, job)| attached(&each_of(&pids, "Each"), job)));
            }
            Outcome::Emptied(answers) => words = self.caches(answers),
            Outcome::NoneAttached(unlisted) if unlisted.is_empty() => {
                words.say([
                    "No job is attached. Attach a running Python job with `vramscope attach PID`.".into()
                ]);
            }
            Outcome::NoneAttached(unlisted) => {
                words.say(
                    unlisted
                        .iter()
                        .map(|gpus| format!("{gpus}."))
                        .chain(["No attached job was found.".into()]),
                );
            }
            Outcome::Tidied(answers) => words = self.tidies(answers),
            Outcome::Holders(answers) => words = self.refusals(answers),
            Outcome::Environment(pid, variables) => {
                words.lines.extend(variables.iter().map(|variable| Line::Row(variable.to_string())));
                words.say([format!("As {pid} had it at its start. Secrets are masked.")]);
            }
            Outcome::Ended(outcome) => {
                words.say([ended(outcome)]);
                words.failures.extend(outcome.failures.iter().map(ToString::to_string));
            }
            Outcome::Signalled(signal, each) => {
                words.say(each.iter().map(|(pid, reaction)| reacted(*pid, *signal, reaction)))
            }
        }
        words
    }

    fn caches(self, answers: &Answers<Cache>) -> Words {
        let mut words = self.refusals(answers);
        let groups = answers.grouped(|answer| Some(&answer.value));
        words.say(groups.into_iter().filter_map(|(pids, cache)| emptied(&each_of(&pids, "Each"), cache)));
        words
    }

    fn tidies(self, answers: &Answers<Tidy>) -> Words {
        let mut words = self.refusals(answers);
        let groups = answers.grouped(|Answer { value, refusal, .. }| {
            let (items, notes): (&[Dropped], &[Note]) =
                if value.returned.is_some() { (&[], &value.new_notes) } else { (&value.items, &value.notes) };
            Some((value.predicted.filter(|_| refusal.is_none())?, value.returned, items, notes))
        });
        // Several lists each need their heading beside them.
        let line = if groups.len() > 1 { Line::Row } else { Line::Prose };
        for (pids, (predicted, returned, items, notes)) in groups {
            let (who, live) = (each_of(&pids, "Each"), items.iter().map(|item| item.bytes).sum::<Bytes>());
            words.lines.push(line(match returned {
                Some(returned) => format!("{who} returned {returned} (predicted {predicted})."),
                None if items.is_empty() => {
                    format!("{who} has nothing to drop. Its cache would return {predicted}.")
                }
                None => {
                    format!("{who} would drop {live} of live memory, and return {predicted} with its cache.")
                }
            }));
            let rows = items
                .iter()
                .map(|item| (item.bytes, &item.name))
                .chain(notes.iter().map(|note| (note.bytes, &note.text)));
            words.lines.extend(
                rows.map(|(size, what)| Line::Row(format!("{size:>0$}  {what}", holders::SIZE_WIDTH))),
            );
        }
        words
    }

    /// Who is left alone and why, and then who would be ended.
    pub fn survey(self, survey: &Survey) -> Words {
        let mut words = Words::default();
        words.say(survey.unlisted.iter().map(|gpus| format!("{gpus}.")));
        for spared in &survey.spared {
            let why = if spared.is_another_users { "it is another user's" } else { "it is not certain" };
            let (mark, advice) = (table::mark(spared.severity), spared.advice.clone().on(self.host));
            words.say([
                format!("{mark} {}", spared.evidence),
                format!("  {advice}"),
                format!("  Left alone, as {why}."),
            ]);
        }
        words.say(survey.evidence.iter().map(|evidence| format!("! {evidence}")));
        words.list(&survey.victims.listed);
        words
    }
}

fn attached(who: &str, Attached { already, live, cached, .. }: Attached) -> String {
    let state = if already { "was attached already" } else { "is attached" };
    match live.zip(cached) {
        Some((live, cached)) => format!("{who} {state}: {live} live, {cached} cached."),
        None => format!("{who} {state}, and has no figures yet."),
    }
}

/// What was measured or predicted. `None` if the job gave no figure.
fn emptied(who: &str, cache: &Cache) -> Option<String> {
    let promise = format!("{}{}", if cache.is_upper_bound { "up to " } else { "" }, cache.predicted?);
    let note = cache.note.as_ref().map(|note| format!(" {note}.")).unwrap_or_default();
    let Some(returned) = cache.returned else { return Some(format!("{who} would return {promise}.{note}")) };
    let driver = cache.driver_returned.map(|fell| {
        let why = if fell + Bytes::mib(2) < returned { ", as the job is refilling its cache" } else { "" };
        format!("; the driver's figure fell by {fell}{why}")
    });
    Some(format!("{who} returned {returned} (predicted {promise}){}.{note}", driver.unwrap_or_default()))
}

fn promise(victims: &Victims) -> String {
    let size = victims.expected.map_or("An unknown amount".into(), |bytes| bytes.to_string());
    format!(
        "{size} should come back{}.",
        if victims.waits_for_forks { ", once the forks have exited" } else { "" }
    )
}

/// `place` follows the count of victims.
pub fn kill_question(victims: &Victims, manner: Manner, place: &str) -> String {
    let who = count(victims.listed.len(), "process") + place;
    match manner {
        Manner::End(grace) => format!(
            "End {who}? TERM first, KILL after {}. {}",
            span(grace.as_millis() as u64),
            promise(victims)
        ),
        Manner::Only(signal) => format!("Send {signal} to {who}?"),
    }
}

/// How a `clean` ends that signals nobody. "None" is said only if nothing is unknown.
pub fn nothing_signalled(victims: &Victims, is_all_known: bool) -> String {
    match victims.listed.len() {
        0 if is_all_known => "There are no certain orphans to end.".into(),
        0 => "Nothing was signalled.".into(),
        _ => format!("Nothing was signalled. {}", promise(victims)),
    }
}

fn ended(outcome: &Ended) -> String {
    let aside = |pids: &[Pid], words: &str| {
        if pids.is_empty() { String::new() } else { format!(" ({} {words})", list(pids)) }
    };
    let asides = aside(&outcome.forced, "needed KILL") + &aside(&outcome.gone, "had exited already");
    let ended = if outcome.ended.is_empty() { "nothing".into() } else { list(&outcome.ended) };
    match outcome.returned {
        Some(bytes) => format!("Ended {ended}{asides}; returned {bytes}."),
        None => format!("Ended {ended}{asides}; the driver gives no figure for what came back."),
    }
}

fn reacted(pid: Pid, signal: Signal, reaction: &Reaction) -> String {
    match reaction {
        Reaction::Gone => format!("{pid} had exited already, and got no signal."),
        Reaction::Failed(failure) => format!("{failure}."),
        Reaction::Ended => format!("{pid} got {signal} and has ended."),
        Reaction::Stopped => format!("{pid} got {signal} and is stopped, with its memory."),
        Reaction::Running => format!("{pid} got {signal} and is still running, with its memory."),
    }
}

/// The document for the last step of a command. Its names are a contract: add to them, and rename none.
pub fn json(step: &Step, consent: Consent) -> Option<Value> {
    Some(match step {
        Step::Done(Outcome::Attached(answers)) => results(answers, |attached| json!(attached)),
        Step::Done(Outcome::NoneAttached(_)) => json!({"results": []}),
        Step::Done(Outcome::Emptied(answers)) | Step::Proposed(Proposal::EmptyCache(answers), _) => {
            results(answers, |cache| {
                let Cache { predicted, returned, driver_returned, .. } = cache;
                let exact = predicted.map(|_| !cache.is_upper_bound);
                json!({"predicted": predicted, "predicted_exact": exact, "returned": returned, "driver_returned": driver_returned})
            })
        }
        Step::Done(Outcome::Tidied(answers)) | Step::Proposed(Proposal::Tidy(answers), _) => {
            results(answers, |tidy| {
                let Tidy { predicted, returned, items, notes, .. } = tidy;
                let names = Vec::from_iter(items.iter().map(|item| &item.name));
                json!({"predicted": predicted, "returned": returned, "dropped": names, "items": items, "notes": notes})
            })
        }
        Step::Done(Outcome::Holders(answers)) if answers.has_launcher => {
            results(answers, |report| json!(report))
        }
        Step::Done(Outcome::Holders(answers)) => json!(answers.each.first()?.value.as_ref()?),
        Step::Done(Outcome::Ended(Ended { ended, forced, gone, returned, failures })) => {
            let failures = Vec::from_iter(failures.iter().map(|failure| format!("{failure}.")));
            json!({"ended": ended, "forced": forced, "gone": gone, "returned": returned, "failures": failures})
        }
        Step::Proposed(Proposal::Clean(Survey { victims, .. }), _) if consent == Consent::DryRun => {
            let pids = Vec::from_iter(victims.listed.iter().map(|victim| victim.process.pid));
            json!({"would_end": pids, "expected": victims.expected})
        }
        Step::Proposed(Proposal::Clean(_), _) => json(
            &Step::Done(Outcome::Ended(Ended { returned: Some(Bytes::ZERO), ..Ended::default() })),
            consent,
        )?,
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
