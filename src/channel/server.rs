//! The job's side of a channel: one thread that publishes figures and serves the mailbox.
//!
//! The thread asks the allocator for its figures, so allocating costs nothing extra.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, Mode, SealFlags};
use rustix::pipe::PipeFlags;
use serde_json::{Value, json};
use uuid::Uuid;

use super::descriptor::Descriptor;
use super::floors::Floors;
use super::layout::{self, Doorbell, Header, REPLY, REQUEST, STATE, Writer};
use super::mailbox::{Ask, Reply, Request};
use super::mapping::Mapping;
use super::signals::Blocked;
use super::state::{History, Pool, State};
use super::{ledger, unix_ms};

/// How often an unwatched job publishes, which is also how often it samples its floor.
const TICK: Duration = Duration::from_millis(250);

/// A shorter time without allocations is not published as a pause.
const SHORTEST_PAUSE_MS: u64 = 2_000;

/// The allocator behind a channel. Every method runs on the channel's thread.
pub trait Publisher: Send + 'static {
    /// The figures now. The server fills in `idle_ms` and the last pause.
    fn pools(&mut self) -> Vec<Pool>;
    /// The JSON of the latest out-of-memory error. It is asked for after each call of `pools`.
    fn oom(&mut self, _pools: &[Pool]) -> Option<String> {
        None
    }
    /// The bytes that `empty_cache` would return now, or why it would refuse.
    fn predict(&mut self) -> Result<u64, String>;
    /// Returns cache to the driver. Nothing may be freed once `unix_ms()` has passed `deadline_ms`
    /// unless the work had begun by then.
    fn empty_cache(&mut self, deadline_ms: u64) -> Result<Emptied, String>;
}

/// The outcome of an empty-cache request, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Emptied {
    /// Releasable just before the release.
    pub predicted: u64,
    /// The measured drop in what the allocator holds.
    pub returned: u64,
}

/// An open channel. Dropping it stops the thread and closes the channel.
#[derive(Debug)]
pub struct Server {
    pid: u32,
    stop: Arc<AtomicBool>,
    doorbell: Arc<Pipe>,
    /// Held open only so that monitors can find the channel.
    _file: Descriptor,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    pub fn start(publisher: impl Publisher) -> io::Result<Self> {
        let doorbell = Arc::new(Pipe::new()?);
        let file = create(Some(doorbell.address))?;
        let mut service = Service {
            memory: Mapping::new(&file)?,
            publisher,
            state: identity(),
            started: Instant::now(),
            floors: BTreeMap::new(),
            last_allocation: BTreeMap::new(),
            last_pause: BTreeMap::new(),
            served: None,
        };
        service.publish();
        seal(&file)?;
        let file = Descriptor::new(file)?;

        let stop = Arc::new(AtomicBool::new(false));
        let (stopped, bell) = (Arc::clone(&stop), Arc::clone(&doorbell));
        let _blocked = Blocked::all_but_faults();
        let thread = std::thread::Builder::new().name("vramscope".into()).spawn(move || {
            while !stopped.load(Ordering::Acquire) {
                service.publish();
                service.serve();
                bell.wait(TICK);
            }
            // A monitor reads this after the job has gone.
            service.publish();
        })?;
        Ok(Self { pid: std::process::id(), stop, doorbell, _file: file, thread: Some(thread) })
    }

    /// Has the figures published at once, without waiting for that.
    pub fn wake(&self) {
        self.doorbell.ring();
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.pid != std::process::id() {
            // A forked child has the handle but not the thread.
            return std::mem::forget(thread);
        }
        self.stop.store(true, Ordering::Release);
        self.doorbell.ring();
        // The publisher may have held the last reference to whatever owns this server.
        if let Some(thread) = thread.filter(|t| t.thread().id() != std::thread::current().id()) {
            let _ = thread.join();
        }
    }
}

/// A new channel of this process, with its header. Monitors ignore it until it is sealed.
pub fn create(doorbell: Option<Doorbell>) -> io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(rustix::fs::memfd_create(layout::NAME, flags)?);
    rustix::fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
    file.set_len(layout::SIZE)?;
    let (pid, start) = (std::process::id(), own_start()?);
    let header = Header { writer: Writer::Allocator, pid, start, doorbell, scans_safely: false };
    header.write(&file)?;
    Ok(file)
}

pub fn seal(file: &File) -> io::Result<()> {
    Ok(rustix::fs::fcntl_add_seals(file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?)
}

pub fn own_start() -> io::Result<u64> {
    let stat = std::fs::read("/proc/self/stat")?;
    // Field 2 is the command, which may hold anything. What follows its `)` begins at field 3.
    String::from_utf8_lossy(&stat)
        .rsplit_once(')')
        .and_then(|(_, fields)| fields.split_whitespace().nth(22 - 3)?.parse().ok())
        .ok_or_else(|| io::Error::other("/proc/self/stat has no start time"))
}

/// Whether this process has a ledger, its own or an inherited one, that says that it shares.
pub fn is_sharing() -> bool {
    let link = format!("/memfd:{} (deleted)", ledger::NAME.to_string_lossy());
    let paths = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten().map(|entry| entry.path());
    let says_so = |file: File| {
        let mut flag = [0];
        file.read_exact_at(&mut flag, 8 * ledger::Field::IsSharing as u64).is_ok() && flag == [1]
    };
    paths
        .filter(|path| path.read_link().is_ok_and(|target| target == *link))
        .flat_map(File::open)
        .any(says_so)
}

pub fn identity() -> State {
    let words: Vec<_> = std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
    let rank = std::env::var("RANK").ok().and_then(|rank| rank.parse().ok());
    State { command: super::secrets::mask_command(&words.join("\0")), rank, ..State::default() }
}

struct Service<P> {
    memory: Mapping,
    publisher: P,
    state: State,
    started: Instant,
    floors: BTreeMap<Uuid, Floors>,
    /// For each device, its count of allocations and when that last changed.
    last_allocation: BTreeMap<Uuid, (u64, u64)>,
    /// For each device, the length of its last pause and when that ended.
    last_pause: BTreeMap<Uuid, (u64, u64)>,
    served: Option<u64>,
}

impl<P: Publisher> Service<P> {
    fn publish(&mut self) {
        let now = self.started.elapsed().as_millis() as u64;
        self.state.pools = self.publisher.pools();
        self.state.oom = self.publisher.oom(&self.state.pools);
        for pool in &mut self.state.pools {
            self.floors.entry(pool.device).or_default().note(now, pool.live);
            let (count, changed_ms) =
                self.last_allocation.entry(pool.device).or_insert((pool.allocations, now));
            if *count != pool.allocations {
                if now - *changed_ms >= SHORTEST_PAUSE_MS {
                    self.last_pause.insert(pool.device, (now - *changed_ms, now));
                }
                (*count, *changed_ms) = (pool.allocations, now);
            }
            pool.idle_ms = now - *changed_ms;
            if let Some(&(length_ms, ended_ms)) = self.last_pause.get(&pool.device) {
                (pool.pause_ms, pool.since_pause_ms) = (length_ms, now - ended_ms);
            }
        }
        self.state.history.clear();
        for (&device, floors) in &self.floors {
            let scales = floors.scales();
            let history = scales.map(|(period_ms, floors_mib)| History { device, period_ms, floors_mib });
            self.state.history.extend(history);
        }
        self.state.sequence += 1;
        self.state.written_ms = unix_ms();
        // A failed write leaves an ageing heartbeat, which monitors show.
        let _ = STATE.write(&self.memory, &self.state.encode());
    }

    fn serve(&mut self) {
        let Ok(request) = REQUEST.read(&self.memory).and_then(|bytes| Request::decode(&bytes)) else {
            return;
        };
        if self.served.replace(request.id) == Some(request.id) || unix_ms() > request.deadline_ms {
            return;
        }
        self.reply(request, json!({"working": "waiting for the GPU"}));
        let outcome = match request.ask {
            Some(Ask::Predict) => self.publisher.predict().map(|bytes| json!({"predicted": bytes})),
            Some(Ask::EmptyCache) => self
                .publisher
                .empty_cache(request.deadline_ms)
                .map(|done| json!({"predicted": done.predicted, "returned": done.returned})),
            Some(Ask::Holders | Ask::Growth | Ask::Kinds | Ask::PlanTidy | Ask::Tidy) => {
                Err("only the Python agent can name holders".into())
            }
            Some(Ask::Peak) => Err("only the Python agent can record a profile".into()),
            None => Err("the job's allocator does not know this request".into()),
        };
        self.publish();
        self.reply(request, outcome.unwrap_or_else(|error| json!({"error": error})));
    }

    fn reply(&self, request: Request, body: Value) {
        // A monitor that gets no reply reports that at its deadline.
        let _ = REPLY.write(&self.memory, &Reply { id: request.id, body }.encode());
    }
}

/// The job's side of the doorbell: a pipe that lets the channel's thread sleep until it is wanted.
#[derive(Debug)]
struct Pipe {
    /// Where monitors find it.
    address: Doorbell,
    reader: Descriptor,
    writer: Descriptor,
}

impl Pipe {
    fn new() -> io::Result<Self> {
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
    fn wait(&self, timeout: Duration) {
        let Some((reader, _)) = self.ends() else { return std::thread::sleep(timeout) };
        let rang = poll(&mut [PollFd::new(reader, PollFlags::IN)], Timespec::try_from(timeout).ok().as_ref());
        // The job may have taken the number during the wait.
        if let (Ok(1..), Some(mut reader)) = (rang, self.reader.get()) {
            // A failed read only means an early tick.
            let _ = reader.read(&mut [0; 4096]);
        }
    }

    fn ring(&self) {
        if let Some((_, mut writer)) = self.ends() {
            // A pipe that is full has been rung already.
            let _ = writer.write(&[0]);
        }
    }
}
