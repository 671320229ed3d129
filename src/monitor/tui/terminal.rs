//! Takes the terminal over, and gives it back whatever happens.
//!
//! That includes a panic, a signal, Ctrl-Z and a terminal that has gone. Keys and signals become events for
//! `update`.

use std::io::{self, BufWriter, Stdout};
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::SyncSender;
use std::time::Duration;

use crossterm::style::Print;
use crossterm::terminal::{self, EnterAlternateScreen, LeaveAlternateScreen};
use crossterm::{cursor, execute};
use ratatui::Terminal;
use ratatui::backend::CrosstermBackend;
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use rustix::event::{PollFd, PollFlags, poll};
use signal_hook::consts::{SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP};
use signal_hook::iterator::Signals;

use super::state::{Effect, Hits};
use super::update::Event;
use crate::monitor::agent::attach;

/// Clicks and the wheel alone. crossterm's own command also reports every movement.
const MOUSE_ON: &str = "\x1b[?1000h\x1b[?1006h";
const MOUSE_OFF: &str = "\x1b[?1006l\x1b[?1000l";
/// How long after a signal to end we wait for a terminal that takes no output.
const QUIT_TIMEOUT: Duration = Duration::from_secs(2);
/// A shell ends a stopped job with TERM and CONT together. This lets the TERM be noticed first.
const SIGNAL_DELAY: Duration = Duration::from_millis(250);

/// Set by a signal to end, after which the terminal is not taken again.
static IS_ENDING: AtomicBool = AtomicBool::new(false);

pub struct Screen {
    /// Never dropped: ratatui would print a complaint, and so panic, on a terminal that has gone.
    terminal: ManuallyDrop<Terminal<CrosstermBackend<BufWriter<Stdout>>>>,
    mouse: bool,
}

impl Screen {
    /// Also starts the threads that turn keys, signals and a hang-up into events.
    pub fn open(events: SyncSender<Event>, mouse: bool) -> io::Result<Self> {
        let mut endings = Signals::new([SIGINT, SIGTERM, SIGHUP, SIGQUIT])?;
        let mut job_control = Signals::new([SIGTSTP, SIGCONT])?;
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            leave();
            report(panic);
            // A screen that has lost one of its threads would go on showing old figures.
            std::process::exit(101);
        }));
        let output = BufWriter::with_capacity(64 << 10, io::stdout());
        let screen =
            Self { mouse, terminal: ManuallyDrop::new(Terminal::new(CrosstermBackend::new(output))?) };
        enter(mouse)?;

        let (on_ending, on_job_control, on_hangup) = (events.clone(), events.clone(), events.clone());
        std::thread::spawn(move || {
            endings.forever().next();
            IS_ENDING.store(true, Ordering::Relaxed);
            // A full queue wakes the screen by itself.
            let _ = on_ending.try_send(Event::Demand(Effect::Quit));
            std::thread::sleep(QUIT_TIMEOUT);
            // The screen's thread is blocked in a write. The modes can be restored without one.
            restore_modes();
            signal_hook::low_level::exit(0)
        });
        std::thread::spawn(move || {
            job_control.forever().try_for_each(|signal| {
                let effect = if signal == SIGTSTP { Effect::Suspend } else { Effect::Resume };
                on_job_control.send(Event::Demand(effect)).ok()
            })
        });
        // crossterm spins without returning once the terminal has gone, so that is watched apart.
        std::thread::spawn(move || {
            while poll(&mut [PollFd::new(&io::stdout(), PollFlags::empty())], None).is_err() {}
            on_hangup.send(Event::Demand(Effect::Quit)).ok()
        });
        std::thread::spawn(move || {
            while let Ok(input) = crossterm::event::read() {
                events.send(Event::Input(input)).ok()?;
            }
            events.send(Event::Demand(Effect::Quit)).ok()
        });
        Ok(screen)
    }

    pub fn draw(&mut self, view: impl FnOnce(Rect, &mut Buffer) -> Hits) -> io::Result<Hits> {
        if IS_ENDING.load(Ordering::Relaxed) {
            return Err(io::ErrorKind::Interrupted.into());
        }
        let mut hits = Hits::default();
        self.terminal.draw(|frame| hits = view(frame.area(), frame.buffer_mut()))?;
        Ok(hits)
    }

    /// Forgets what is on the terminal, so that the next frame is drawn whole.
    pub fn repaint(&mut self) -> io::Result<()> {
        let size = self.terminal.size()?;
        self.terminal.resize(size.into())
    }

    /// Returns when the shell continues the process.
    pub fn suspend(&mut self) -> io::Result<()> {
        leave();
        attach::between_borrows(|| signal_hook::low_level::emulate_default_handler(SIGTSTP))?;
        self.resume()
    }

    /// Takes the terminal again, as a shell resets it and writes to it while the process is stopped.
    /// In the background this stops the process until it is brought to the foreground.
    pub fn resume(&mut self) -> io::Result<()> {
        if is_in_background() {
            std::thread::sleep(SIGNAL_DELAY);
        }
        if IS_ENDING.load(Ordering::Relaxed) {
            return Ok(());
        }
        // crossterm sets the modes only if it believes that they are not set.
        terminal::disable_raw_mode()?;
        enter(self.mouse)?;
        self.repaint()
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        leave();
    }
}

fn enter(mouse: bool) -> io::Result<()> {
    terminal::enable_raw_mode()?;
    execute!(io::stdout(), EnterAlternateScreen, cursor::Hide, Print(if mouse { MOUSE_ON } else { "" }))
}

fn leave() {
    // Each step is tried whether or not the one before could be done.
    let _ = execute!(io::stdout(), Print(MOUSE_OFF), LeaveAlternateScreen, cursor::Show);
    restore_modes();
}

fn restore_modes() {
    // In the background the modes are the shell's, and setting them would stop this process.
    if !is_in_background() {
        let _ = terminal::disable_raw_mode();
    }
}

fn is_in_background() -> bool {
    rustix::termios::tcgetpgrp(io::stdout()).is_ok_and(|group| group != rustix::process::getpgrp())
}
