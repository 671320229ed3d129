//! Frames as a person sees them, and what keys do.

use std::sync::Arc;

use crossterm::event::{Event as Input, KeyCode, KeyEvent};
use ratatui::prelude::*;
use unicode_width::UnicodeWidthStr;

use super::state::{Access, Dialog, Mode, State, Tone};
use super::theme::Theme;
use super::update::{Effect, Event, update};
use super::work::Task;
use crate::scene::Scene;

/// Two ranks, one with a stray context; a job that is not attached; and a dead job's workers.
fn busy_machine() -> Scene {
    let mut scene = Scene::new(2);
    scene.process(4120, 50, "python train.py").pool(0, [27_000, 18_000, 14_000]);
    scene.process(4121, 50, "python train.py").pool(1, [27_000, 18_000, 14_000]).pool(0, [0, 0, 0]);
    scene.process(5000, 50, "python serve.py --名前 \x1b[2J").uses(1, 9_000);
    scene.list(3300, 0, 4_706);
    for worker in [3307, 3308] {
        scene.fork(worker, 3300, 1, 0).named("pt_data_worker");
    }
    scene
}

fn one_job_each(gpus: u32) -> Scene {
    let mut scene = Scene::new(gpus);
    for gpu in 0..gpus {
        scene.process(4120 + gpu, 50, "python train.py").pool(gpu, [27_000, 18_000, 14_000]);
    }
    scene
}

fn showing(scene: &Scene) -> State {
    let mut state = State::new(Access::Full, Theme { has_color: false });
    show(&mut state, scene);
    state
}

fn show(state: &mut State, scene: &Scene) {
    update(state, Event::Look(Arc::new(scene.look())));
}

fn press(state: &mut State, code: KeyCode) -> Option<Effect> {
    update(state, Event::Input(Input::Key(KeyEvent::from(code))))
}

fn typed(state: &mut State, keys: &str) -> Option<Effect> {
    keys.chars()
        .map(|key| press(state, if key == '\n' { KeyCode::Enter } else { KeyCode::Char(key) }))
        .last()
        .flatten()
}

fn frame(state: &State, width: u16, height: u16) -> String {
    let mut buffer = Buffer::empty(Rect::new(0, 0, width, height));
    super::view::draw(buffer.area, &mut buffer, state);
    let line = |y| {
        let mut line = String::new();
        while line.width() < width.into() {
            line += buffer[(line.width() as u16, y)].symbol();
        }
        line.trim_end().to_owned() + "\n"
    };
    (0..height).map(line).collect()
}

/// Asks to end the selected row, and has the task answer with a question.
fn ask(state: &mut State) {
    let Some(Effect::Work(ticket, task)) = typed(state, "K") else { panic!("K started no task") };
    let question =
        Dialog::notice("Kill", Tone::Bad, vec!["End 2 processes? 4.6 GiB should come back.".into()]);
    let listing = vec!["   3307  user1  python train.py".into(), "   3308  user1  python train.py".into()];
    update(
        state,
        Event::Finished(ticket, Mode::Dialog(Box::new(Dialog { listing, on_yes: Some(task), ..question }))),
    );
}

#[test]
fn a_busy_machine() {
    insta::assert_snapshot!(frame(&showing(&busy_machine()), 120, 32));
}

#[test]
fn eight_gpus_and_their_jobs_at_80_by_24() {
    insta::assert_snapshot!(frame(&showing(&one_job_each(8)), 80, 24));
}

#[test]
fn a_question() {
    let mut state = showing(&busy_machine());
    ask(&mut state);
    insta::assert_snapshot!(frame(&state, 80, 24));
}

#[test]
fn details() {
    let mut state = showing(&busy_machine());
    typed(&mut state, "j");
    press(&mut state, KeyCode::Enter);
    insta::assert_snapshot!(frame(&state, 100, 24));
}

#[test]
fn help() {
    let mut state = showing(&busy_machine());
    typed(&mut state, "?");
    insta::assert_snapshot!(frame(&state, 80, 24));
}

#[test]
fn no_size_panics() {
    for scene in [busy_machine(), one_job_each(0), one_job_each(1), one_job_each(8), one_job_each(16)] {
        for keys in ["", "?", "E", "\n"] {
            let mut state = showing(&scene);
            typed(&mut state, keys);
            for width in [0, 1, 2, 7, 13, 40, 200] {
                for height in [0, 1, 2, 3, 5, 13, 50] {
                    assert_eq!(frame(&state, width, height).lines().count(), usize::from(height));
                }
            }
        }
    }
}

#[test]
fn the_cursor_follows_its_process_when_rows_move() {
    let mut scene = busy_machine();
    let mut state = showing(&scene);
    typed(&mut state, "j");
    scene.process(60, 50, "python new.py").uses(0, 600);
    show(&mut state, &scene);
    assert_eq!((state.cursor, state.selected().unwrap().pid), (2, 4120));
}

#[test]
fn an_answer_goes_to_what_was_asked_about_whatever_is_selected_by_then() {
    let mut state = showing(&busy_machine());
    ask(&mut state);
    show(&mut state, &one_job_each(2));
    assert!(
        matches!(typed(&mut state, "y"), Some(Effect::Work(_, Task::PlanKill(_, pids))) if pids == [3307, 3308])
    );
}

#[test]
fn only_y_is_yes_and_not_before_the_question() {
    let mut state = showing(&busy_machine());
    assert!(typed(&mut state, "Ky").is_none());
    press(&mut state, KeyCode::Esc);
    for key in [KeyCode::Enter, KeyCode::Char('K'), KeyCode::Char(' '), KeyCode::Char('n')] {
        ask(&mut state);
        assert!(press(&mut state, key).is_none());
    }
}
