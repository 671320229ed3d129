//! The screen. Everything that can block runs on other threads and reports through one channel;
//! this thread turns each event into new state and draws it.

mod actions;
mod feed;
pub mod hosts;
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
mod work;

use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

pub use self::feed::Feed;
use self::feed::Link;
pub use self::state::Ending;
use self::state::{Access, Effect, State};
use self::terminal::Screen;
use self::theme::Theme;
use self::update::{Event, update};
use self::work::Worker;
use crate::monitor::action::pipeline::Policy;
use crate::monitor::output::selection::Selection;

#[derive(Clone, Debug)]
pub struct Settings {
    /// `None` is a second when live, and the recorded pace in a replay.
    pub interval: Option<Duration>,
    pub policy: Policy,
    pub selection: Selection,
    pub ascii: bool,
    pub mouse: bool,
}

pub fn run(feed: Feed, settings: Settings) -> std::io::Result<Ending> {
    let access = match &feed {
        Feed::Recording { origin, reader } => {
            Access::Recording { name: origin.name(), note: reader.note.clone() }
        }
        Feed::Live(_) if settings.policy.is_readonly => Access::ReadOnly,
        Feed::Live(_) => Access::Full,
    };
    // Bounded, so that a feed waits for a screen that cannot keep up.
    let (sender, events) = mpsc::sync_channel(64);
    let mut screen = Screen::open(sender.clone(), settings.mouse)?;
    let mut state = State::new(access, Theme::from_environment(settings.ascii), settings.selection.clone());
    let ((controls, steered), mut worker) = (mpsc::channel(), Worker::default());
    // It stays empty in a replay, so that no action can run there.
    let pipeline = Arc::new(OnceLock::new());
    let (link, shared) = (
        Link { events: sender.clone(), controls: steered, interval: settings.interval },
        Arc::clone(&pipeline),
    );
    std::thread::spawn(move || link.run(feed, settings.policy, &shared));
    loop {
        // Either a signal has ended the screen, or the terminal has gone and there is nobody to tell.
        let Ok(hits) = screen.draw(|area, buffer| view::draw(area, buffer, &state)) else {
            return Ok(state.ending);
        };
        update(&mut state, Event::Drawn(hits));
        let Ok(first) = events.recv() else { return Ok(state.ending) };
        for event in std::iter::once(first).chain(events.try_iter().take(1_000)) {
            // A question is drawn before any key can answer it.
            let must_draw = matches!(event, Event::Replied(..));
            match update(&mut state, event) {
                Some(Effect::Quit) => return Ok(state.ending),
                Some(Effect::Suspend) => screen.suspend()?,
                Some(Effect::Resume) => screen.resume()?,
                Some(Effect::Repaint) => screen.repaint()?,
                Some(Effect::Steer(control)) => _ = controls.send(control),
                Some(Effect::Work(ticket, call)) => {
                    let (Some(pipeline), events) = (pipeline.get(), sender.clone()) else { continue };
                    worker.start(pipeline, call, move |reply| {
                        _ = events.send(Event::Replied(ticket, Box::new(reply)))
                    });
                }
                None => {}
            }
            if !state.awaits_reply() {
                worker.cancel();
            }
            if must_draw {
                break;
            }
        }
    }
}
