//! A real pseudo-terminal, and the screen that a person would see on it.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, LocalModes, Winsize};

use crate::world::{VRAMSCOPE, wait_for};

pub struct Terminal {
    pub child: Child,
    master: Option<File>,
    slave: File,
    screen: vt100::Parser,
}

impl Terminal {
    pub fn open(arguments: &str) -> Self {
        Self::shell(&format!("exec {VRAMSCOPE} {arguments}"), (130, 40))
    }

    /// Runs a shell command, with the terminal as its controlling one.
    pub fn shell(command: &str, (columns, rows): (u16, u16)) -> Self {
        let master = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        pty::unlockpt(&master).unwrap();
        rustix::io::ioctl_fionbio(&master, true).unwrap();
        let name = pty::ptsname(&master, Vec::new()).unwrap();
        let slave = File::from(
            rustix::fs::open(name, OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty()).unwrap(),
        );
        termios::tcsetwinsize(&master, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 })
            .unwrap();

        let mut shell = Command::new("setsid");
        shell.args(["--ctty", "sh", "-c", command]).env("TERM", "xterm-256color").env("LANG", "C.UTF-8");
        let end = || slave.try_clone().unwrap();
        let child = shell.stdin(end()).stdout(end()).stderr(end()).spawn().unwrap();
        Self { child, master: Some(master.into()), slave, screen: vt100::Parser::new(rows, columns, 0) }
    }

    pub fn text(&mut self) -> String {
        let mut bytes = [0; 65_536];
        while let Some(length @ 1..) = self.master.as_mut().and_then(|master| master.read(&mut bytes).ok()) {
            self.screen.process(&bytes[..length]);
        }
        self.screen.screen().contents()
    }

    pub fn press(&mut self, keys: &str) {
        self.master.as_mut().unwrap().write_all(keys.as_bytes()).unwrap();
    }

    #[track_caller]
    pub fn wait(&mut self, condition: impl Fn(&str) -> bool) -> String {
        let deadline = Instant::now() + Duration::from_secs(30);
        loop {
            let text = self.text();
            if condition(&text) {
                return text;
            }
            assert!(Instant::now() < deadline, "the screen shows:\n{text}");
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// Waits until the words are on the screen.
    #[track_caller]
    pub fn shows(&mut self, words: &str) -> String {
        self.wait(|text| text.contains(words))
    }

    /// Waits for the exit code, and checks that the terminal is as it was found.
    #[track_caller]
    pub fn exits(&mut self) -> i32 {
        let status = wait_for(|| {
            self.text();
            self.child.try_wait().unwrap()
        });
        if self.master.is_some() {
            assert!(self.is_restored(), "{}", self.text());
        }
        status.code().unwrap()
    }

    pub fn is_restored(&mut self) -> bool {
        self.text();
        let modes = termios::tcgetattr(&self.slave).unwrap().local_modes;
        let screen = self.screen.screen();
        modes.contains(LocalModes::ECHO | LocalModes::ICANON)
            && !screen.alternate_screen()
            && !screen.hide_cursor()
            && screen.mouse_protocol_mode() == vt100::MouseProtocolMode::None
    }

    /// Whether keys reach the program one at a time, and unechoed.
    pub fn is_raw(&self) -> bool {
        let modes = termios::tcgetattr(&self.slave).unwrap().local_modes;
        !modes.intersects(LocalModes::ECHO | LocalModes::ICANON | LocalModes::ISIG)
    }

    /// Makes every write block, as when a connection stalls.
    pub fn stop_reading(&self) {
        termios::tcflow(&self.slave, termios::Action::OOff).unwrap();
    }

    /// As when the window is closed, or the connection drops.
    pub fn hang_up(&mut self) {
        self.master = None;
    }
}
