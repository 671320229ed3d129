//! The commands that only look at several hosts: the screen, `--once`, `--json` and `doctor`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::group::{Group, PerHost, remotes, same_as};
use crate::monitor::cli::args::Options;
use crate::monitor::cli::failure::Done;
use crate::monitor::cli::output::{conclude, print, print_json, print_json_line, sleep_while_read};
use crate::monitor::cli::show::{Output, output_width, screen};
use crate::monitor::cli::view::View;
use crate::monitor::model::{Look, Severity};
use crate::monitor::output::hosts::{self, Summary, aliases};
use crate::monitor::output::selection::Selection;
use crate::monitor::output::table;
use crate::monitor::source::{Scan, sleep, ticks, ticks_for};
use crate::monitor::text::count;
use crate::monitor::tui::Feed;

/// Someone who is looking sees that a host is slow, so it is given longer before it loses its connection.
const SCREEN_TIMEOUT: Duration = Duration::from_secs(30);
/// In a stream, a host's figures are repeated for this long after the next were due.
const LATE: Duration = Duration::from_secs(4);

pub fn show(options: &Options, view: &View) -> Done {
    let (output, selection) = (Output::chosen(options, view), view.filters.selection());
    if output == Output::Screen {
        let remotes = remotes(options, options.timeout.unwrap_or_default().max(SCREEN_TIMEOUT));
        return screen(remotes.into_iter().map(Feed::Remote).collect(), options, view, None);
    }
    let group = Group::new(options);
    if output == Output::JsonStream {
        return stream(&group, options.pace(), &selection);
    }
    let looks = if output == Output::Json {
        watch_shown(&group, selection.clone())
    } else {
        group.ask(Duration::ZERO, |_, host| host.monitor.next_settled_look())
    };
    let printed = if output == Output::Json {
        print_json(&group.looks_document(&looks, &selection))
    } else {
        let text = tables(&group, &looks, &selection);
        print(&text)
    };
    conclude(printed, group.report_missing(&looks))
}

fn watch_shown(group: &Group, selection: Selection) -> PerHost<Look> {
    group.watch(move |look, orphans| selection.shows_orphans(look, orphans))
}

/// Each host's own table, and last, where it stays in view, what they come to.
fn tables(group: &Group, answers: &PerHost<Look>, selection: &Selection) -> String {
    let (width, targets) = (output_width(), Vec::from_iter(group.targets()));
    let same_as = same_as(answers);
    let counted = answers.iter().enumerate().filter(|&(place, _)| same_as[place].is_none());
    let looks: Vec<_> = counted.filter_map(|(place, look)| Some((place, look.as_ref().ok()?))).collect();
    let own = |&(place, look): &(usize, &Look)| {
        format!("── {}\n{}\n", targets[place], table::render(look, selection, width))
    };
    let summary = |(place, answer): (usize, &Result<Look, String>)| {
        let seen = match (answer, same_as[place]) {
            (_, Some(other)) => Err(aliases::sentence(targets[other])),
            (Ok(look), _) => Ok((Summary::of(look, selection), group.hosts[place].remote.notes())),
            (Err(why), _) => Err(format!("! {why}")),
        };
        (targets[place], seen)
    };
    let summaries: Vec<_> = answers.iter().enumerate().map(summary).collect();
    let known: Vec<_> = summaries.iter().filter_map(|(_, seen)| Some(&seen.as_ref().ok()?.0)).collect();
    let machines = same_as.iter().filter(|other| other.is_none()).count();
    let jobs = hosts::jobs(&looks, &targets, selection).into_iter().map(|(line, _)| line).collect();
    let blocks = [jobs, hosts::users(&looks, selection), hosts::overview(&summaries, width)];
    // A heading alone is left out.
    let lines = blocks
        .into_iter()
        .filter(|block| block.len() > 1)
        .flat_map(|block| block.into_iter().chain([String::new()]));
    let lines = lines.chain([hosts::tally(&known, machines)]).map(|line| line.trim_end().to_owned() + "\n");
    looks.iter().map(own).chain(lines).collect()
}

/// Each line has every host's latest answer, so a slow host delays no other after the first line.
fn stream(group: &Group, interval: Duration, selection: &Selection) -> Done {
    let first = group.ask(Duration::ZERO, |_, host| host.monitor.next_look(Scan::Routine));
    let follow = |(host, first): (&Arc<super::group::Host>, Result<Look, String>)| {
        let latest = Arc::new(Mutex::new((first.map(Arc::new), Instant::now())));
        let (host, shared) = (Arc::clone(host), Arc::clone(&latest));
        std::thread::spawn(move || {
            // Half a step ahead of the printing, so that no answer is printed twice or never.
            sleep(interval / 2);
            for () in ticks(interval, sleep) {
                let answer = host.monitor.next_look(Scan::Routine).map(Arc::new);
                *shared.lock() = (answer, Instant::now());
            }
        });
        latest
    };
    let latest: Vec<_> = group.hosts.iter().zip(first).map(follow).collect();
    ticks(interval, sleep_while_read).try_for_each(|()| {
        let answers = latest.iter().zip(&group.hosts).map(|(latest, host)| match latest.lock().clone() {
            (Ok(_), then) if then.elapsed() > interval + LATE => Err(host.remote.silence(then.elapsed())),
            (answer, _) => answer,
        });
        let answers: PerHost<Arc<Look>> = answers.collect();
        print_json_line(&group.looks_document(&answers, selection))
    })
}

pub fn doctor(group: &Group, options: &Options, watch: Option<Duration>, selection: Selection) -> Done {
    let (watch, interval) = (watch.unwrap_or_default(), options.pace());
    group.ask(watch, move |_, host| {
        // A host that drops out for a while is judged on what was seen since it came back.
        ticks_for(watch, interval).for_each(|()| _ = host.monitor.next_look(Scan::Routine));
        Ok(())
    });
    let looks = watch_shown(group, selection.clone());
    let has_problem =
        |look: &&Look| selection.findings(look).any(|finding| finding.severity == Severity::Problem);
    // Another user, or another container, may see other problems on the same GPUs.
    let sees_the_same = |place: usize, other: usize| {
        let viewer = |place: usize| {
            looks[place].as_ref().ok().map(|look| (&look.model.sample.host.name, look.model.sample.host.uid))
        };
        viewer(place) == viewer(other)
    };
    let same_as: Vec<_> = (same_as(&looks).into_iter().enumerate())
        .map(|(place, other)| other.filter(|&other| sees_the_same(place, other)))
        .collect();
    let distinct = looks.iter().zip(&same_as).filter_map(|(look, other)| other.is_none().then_some(look));
    let troubled = distinct.clone().flatten().filter(has_problem).count();
    let printed = if options.json {
        print_json(&group.looks_document(&looks, &selection))
    } else {
        let sections = group.hosts.iter().zip(&looks).zip(&same_as).filter_map(|((host, look), other)| {
            let target = &host.remote.target;
            if let &Some(other) = other {
                return Some(format!(
                    "── {target}: {}\n",
                    aliases::sentence(&group.hosts[other].remote.target)
                ));
            }
            let notes: String = host.remote.notes().iter().map(|note| format!("- Note: {note}.\n")).collect();
            Some(format!("── {target}\n{notes}{}", table::diagnosis(look.as_ref().ok()?, &selection)))
        });
        let examined = distinct.clone().flatten().count();
        let tally = format!(
            "\n{examined} of {} examined; {troubled} with problems.\n",
            count(distinct.count(), "host")
        );
        print(&sections.chain([tally]).collect::<String>())
    };
    conclude(printed, group.report_missing(&looks) && troubled == 0)
}
