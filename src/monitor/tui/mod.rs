//! The screen. Everything that can block runs on other threads and reports through one channel;
//! this thread turns each event into new state and draws it.

mod feed;
pub mod hosts;
mod input;
mod keys;
mod line;
mod propose;
mod relay;
mod state;
mod table;
mod task;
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

use std::sync::mpsc;

pub use self::feed::Feed;
pub use self::relay::Relay;
pub use self::state::Ending;
use self::state::{Access, Effect, State};
use self::terminal::Screen;
use self::theme::Theme;
use self::update::{Event, update};
pub use self::work::Settings;
use self::work::Workers;

pub fn run(feed: Feed, settings: Settings) -> std::io::Result<Ending> {
    let access = match &feed {
        Feed::Recording { origin, reader } => {
            Access::Recording { name: origin.name(), note: reader.note.clone() }
        }
        Feed::Live(_) if settings.readonly => Access::ReadOnly,
        Feed::Live(_) => Access::Full,
    };
    // Bounded, so that a feed waits for a screen that cannot keep up.
    let (sender, events) = mpsc::sync_channel(64);
    let mut screen = Screen::open(sender.clone(), settings.mouse)?;
    let mut state = State::new(access, Theme::from_environment(settings.ascii), settings.selection.clone());
    let workers = Workers::start(feed, settings, sender);
    loop {
        // Either a signal has ended the screen, or the terminal has gone and there is nobody to tell.
        let Ok(hits) = screen.draw(|area, buffer| view::draw(area, buffer, &state)) else {
            return Ok(state.ending);
        };
        update(&mut state, Event::Drawn(hits));
        let Ok(first) = events.recv() else { return Ok(state.ending) };
        for event in std::iter::once(first).chain(events.try_iter().take(1_000)) {
            // A question is drawn before any key can answer it.
            let must_draw = matches!(event, Event::Finished(..));
            match update(&mut state, event) {
                Some(Effect::Quit) => return Ok(state.ending),
                Some(Effect::Suspend) => screen.suspend()?,
                Some(Effect::Resume) => screen.resume()?,
                Some(Effect::Repaint) => screen.repaint()?,
                Some(Effect::Steer(control)) => workers.steer(control),
                Some(Effect::Work(ticket, task)) => workers.work(ticket, task),
                None => {}
            }
            if !state.awaits_task() {
                workers.cancel();
            }
            if must_draw {
                break;
            }
        }
    }
}
