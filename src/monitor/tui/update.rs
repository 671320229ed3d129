//! Turns an event into new state, and perhaps an effect for the loop to carry out. No I/O.

use std::sync::Arc;

use crossterm::event::{Event as Input, KeyEventKind};

use super::state::{Control, Effect, Ending, Hits, Playback, State};
use super::trends::Trends;
use super::{actions, input};
use crate::monitor::action::{Outcome, Reply, Step};
use crate::monitor::model::Look;
use crate::monitor::source::local::NoDriver;
use crate::monitor::source::recording::RecordingError;

pub enum Event {
    Input(Input),
    Look(Arc<Look>),
    Drawn(Hits),
    /// With the ticket of the step.
    Replied(u64, Box<Reply>),
    /// The looks that follow start earlier in the recording, or belong to the next of several.
    Rewound,
    RecordingEnded(Option<RecordingError>),
    NoDriver(NoDriver),
    /// An event of the feed at this place.
    Host(usize, Box<Event>),
    /// What is odd about a host that answers.
    Notes(Vec<String>),
    /// Why a host gave no sample.
    Lost(String),
    /// A signal, or the loss of the terminal, asks for this.
    Demand(Effect),
}

pub fn update(state: &mut State, event: Event) -> Option<Effect> {
    match event {
        Event::Input(Input::Key(key)) if key.kind != KeyEventKind::Release => {
            return input::press(state, key);
        }
        Event::Input(Input::Mouse(mouse)) => input::point(state, mouse),
        Event::Drawn(hits) => state.note_drawn(hits),
        Event::Input(_) | Event::Host(..) | Event::Notes(_) | Event::Lost(_) => {}
        Event::Look(look) => {
            // A paused recording sends a look only when it seeks.
            if state.is_recording() || state.playback != Playback::Paused {
                state.trends.note(&look.model);
                state.look = Some(look);
                state.arrange();
            }
        }
        Event::Replied(ticket, reply) => {
            let request = state.request.as_ref().filter(|_| ticket == state.ticket)?;
            if let Ok(Step::Done(Outcome::Holders(answers))) = &*reply {
                let by_kind = answers
                    .each
                    .first()
                    .and_then(|answer| Some(answer.value.as_ref()?.live.as_ref()?.by_kind));
                state.kinds = Some(request.targets.clone()).zip(by_kind);
            }
            if state.mode.awaits_reply() {
                state.mode = actions::shown(state, request.action, *reply);
                return Some(Effect::Steer(Control::Refresh));
            }
        }
        Event::Rewound => {
            state.trends = Trends::default();
            if state.playback == Playback::Ended {
                state.playback = Playback::Running;
            }
        }
        Event::RecordingEnded(fault) => {
            if state.playback == Playback::Running {
                state.playback = Playback::Ended;
            }
            if let Some(fault) = fault {
                state.notify("Recording", format!("The recording {fault}."));
                state.ending = Ending::Faulty(fault);
            }
        }
        Event::NoDriver(no_driver) => {
            state.ending = Ending::NoDriver(no_driver);
            return Some(Effect::Quit);
        }
        Event::Demand(effect) => return Some(effect),
    }
    None
}
