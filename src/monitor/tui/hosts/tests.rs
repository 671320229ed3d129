//! The overview as a person sees it, and what keys do there.

use std::sync::Arc;

use crossterm::event::{Event as Input, KeyCode, KeyEvent};

use super::Hosts;
use crate::monitor::scene::Scene;
use crate::monitor::tui::state::{Access, Connection, Effect, Mode, State};
use crate::monitor::tui::tests::{drawn, kill_proposal};
use crate::monitor::tui::theme::Theme;
use crate::monitor::tui::update::Event;
use crate::monitor::tui::view;
use crate::monitor::units::Bytes;

fn tell(hosts: &mut Hosts, place: usize, event: Event) {
    hosts.update(Event::Host(place, Box::new(event)));
}

fn press(hosts: &mut Hosts, code: KeyCode) -> Option<(usize, Effect)> {
    hosts.update(Event::Input(Input::Key(KeyEvent::from(code))))
}

fn frame(hosts: &Hosts, width: u16, height: u16) -> String {
    drawn(width, height, |area, buffer| _ = view::hosts::draw(area, buffer, hosts))
}

/// A Slurm job on two hosts and one of torchrun on two, leftovers, a job with no split, memory that no
/// listed process explains, and several faults.
fn lab() -> Hosts {
    let screen = |number| State {
        connection: Some(Connection { target: format!("gpu{number:02}").into(), trouble: None }),
        ..State::new(Access::Full, Theme { has_color: false, is_ascii: false }, Default::default())
    };
    let mut hosts = Hosts::new((1..=16).map(screen).collect());
    for place in 0..14 {
        let mut scene = Scene::new(if place == 7 { 4 } else { 8 });
        for gpu in (0..8).filter(|_| (1..5).contains(&place)) {
            let rank = scene.process(100 + gpu, 50, "python train.py").pool(gpu, [40_000, 18_000, 14_000]);
            let rank = rank.variable("RANK", &((place + 1) % 2 * 8 + gpu).to_string());
            if place < 3 {
                rank.variable("SLURM_JOB_ID", "42");
            } else {
                let rank = rank.variable("MASTER_ADDR", "gpu04").variable("MASTER_PORT", "29500");
                rank.with(|process| process.user = Some("ada".into()));
            }
        }
        match place {
            0 => {
                scene.list(3300, 0, 30_000);
                scene.fork(3307, 3300, 1, 0).named("pt_data_worker");
            }
            5 => _ = scene.process(200, 50, "./solver").uses(2, 600),
            6 => scene.0.gpus[3].error = Some("the GPU is lost: it has fallen off the bus".into()),
            9 => scene.0.gpus[0].memory.as_mut().unwrap().used = Bytes::mib(30_000),
            _ => {}
        }
        let mut look = scene.look();
        for gpu in &mut look.model.sample.gpus {
            gpu.uuid = Some(format!("GPU-{place}-{}", gpu.index).into());
        }
        tell(&mut hosts, place as usize, Event::Look(Arc::new(look)));
    }
    tell(&mut hosts, 8, Event::Notes(vec!["clock 3 min ahead".into()]));
    hosts.note_silence(12, std::time::Duration::from_secs(7));
    tell(&mut hosts, 13, Event::Lost("it is unreachable: No route to host".into()));
    tell(&mut hosts, 14, Event::Lost("its vramscope is too old to stream; upgrade it there".into()));
    hosts
}

#[test]
fn sixteen_hosts_at_80_by_24() {
    insta::assert_snapshot!(frame(&lab(), 80, 24));
}

#[test]
fn users_and_jobs_across_hosts() {
    let mut hosts = lab();
    let frames = ['u', 'r'].map(|key| {
        press(&mut hosts, KeyCode::Char(key));
        frame(&hosts, 80, 10)
    });
    insta::assert_snapshot!(frames.join("\n"));
    for code in [KeyCode::Down, KeyCode::Down, KeyCode::Enter] {
        press(&mut hosts, code);
    }
    assert!(frame(&hosts, 80, 24).starts_with("gpu05  node7"));
}

#[test]
fn one_hosts_question_never_appears_on_anothers_screen() {
    let mut hosts = lab();
    let [first, second] = [0, 1].map(|expected| {
        for code in [KeyCode::Esc, KeyCode::Esc, KeyCode::Home, KeyCode::Down].into_iter().take(3 + expected)
        {
            press(&mut hosts, code);
        }
        press(&mut hosts, KeyCode::Enter);
        let Some((place, Effect::Work(ticket, _))) = press(&mut hosts, KeyCode::Char('K')) else {
            panic!("no task")
        };
        assert_eq!(place, expected);
        ticket
    });
    assert_eq!(first, second);
    tell(&mut hosts, 0, Event::Replied(first, kill_proposal(&[3307])));
    assert!(matches!([0, 1].map(|place| &hosts.list[place].screen.mode), [Mode::Table, Mode::Busy { .. }]));
}

#[test]
fn no_size_panics_and_ascii_is_ascii() {
    for key in ['x', 'u', 'r', '?'] {
        let mut hosts = lab();
        hosts.theme.is_ascii = true;
        press(&mut hosts, KeyCode::End);
        press(&mut hosts, KeyCode::Char(key));
        for (width, height) in
            [0, 1, 7, 40, 200].into_iter().flat_map(|width| [0, 1, 4, 13, 50].map(|height| (width, height)))
        {
            assert!(frame(&hosts, width, height).is_ascii());
        }
    }
}
