//! The words for each step of an action, the same on the command line and on the screen.

pub mod json;

use std::time::Duration;

use super::{bar, peak, table};
use crate::monitor::action::attach::Attached;
use crate::monitor::action::clean::Survey;
use crate::monitor::action::empty::Cache;
use crate::monitor::action::holders::Question;
use crate::monitor::action::jobs::{Answer, Answers, Listed};
use crate::monitor::action::kill::{Ended, Manner, Reaction, Signal};
use crate::monitor::action::peak::expected;
use crate::monitor::action::refusal::{Refusal, Refused};
use crate::monitor::action::tidy::Tidy;
use crate::monitor::action::victims::Victims;
use crate::monitor::action::{Action, Outcome, Proposal, Reply, Step};
use crate::monitor::advice::Ssh;
use crate::monitor::sample::Pid;
use crate::monitor::text::{agree, count, each_of, list};
use crate::monitor::units::{Bytes, span};

const WHAT_ATTACHING_DOES: &str = "Attaching runs vramscope's code inside the job until the job ends, in Python on one more thread. \
    It is put there with ptrace, through an idle thread of the CUDA driver. None of the job's own threads is stopped.";

/// What the screen has room for at 80 columns.
const DIALOG_WIDTH: usize = 74;
const CACHE_COMES_BACK: &str =
    "Live tensors are not touched. A job that needs the memory again will take it back.";
const NONE_RELEASABLE: &str = "The rest is live, or stuck beside live blocks or in graph pools.";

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
        Action::Attach(_) => ("Attach", "attach", "attached", ["Checking the job", "Attaching"]),
        Action::EmptyCache => ("Empty cache", "empty the cache of", "emptied", ["Asking the job what it would return", "Emptying the cache"]),
        Action::Tidy => ("Tidy", "tidy", "dropped", ["Asking the job what it would drop", "Tidying"]),
        Action::Holders(_) => ("Holders", "name the holders in", "asked", ["Asking the job what holds its memory"; 2]),
        Action::Peak(_) => ("Peak", "find the peak of", "recorded", ["Recording its steps"; 2]),
        Action::Environment => ("Environment", "read the environment of", "read", ["Reading its environment"; 2]),
        Action::Kill(Manner::Only(_)) => ("Signal", "signal", "signalled", ending),
        Action::Kill(_) | Action::Clean(_) => ("Kill", "end", "signalled", ending),
    };
    Names { title, verb, participle, doing }
}

/// For an action that watches a job for a while.
pub fn progress(action: Action, elapsed: Duration) -> Option<String> {
    let (doing, whole) = match action {
        Action::Holders(Question::Growth { over, .. }) => ("Watching for growth", over),
        Action::Peak(window) if elapsed > expected(window, elapsed) => {
            return Some("Naming what is live".into());
        }
        Action::Peak(window) => ("Recording its steps", expected(window, elapsed)),
        _ => return None,
    };
    Some(format!("{doing} {}", bar::progress(whole.saturating_sub(elapsed), whole)))
}

pub enum Line {
    /// Part of a list, which the screen cuts and scrolls.
    Row(String),
    Prose(String),
}

/// The words for one step of an action on one host.
pub struct Words {
    action: Action,
    /// `None` for this host.
    host: Option<Ssh>,
    pub lines: Vec<Line>,
    /// For a proposal: what to bear in mind, and the question itself.
    pub caveat: Option<&'static str>,
    pub question: String,
    /// What was not done, and why. Each is a sentence without its capital and full stop.
    pub failures: Vec<String>,
}

/// Why these processes were refused, or with none why the whole request was.
pub fn refusal(action: Action, host: Option<Ssh>, pids: &[Pid], why: &Refusal) -> String {
    let verb = names(if matches!(why, Refusal::Attach(_)) { Action::Attach(None) } else { action }).verb;
    let advice = why.advice(pids).on(host);
    if pids.is_empty() {
        advice.to_string()
    } else {
        format!("cannot {verb} {}: {advice}", each_of(pids, "each"))
    }
}

impl Words {
    pub fn new(action: Action, host: Option<Ssh>) -> Self {
        Self { action, host, lines: vec![], caveat: None, question: "".into(), failures: vec![] }
    }

    pub fn of(action: Action, host: Option<Ssh>, reply: &Reply) -> Self {
        let mut words = Self::new(action, host.clone());
        match reply {
            Ok(Step::Proposed(proposal, token)) => words.proposal(proposal, token.is_some()),
            Ok(Step::Done(outcome)) => words.outcome(outcome),
            Err(Refused { pid, why }) => words.failures.push(refusal(action, host, pid.as_slice(), why)),
        }
        words
    }

    pub fn text(&self) -> String {
        self.lines.iter().flat_map(|(Line::Row(line) | Line::Prose(line))| [line, "\n"]).collect()
    }

    pub fn say(&mut self, sentence: impl ToString) {
        self.lines.push(Line::Prose(sentence.to_string()));
    }

    fn list(&mut self, processes: &[Listed]) {
        for Listed { process, user, title } in processes {
            self.lines.push(Line::Row(format!("{:>7}  {user}  {title}", process.pid)));
        }
    }

    /// Notes the refusals, and has `say` tell of each group of equal values.
    fn answers<'a, T, K: PartialEq>(
        &mut self,
        answers: &'a Answers<T>,
        value: impl Fn(&'a Answer<T>) -> Option<K>,
        say: impl Fn(&mut Self, &str, K),
    ) {
        self.refusals(answers);
        answers
            .grouped(value)
            .into_iter()
            .for_each(|(pids, value)| say(self, &each_of(&pids, "Each"), value));
    }

    fn refusals<T>(&mut self, answers: &Answers<T>) {
        for (pids, why) in answers.grouped(|answer| answer.refusal.as_ref()) {
            self.failures.push(refusal(self.action, self.host.clone(), &pids, why));
        }
    }

    fn proposal(&mut self, proposal: &Proposal, is_open: bool) {
        self.question = match proposal {
            Proposal::Attach(listed, answers) => {
                self.refusals(answers);
                self.list(listed);
                self.caveat = Some(WHAT_ATTACHING_DOES);
                let (are, them) = (agree(listed.len(), "is", "are"), agree(listed.len(), "it", "them"));
                let pids = list(listed.iter().map(|job| job.process.pid));
                if matches!(self.action, Action::Attach(Some(_))) {
                    format!("Have {pids} lend cache to, and borrow from, the same user's other sharing jobs?")
                } else {
                    format!("{pids} {are} not attached. Attach {them} now?")
                }
            }
            Proposal::EmptyCache(answers) => {
                self.answers(answers, |answer| Some(&answer.value), Self::cache);
                let has_gain = answers.accepted().any(|answer| answer.value.predicted > Some(Bytes::ZERO));
                self.caveat = Some(if has_gain { CACHE_COMES_BACK } else { NONE_RELEASABLE });
                let pids: Vec<Pid> = answers.accepted().map(|answer| answer.pid).collect();
                format!("Empty the {} of {}?", agree(pids.len(), "cache", "caches"), list(pids))
            }
            Proposal::Tidy(answers) => {
                self.tidies(answers);
                "No variable is touched. Go ahead?".into()
            }
            Proposal::Kill(victims, manner) => {
                self.list(&victims.listed);
                victims.warnings.iter().for_each(|warning| self.say(warning));
                kill_question(victims, *manner, "")
            }
            Proposal::Clean(survey) => {
                self.survey(survey);
                if !is_open {
                    self.say(nothing_signalled(&survey.victims, survey.unlisted.is_empty()));
                }
                kill_question(&survey.victims, Manner::End(survey.grace), "")
            }
        };
    }

    fn outcome(&mut self, outcome: &Outcome) {
        match outcome {
            Outcome::Attached(answers) => {
                self.answers(
                    answers,
                    |answer| answer.refusal.is_none().then_some(answer.value),
                    Self::attached,
                );
            }
            Outcome::Emptied(answers) => self.answers(answers, |answer| Some(&answer.value), Self::cache),
            Outcome::NoneAttached(unlisted) if unlisted.is_empty() => {
                self.say("No job is attached. Attach a running Python job with `vramscope attach PID`.");
            }
            Outcome::NoneAttached(unlisted) => {
                unlisted.iter().for_each(|gpus| self.say(format!("{gpus}.")));
                self.say("No attached job was found.");
            }
            Outcome::Tidied(answers) => self.tidies(answers),
            Outcome::Holders(answers) => self.refusals(answers),
            Outcome::Peak(answers) => {
                self.refusals(answers);
                let pages = peak::grouped(answers)
                    .into_iter()
                    .map(|(who, it)| peak::render(&who, it, DIALOG_WIDTH, false));
                self.lines.extend(
                    pages.flat_map(|page| [String::new()].into_iter().chain(page)).skip(1).map(Line::Row),
                );
            }
            Outcome::Environment(pid, variables) => {
                self.lines.extend(variables.iter().map(|variable| Line::Row(variable.to_string())));
                self.say(format!("As {pid} had it at its start. Secrets are masked."));
            }
            Outcome::Ended(outcome) => {
                self.say(ended(outcome));
                self.failures.extend(outcome.failures.iter().map(ToString::to_string));
            }
            Outcome::Signalled(signal, each) => {
                each.iter().for_each(|(pid, how)| self.say(reacted(*pid, *signal, how)))
            }
        }
    }

    fn attached(&mut self, who: &str, Attached { already, live, cached, native, sharing, .. }: Attached) {
        let state = if already { "was attached already" } else { "is attached" };
        let state = if sharing { &format!("{state}, and shares") } else { state };
        self.say(match live.zip(cached) {
            Some((live, cached)) => format!("{who} {state}: {live} live, {cached} cached."),
            None if native => format!("{who} {state}: `vramscope holders` names what it allocates."),
            None => format!("{who} {state}, and has no figures yet."),
        });
    }

    /// What was measured or predicted, if the job gave a figure.
    fn cache(&mut self, who: &str, cache: &Cache) {
        let Some(predicted) = cache.predicted else { return };
        let promise = format!("{}{predicted}", if cache.is_upper_bound { "up to " } else { "" });
        let note = cache.note.as_ref().map(|note| format!(" {note}.")).unwrap_or_default();
        let Some(returned) = cache.returned else {
            return self.say(format!("{who} would return {promise}.{note}"));
        };
        let driver = cache.driver_returned.map(|fell| {
            let why =
                if fell + Bytes::mib(2) < returned { ", as the job is refilling its cache" } else { "" };
            format!("; the driver's figure fell by {fell}{why}")
        });
        self.say(format!(
            "{who} returned {returned} (predicted {promise}){}.{note}",
            driver.unwrap_or_default()
        ));
    }

    fn tidies(&mut self, answers: &Answers<Tidy>) {
        self.refusals(answers);
        let groups = answers.grouped(|Answer { value, refusal, .. }| {
            let is_done = value.returned.is_some();
            let (items, notes) =
                if is_done { (&[][..], &value.new_notes) } else { (&*value.items, &value.notes) };
            Some((value.predicted.filter(|_| refusal.is_none())?, value.returned, items, notes))
        });
        // Several lists each need their heading beside them.
        let heading = if groups.len() > 1 { Line::Row } else { Line::Prose };
        for (pids, (predicted, returned, items, notes)) in groups {
            let live: Bytes = items.iter().map(|item| item.bytes).sum();
            let result = match returned {
                Some(returned) => format!("returned {returned} (predicted {predicted})"),
                None if items.is_empty() => {
                    format!("has nothing to drop. Its cache would return {predicted}")
                }
                None => format!("would drop {live} of live memory, and return {predicted} with its cache"),
            };
            self.lines.push(heading(format!("{} {result}.", each_of(&pids, "Each"))));
            self.lines
                .extend(items.iter().map(|item| Line::Row(format!("{:>9}  {}", item.bytes, item.name))));
            self.lines
                .extend(notes.iter().map(|note| Line::Row(format!("{:>9}  {}", note.bytes, note.text))));
        }
    }

    /// Who is left alone and why, and then who would be ended.
    pub fn survey(&mut self, survey: &Survey) {
        survey.unlisted.iter().for_each(|gpus| self.say(format!("{gpus}.")));
        for spared in &survey.spared {
            let why = if spared.is_another_users { "it is another user's" } else { "it is not certain" };
            let (mark, advice) = (table::mark(spared.severity), spared.advice.clone().on(self.host.clone()));
            self.say(format!("{mark} {}\n  {advice}\n  Left alone, as {why}.", spared.evidence));
        }
        survey.evidence.iter().for_each(|evidence| self.say(format!("! {evidence}")));
        self.list(&survey.victims.listed);
    }
}

fn promise(victims: &Victims) -> String {
    let size = victims.expected.map_or("An unknown amount".into(), |bytes| bytes.to_string());
    let when = if victims.waits_for_forks { ", once the forks have exited" } else { "" };
    format!("{size} should come back{when}.")
}

/// `place` follows the count of victims.
pub fn kill_question(victims: &Victims, manner: Manner, place: &str) -> String {
    let who = count(victims.listed.len(), "process") + place;
    let grace = match manner {
        Manner::End(_) if victims.are_launchers => {
            return format!("End {who} with TERM? {}", promise(victims));
        }
        Manner::End(grace) => span(grace.as_millis() as u64),
        Manner::Only(signal) => return format!("Send {signal} to {who}?"),
    };
    format!("End {who}? TERM first, KILL after {grace}. {}", promise(victims))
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
