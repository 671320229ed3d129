//! What is copied into the job: machine code, the `table` of its arguments, the agent's source and the native part.
//!
//! The new thread writes the native part to a memfd, and has the loader load that. If the job has a Python, the
//! thread then takes the interpreter's lock as any extension's thread would, and runs `inject.py`. It
//! leaves the outcome where the monitor can read it, waits a second, and unmaps all of this. It never waits for
//! the monitor. The monitor, for its part, writes nothing here once the thread exists, since the address may be
//! the job's again by then.
//!
//! A collection on that thread would run the job's finalisers there. Turning the collector off would race with the
//! job's own `gc.disable()`, so the thread leaves every setting alone, and lowers the count of new objects meanwhile.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{Ordering, fence};

use super::processor::{CODE, PAGE};
use super::refusal::Refusal;
use super::table::{
    self, ANSWER, ANSWER_LIMIT, ANSWERED, NO_PYTHON, NOT_RUNNING, RAISED, STATE, THREAD_ID, TOKEN,
};
use super::target::Target;
use crate::monitor::agent::{bundle, native};
use crate::monitor::proc::PROC;
use crate::monitor::text::Text;

const INJECT: &str = include_str!("../../../../assets/python/inject.py");
const LOADER: [(&str, &str); 2] = [
    ("loader.py", include_str!("../../../../assets/python/loader.py")),
    ("light_typing.py", include_str!("../../../../assets/python/light_typing.py")),
];

pub struct Payload {
    bytes: Vec<u8>,
    /// Tells our mapping from whatever the job has put in its place.
    token: u64,
}

impl Payload {
    pub fn new(target: &Target) -> Self {
        // As far as strings and objects go, JSON is Python.
        let files = bundle::sources().chain(LOADER.map(|(name, text)| (name.into(), text.into())));
        let files: serde_json::Map<_, _> = files.map(|(name, text)| (name, text.into())).collect();
        let source = format!("FILES = {}\n{INJECT}\0", serde_json::Value::from(files));

        let token = RandomState::new().hash_one(());
        let source = if target.has_python { &*source } else { "" };
        let library = if target.dlopen.is_some() { native::LIBRARY } else { &[] };
        let size = PAGE + (table::LENGTH + source.len() + library.len()) as u64;
        let of_library =
            [(table::LENGTH + source.len()) as u64, library.len() as u64, target.dlopen.unwrap_or(0)];
        let words = [token, 0, 0, size, target.system_call, target.has_known_collector.into()]
            .into_iter()
            .chain(target.functions.iter().copied())
            .chain(of_library);
        let mut bytes = CODE.to_vec();
        bytes.resize(PAGE as usize, 0);
        bytes.extend(words.flat_map(u64::to_le_bytes));
        // The loader goes by a library's name, so this must not be one that the job could use for a memfd of its own.
        bytes.resize(PAGE as usize + table::PATH, 0);
        bytes.extend(PROC.path("self", &format!("task/{}/fd", target.inner_pid)).as_bytes());
        bytes.resize(PAGE as usize + table::PATH_END, b'/');
        bytes.resize(PAGE as usize + table::LENGTH, 0);
        bytes.extend(source.as_bytes());
        bytes.extend(library);
        Self { bytes, token }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    /// For `pthread_create`: where to put the thread's id, where it starts, and its argument.
    pub fn thread_arguments(mapping: u64) -> (u64, u64, u64) {
        (mapping + PAGE + THREAD_ID as u64, mapping, mapping + PAGE)
    }

    /// `None` while the thread is at work. Then whether it has started the agent. If it has gone unheard, only the
    /// channel can tell, and this is true.
    pub fn outcome(&self, memory: &File, mapping: u64) -> Option<Result<bool, Refusal>> {
        let read =
            |place: usize, bytes: &mut [u8]| memory.read_exact_at(bytes, mapping + PAGE + place as u64).ok();
        let word = |place: usize| {
            let mut bytes = [0; 8];
            read(place, &mut bytes).map(|()| u64::from_le_bytes(bytes))
        };
        let (state, mut answer) = (word(STATE), [0; ANSWER_LIMIT]);
        // The thread writes the state last, and Arm may reorder reads.
        fence(Ordering::Acquire);
        read(ANSWER, &mut answer);
        fence(Ordering::Acquire);
        let answer = answer.split(|&byte| byte == 0).next().unwrap_or_default();
        // The letters are those of `inject.py`.
        Some(match (state.filter(|_| word(TOKEN) == Some(self.token)), answer) {
            (Some(0), _) => return None,
            (Some(NOT_RUNNING), _) | (Some(ANSWERED), b"E") => Err(Refusal::Exiting),
            (Some(RAISED), _) => Err(Refusal::Raised),
            (Some(NO_PYTHON), _) | (Some(ANSWERED), b"N") => Ok(false),
            (Some(ANSWERED), [b'F', setting @ ..]) => Err(Refusal::Forbidden(Text::from_bytes(setting))),
            (Some(ANSWERED), [_, why @ ..]) => Err(Refusal::Agent(Text::from_bytes(why))),
            _ => Ok(true),
        })
    }
}
