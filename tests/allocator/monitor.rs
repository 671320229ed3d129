//! A bare reader of this process's own channel, sharing no code with the writer.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::Value;

use crate::standin::eventually;

pub const PREDICT: u32 = 1;
pub const EMPTY_CACHE: u32 = 2;
pub const PATIENT: Duration = Duration::from_secs(30);
const REQUEST: u64 = 64;
const STATE: u64 = 4 << 10;
const REPLY: u64 = 256 << 10;
const POOL_SECTION: u64 = 3;

pub struct Monitor {
    channel: File,
    id: u64,
    /// What each pool must be called.
    pub backend: &'static str,
}

/// The first byte of a device's UUID, then its live, cached and releasable bytes.
pub type Pool = (u8, [u64; 3]);

impl Monitor {
    pub fn find() -> Option<Self> {
        let is_channel = |path: &std::path::PathBuf| {
            path.read_link().is_ok_and(|target| target.to_string_lossy().starts_with("/memfd:vramscope"))
        };
        let path =
            std::fs::read_dir("/proc/self/fd").unwrap().flatten().map(|fd| fd.path()).find(is_channel)?;
        Some(Self {
            channel: File::options().read(true).write(true).open(path).unwrap(),
            id: 0,
            backend: "vramscope\0",
        })
    }

    pub fn pools(&self) -> Vec<Pool> {
        let state = eventually("a whole state frame", || self.frame(STATE));
        let (mut rest, mut pools) = (&state[..], Vec::new());
        while !rest.is_empty() {
            let (body, after) = rest[8..].split_at(number(&rest[4..8]) as usize);
            if number(&rest[..4]) == POOL_SECTION {
                assert!(body[16..].starts_with(self.backend.as_bytes()));
                pools.push((body[0], [40, 48, 56].map(|at| number(&body[at..at + 8]))));
            }
            rest = after;
        }
        pools
    }

    /// Sends a request, and returns once the job has picked it up.
    pub fn send(&mut self, ask: u32, allowed: Duration) {
        self.id += 1;
        let deadline = (SystemTime::now() + allowed).duration_since(UNIX_EPOCH).unwrap().as_millis() as u64;
        let payload = [self.id, deadline, ask.into()].map(u64::to_le_bytes).concat();
        let prefix = [payload.len() as u32, crc32fast::hash(&payload)].map(u32::to_le_bytes).concat();
        self.channel.write_all_at(&[prefix, payload].concat(), REQUEST).unwrap();
        eventually("the job to take the request", || self.reply());
    }

    pub fn outcome(&self) -> Value {
        eventually("the outcome", || self.reply().filter(|reply| reply.get("working").is_none()))
    }

    pub fn ask(&mut self, ask: u32) -> Value {
        self.send(ask, PATIENT);
        self.outcome()
    }

    fn reply(&self) -> Option<Value> {
        let payload = self.frame(REPLY)?;
        let (id, body) = payload.split_at_checked(8)?;
        (number(id) == self.id).then(|| serde_json::from_slice(body).unwrap())
    }

    fn frame(&self, offset: u64) -> Option<Vec<u8>> {
        let mut prefix = [0; 8];
        self.channel.read_exact_at(&mut prefix, offset).unwrap();
        let mut payload = vec![0; number(&prefix[..4]) as usize];
        self.channel.read_exact_at(&mut payload, offset + 8).ok()?;
        (u64::from(crc32fast::hash(&payload)) == number(&prefix[4..])).then_some(payload)
    }
}

fn number(little_endian: &[u8]) -> u64 {
    little_endian.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
}
