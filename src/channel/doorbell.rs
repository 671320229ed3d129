//! The job's side of the doorbell: a pipe that lets the channel's thread sleep until it is wanted.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::Mode;
use rustix::pipe::PipeFlags;

use super::descriptor::Descriptor;
use super::layout::Doorbell;

#[derive(Debug)]
pub struct Pipe {
    /// Where monitors find it.
    pub address: Doorbell,
    reader: Descriptor,
    writer: Descriptor,
}

impl Pipe {
    pub fn new() -> io::Result<Self> {
        let (reader, writer) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        // So that an exporter can ring without the right to write everything. `/proc` guards the way here.
        let _ = rustix::fs::fchmod(&reader, Mode::from_raw_mode(0o622));
        let descriptor = reader.as_raw_fd();
        let (reader, writer) = (Descriptor::new(reader.into())?, Descriptor::new(writer.into())?);
        Ok(Self { address: Doorbell { descriptor, inode: reader.inode }, reader, writer })
    }

    /// Both ends or neither. Without its reader a write would raise SIGPIPE in the job, and without
    /// its writer a wait would return at once, for ever.
    fn ends(&self) -> Option<(&File, &File)> {
        self.reader.get().zip(self.writer.get())
    }

    /// Sleeps until the bell rings or the time is up.
    pub fn wait(&self, timeout: Duration) {
        let Some((reader, _)) = self.ends() else { return std::thread::sleep(timeout) };
        let rang = poll(&mut [PollFd::new(reader, PollFlags::IN)], Timespec::try_from(timeout).ok().as_ref());
        // The job may have taken the number during the wait.
        if let (Ok(1..), Some(mut reader)) = (rang, self.reader.get()) {
            // A failed read only means an early tick.
            let _ = reader.read(&mut [0; 4096]);
        }
    }

    pub fn ring(&self) {
        if let Some((_, mut writer)) = self.ends() {
            // A pipe that is full has been rung already.
            let _ = writer.write(&[0]);
        }
    }
}
