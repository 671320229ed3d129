//! Where things lie in a channel: the header, and three checksummed frames.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

/// The name given to `memfd_create`.
pub const NAME: &str = "vramscope";
pub const SIZE: u64 = 1 << 20;
const VERSION: u32 = 1;
const MAGIC: [u8; 8] = *b"VRAMSCOP";
const HEADER_LEN: usize = 64;
const FRAME_PREFIX: usize = 8;

pub const REQUEST: Frame = Frame::between(64, 4 << 10);
pub const STATE: Frame = Frame::between(4 << 10, 256 << 10);
pub const REPLY: Frame = Frame::between(256 << 10, SIZE);

/// Why a channel's bytes are invalid.
#[derive(Debug, thiserror::Error)]
pub enum Damage {
    #[error("its channel is corrupt ({0})")]
    Corrupt(&'static str),
    #[error("its channel has version {0}, and this vramscope reads version {VERSION}")]
    Newer(u32),
    #[error("its channel is corrupt or stopped in the middle of a write")]
    Torn,
    #[error("its channel cannot be read ({0})")]
    Io(#[from] io::Error),
}

/// What kind of code writes a channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writer {
    Allocator = 1,
    Agent = 2,
}

/// A pipe of the job's. One byte written to it asks for fresh figures and a look at the mailbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Doorbell {
    pub descriptor: i32,
    pub inode: u64,
}

/// Written once, before the file is sealed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub writer: Writer,
    /// In the writer's own PID namespace.
    pub pid: u32,
    /// Field 22 of `/proc/PID/stat`.
    pub start: u64,
    pub doorbell: Option<Doorbell>,
    /// It can scan the job's objects without keeping any alive.
    pub scans_safely: bool,
}

impl Header {
    pub fn write(&self, file: &File) -> io::Result<()> {
        let mut bytes = MAGIC.to_vec();
        bytes.extend(VERSION.to_le_bytes());
        bytes.extend((self.writer as u32).to_le_bytes());
        bytes.extend(self.pid.to_le_bytes());
        bytes.extend(self.doorbell.map_or(-1, |bell| bell.descriptor).to_le_bytes());
        bytes.extend(self.start.to_le_bytes());
        bytes.extend(self.doorbell.map_or(0, |bell| bell.inode).to_le_bytes());
        bytes.push(self.scans_safely.into());
        bytes.resize(HEADER_LEN - 4, 0);
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        file.write_all_at(&bytes, 0)
    }

    pub fn read(file: &impl FileExt) -> Result<Self, Damage> {
        let mut bytes = [0; HEADER_LEN];
        file.read_exact_at(&mut bytes, 0)?;
        let mut fields = Fields(&bytes);
        if fields.array()? != MAGIC {
            return Err(Damage::Corrupt("wrong magic number"));
        }
        // The version comes before the checksum: a later version may keep that elsewhere.
        match fields.u32()? {
            VERSION => {}
            0 => return Err(Damage::Corrupt("version 0")),
            newer => return Err(Damage::Newer(newer)),
        }
        let (covered, checksum) = bytes.split_at(HEADER_LEN - 4);
        if crc32fast::hash(covered).to_le_bytes() != checksum {
            return Err(Damage::Corrupt("wrong header checksum"));
        }
        let writer = match fields.u32()? {
            1 => Writer::Allocator,
            _ => Writer::Agent,
        };
        let (pid, descriptor) = (fields.u32()?, fields.u32()? as i32);
        let (start, inode) = (fields.u64()?, fields.u64()?);
        let doorbell = (descriptor >= 0).then_some(Doorbell { descriptor, inode });
        Ok(Self { writer, pid, start, doorbell, scans_safely: fields.u32()? & 1 == 1 })
    }
}

/// A region that holds a length, a CRC-32 and a payload.
///
/// The checksum replaces locks and memory ordering: a reader that overlaps a write sees a mismatch and
/// tries again, on any architecture, and the writer never waits.
#[derive(Clone, Copy, Debug)]
pub struct Frame {
    offset: u64,
    capacity: usize,
}

impl Frame {
    const fn between(start: u64, end: u64) -> Self {
        Self { offset: start, capacity: (end - start) as usize - FRAME_PREFIX }
    }

    pub fn write(self, file: &impl FileExt, payload: &[u8]) -> io::Result<()> {
        if payload.len() > self.capacity {
            return Err(io::Error::other("the payload is larger than its frame"));
        }
        let mut bytes = Vec::with_capacity(FRAME_PREFIX + payload.len());
        bytes.extend((payload.len() as u32).to_le_bytes());
        bytes.extend(crc32fast::hash(payload).to_le_bytes());
        bytes.extend(payload);
        file.write_all_at(&bytes, self.offset)
    }

    /// One attempt. A frame that was never written has an empty payload.
    pub fn read(self, file: &impl FileExt) -> Result<Vec<u8>, Damage> {
        let mut prefix = [0; FRAME_PREFIX];
        file.read_exact_at(&mut prefix, self.offset)?;
        let mut fields = Fields(&prefix);
        let (length, checksum) = (fields.u32()? as usize, fields.u32()?);
        if length > self.capacity {
            return Err(Damage::Torn);
        }
        let mut payload = vec![0; length];
        file.read_exact_at(&mut payload, self.offset + FRAME_PREFIX as u64)?;
        if crc32fast::hash(&payload) == checksum { Ok(payload) } else { Err(Damage::Torn) }
    }
}

/// Takes little-endian fields off the front of a byte string.
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    const SHORT: Damage = Damage::Corrupt("a record ends early");

    pub fn take(&mut self, length: usize) -> Result<&'a [u8], Damage> {
        self.0.split_off(..length).ok_or(Self::SHORT)
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Damage> {
        self.take(N)?.try_into().map_err(|_| Self::SHORT)
    }

    pub fn u32(&mut self) -> Result<u32, Damage> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, Damage> {
        self.array().map(u64::from_le_bytes)
    }
}
