//! The screen. Everything that can block runs on other threads and reports through one channel;
//! this thread turns each event into new state and draws it.

mod actions;
mod feed;
mod hosts;
mod input;
mod keys;
mod line;
mod state;
mod table;
mod terminal;
#[cfg(test)]
mod tests;
mod theme;
mod tree;
mod trends;
mod update;
mod verdict;
mod view;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc;
use std::time::{Duration, Instant};

pub use self::feed::Feed;
use self::hosts::Hosts;
use self::state::Effect;
pub use self::state::Ending;
use self::terminal::Screen;
use self::theme::Theme;
use self::update::Event;
use crate::monitor::action::pipeline::Policy;
use crate::monitor::output::selection::Selection;

/// The looks of hosts that are not open are drawn this often, however many arrive.
const FRAME: Duration = Duration::from_millis(250);
/// A sample that is this much overdue makes its host slow. One hung GPU delays it by less.
const LATE: Duration = Duration::from_secs(4);

#[derive(Clone, Debug)]
pub struct Settings {
    /// `None` is a second when live, and the recorded pace in a replay.
    pub interval: Option<Duration>,
    pub policy: Policy,
    pub selection: Selection,
    pub ascii: bool,
    pub mouse: bool,
}

/// `feeds` is this host, a recording, or any number of other hosts.
pub fn run(feeds: Vec<Feed>, settings: Settings) -> std::io::Result<Ending> {
    // Bounded, so that a feed waits for a screen that cannot keep up.
    let (sender, events) = mpsc::sync_channel(64);
    let mut screen = Screen::open(sender.clone(), settings.mouse)?;
    let (theme, is_readonly) = (Theme::from_environment(settings.ascii), settings.policy.is_readonly);
    let states = feeds.iter().map(|feed| feed.first_state(is_readonly, theme, settings.selection.clone()));
    let mut hosts = Hosts::new(states.collect());
    let links =
        feeds.into_iter().enumerate().map(|(place, feed)| feed.start(place, &settings, sender.clone()));
    let links = Vec::from_iter(links);
    let late = settings.interval.unwrap_or(feed::USUAL_PACE) + LATE;
    // The number of the step of an action that the screen is waiting for, or 0.
    let (awaited, mut steps) = (Arc::new(AtomicU64::new(0)), 0);
    loop {
        hosts.note_silences(late);
        // Either a signal has ended the screen, or the terminal has gone and there is nobody to tell.
        let Ok(hits) = screen.draw(|area, buffer| view::hosts::draw(area, buffer, &hosts)) else {
            return Ok(hosts.ending());
        };
        hosts.update(Event::Drawn(hits));
        let (drawn, mut frame) = (Instant::now(), if hosts.are_remote() { FRAME } else { Duration::MAX });
        for _ in 0..1_000 {
            let Ok(event) = events.recv_timeout(frame.saturating_sub(drawn.elapsed())) else { break };
            let is_reply = matches!(&event, Event::Host(_, event) if matches!(**event, Event::Replied(..)));
            if !matches!(event, Event::Host(place, _) if hosts.open != Some(place)) {
                frame = Duration::ZERO;
            }
            match hosts.update(event) {
                Some((_, Effect::Quit)) => return Ok(hosts.ending()),
                Some((_, Effect::Suspend)) => screen.suspend()?,
                Some((_, Effect::Resume)) => screen.resume()?,
                Some((_, Effect::Repaint)) => screen.repaint()?,
                Some((place, Effect::Steer(control))) => _ = links[place].controls.send(control),
                Some((place, Effect::Work(ticket, call))) => {
                    steps += 1;
                    awaited.store(steps, Ordering::Relaxed);
                    let (pipeline, sender, awaited) =
                        (Arc::clone(&links[place].pipeline), sender.clone(), Arc::clone(&awaited));
                    std::thread::spawn(move || {
                        let reply = pipeline.get()?.call(call, &|| awaited.load(Ordering::Relaxed) == steps);
                        sender
                            .send(Event::Host(place, Box::new(Event::Replied(ticket, Box::new(reply)))))
                            .ok()
                    });
                }
                None => {}
            }
            if !hosts.open.is_some_and(|place| hosts.list[place].screen.awaits_reply()) {
                awaited.store(0, Ordering::Relaxed);
            }
            // A question is drawn before any key can answer it.
            if is_reply {
                break;
            }
        }
    }
}
