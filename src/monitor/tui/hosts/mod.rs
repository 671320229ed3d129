//! The screen of several hosts: an overview, from which each host's usual screen opens.
//!
//! Each host has a thread that asks for samples and makes looks of them, so no host can hold up another or
//! the keyboard. Looks are drawn a few times a second however many arrive, and keys at once.

pub mod state;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

use self::state::Hosts;
use super::state::{Control, Effect};
use super::terminal::Screen;
use super::theme::Theme;
use super::update::Event;
use super::work::Worker;
use super::{Settings, view};
use crate::monitor::action::pipeline::{Host, Pipeline};
use crate::monitor::source::monitor::Monitor;
use crate::monitor::source::remote::Remote;
use crate::monitor::source::{Scan, ticks};

const FRAME: Duration = Duration::from_millis(250);
/// A sample that is this much overdue makes its host slow. One hung GPU delays it by less.
const LATE: Duration = Duration::from_secs(4);
/// Longer than any step of an action takes with the usual timeouts. A dead connection is noticed much sooner.
const STEP_TIMEOUT: Duration = Duration::from_secs(120);

pub fn run(remotes: &[Arc<Remote>], settings: Settings) -> std::io::Result<()> {
    let (sender, events) = mpsc::sync_channel(64);
    let mut screen = Screen::open(sender.clone(), settings.mouse)?;
    let (targets, theme) =
        (remotes.iter().map(|remote| remote.target.clone()), Theme::from_environment(settings.ascii));
    let mut hosts = Hosts::new(targets, settings.policy.is_readonly, theme, settings.selection);
    let interval = settings.interval.unwrap_or(Duration::from_secs(1));
    let start = |(place, remote): (usize, &Arc<Remote>)| {
        let (remote, events, (controls, steered)) = (Arc::clone(remote), sender.clone(), mpsc::channel());
        std::thread::spawn(move || feed(place, &remote, interval, &events, &steered));
        controls
    };
    let controls: Vec<_> = remotes.iter().enumerate().map(start).collect();
    let mut heard = vec![Instant::now(); remotes.len()];
    let timeout = STEP_TIMEOUT + settings.policy.timeout.unwrap_or_default();
    let pipeline = |remote: &Arc<Remote>| {
        Arc::new(Pipeline::new(Host::Remote(Arc::clone(remote), timeout), settings.policy))
    };
    let (pipelines, mut worker) = (Vec::from_iter(remotes.iter().map(pipeline)), Worker::default());
    loop {
        for (place, heard) in heard.iter().enumerate().filter(|(_, heard)| heard.elapsed() > interval + LATE)
        {
            hosts.note_silence(place, heard.elapsed());
        }
        let Ok(hits) = screen.draw(|area, buffer| view::hosts::draw(area, buffer, &hosts)) else {
            return Ok(());
        };
        hosts.update(Event::Drawn(hits));
        let due = Instant::now() + FRAME;
        while let Some(Ok(event)) =
            due.checked_duration_since(Instant::now()).map(|left| events.recv_timeout(left))
        {
            // A question is drawn before any key can answer it.
            let must_draw = match &event {
                Event::Host(place, event) => {
                    if matches!(**event, Event::Look(_)) {
                        heard[*place] = Instant::now();
                    }
                    hosts.open == Some(*place)
                }
                _ => true,
            };
            match hosts.update(event) {
                Some((_, Effect::Quit)) => return Ok(()),
                Some((_, Effect::Suspend)) => screen.suspend()?,
                Some((_, Effect::Resume)) => screen.resume()?,
                Some((_, Effect::Repaint)) => screen.repaint()?,
                Some((place, Effect::Steer(control))) => _ = controls[place].send(control),
                Some((place, Effect::Work(ticket, call))) => {
                    let events = sender.clone();
                    worker.start(&pipelines[place], call, move |reply| {
                        _ = events
                            .send(Event::Host(place, Box::new(Event::Replied(ticket, Box::new(reply)))));
                    });
                }
                None => {}
            }
            if !hosts.open.is_some_and(|place| hosts.list[place].screen.awaits_reply()) {
                worker.cancel();
            }
            if must_draw {
                break;
            }
        }
    }
}

/// Sends one host's looks, or the reason for each that is missing, until the screen has gone.
fn feed(
    place: usize,
    remote: &Arc<Remote>,
    interval: Duration,
    events: &SyncSender<Event>,
    controls: &Receiver<Control>,
) -> Option<()> {
    let (monitor, scan) = (Monitor::of(Arc::clone(remote)), Cell::new(Scan::Routine));
    let send = |event| events.send(Event::Host(place, Box::new(event))).ok();
    let wait = |rest| {
        let control = controls.recv_timeout(rest);
        if let Ok(Control::Workers(wanted)) = control {
            scan.set(if wanted { Scan::WithWorkers } else { Scan::Routine });
        }
        control != Err(RecvTimeoutError::Disconnected)
    };
    let mut notes = Vec::new();
    ticks(interval, wait).try_for_each(|()| {
        let look = match monitor.next_look(scan.get()) {
            Ok(look) => look,
            Err(why) => return send(Event::Lost(why)),
        };
        if look.model.elapsed_ms.is_none() {
            send(Event::Rewound)?;
        }
        if std::mem::replace(&mut notes, remote.notes()) != notes {
            send(Event::Notes(notes.clone()))?;
        }
        send(Event::Look(Arc::new(look)))
    })
}
