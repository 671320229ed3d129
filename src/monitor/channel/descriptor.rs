//! The monitor's side of a channel. It trusts nothing: the monitor may be root, and the job may
//! put any file behind the descriptor at any moment.

use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::time::Duration;

use rustix::fs::{Mode, OFlags, SealFlags};

use super::view::View;
use crate::channel::layout::{self, Damage, Header, STATE, Writer};
use crate::channel::state::{self, State};
use crate::channel::unix_ms;
use crate::monitor::model::oom::parse_brief;
use crate::monitor::proc::{PROC, own_link};
use crate::monitor::sample::{self, Pid, Process, SplitSource};
use crate::monitor::units::Bytes;

/// A write takes microseconds, unless its thread loses the CPU half-way.
const RETRY_PAUSES_US: [u64; 6] = [0, 0, 50, 200, 1_000, 4_000];

/// An open, verified channel of some process.
pub struct Channel<F = File> {
    pub file: F,
    pid: Pid,
    uid: u32,
    descriptor: i32,
}

/// Opens a process's descriptor for `access`, but only if `expected` accepts it.
///
/// An `O_PATH` handle pins the file without opening it, so no device, FIFO or network file system
/// is touched before the checks, and nothing can be swapped in after them.
fn open_checked(
    pid: Pid,
    descriptor: i32,
    link: &str,
    access: OFlags,
    expected: impl Fn(&Metadata) -> bool,
) -> io::Result<File> {
    let pinned = File::from(rustix::fs::open(
        PROC.link(pid, descriptor),
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
    )?);
    let own_path = own_link(&pinned);
    if std::fs::read_link(&own_path)?.as_os_str() != link || !expected(&pinned.metadata()?) {
        return Err(io::Error::other("the descriptor is not what it was said to be"));
    }
    let flags = access | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    Ok(rustix::fs::open(own_path, flags, Mode::empty())?.into())
}

/// Opens a sealed memfd of this name, with a channel's size, that the process's user owns.
pub(super) fn open_memfd(process: &Process, descriptor: i32, name: &str, access: OFlags) -> io::Result<File> {
    let file = open_checked(process.pid, descriptor, &format!("/memfd:{name} (deleted)"), access, |file| {
        // gVisor gives a memfd one link.
        file.is_file() && file.nlink() <= 1 && file.uid() == process.uid && file.len() >= layout::SIZE
    })?;
    if !rustix::fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL) {
        return Err(io::Error::other("it is not sealed"));
    }
    Ok(file)
}

impl Channel {
    pub fn open(process: &Process, descriptor: i32, access: OFlags) -> io::Result<Self> {
        let file = open_memfd(process, descriptor, layout::NAME, access)?;
        Ok(Self { file, pid: process.pid, uid: process.uid, descriptor })
    }

    pub fn inode(&self) -> u64 {
        self.file.metadata().map_or(0, |file| file.ino())
    }

    pub fn into_view(self, should_last: bool) -> Channel<View> {
        let Self { file, pid, uid, descriptor } = self;
        Channel { file: View::of(file, should_last), pid, uid, descriptor }
    }
}

impl<F: FileExt> Channel<F> {
    /// Wakes the writer. Returns false if it has no doorbell, and then it wakes by itself.
    pub fn ring(&self, header: &Header) -> bool {
        header.doorbell.is_some_and(|bell| {
            let link = format!("pipe:[{}]", bell.inode);
            let is_theirs = |pipe: &Metadata| pipe.file_type().is_fifo() && pipe.uid() == self.uid;
            let pipe = open_checked(self.pid, bell.descriptor, &link, OFlags::WRONLY, is_theirs);
            pipe.and_then(|mut pipe| pipe.write(&[0])).is_ok()
        })
    }

    pub fn state(&self) -> Result<State, Damage> {
        for pause in RETRY_PAUSES_US {
            std::thread::sleep(Duration::from_micros(pause));
            match STATE.read(&self.file) {
                Err(Damage::Torn) => {}
                payload => return State::decode(&payload?),
            }
        }
        Err(Damage::Torn)
    }

    pub fn to_sample(&self, header: Option<&Header>, state: Result<State, Damage>) -> sample::Channel {
        let source = match header.map(|header| header.writer) {
            Some(Writer::Allocator) => SplitSource::Allocator,
            _ => SplitSource::Agent,
        };
        let empty = sample::Channel { descriptor: self.descriptor, source, ..Default::default() };
        match state {
            Err(damage) => {
                let (pid, descriptor) = (self.pid, self.descriptor);
                log_once!("{pid}: channel {descriptor}: {damage}");
                sample::Channel { damage: Some(damage.to_string().into()), ..empty }
            }
            Ok(state) => sample::Channel {
                fault: state.fault.map(Into::into),
                age_ms: unix_ms().saturating_sub(state.written_ms),
                rank: state.rank,
                pools: state.pools.into_iter().map(pool).collect(),
                history: state.history.into_iter().map(floors).collect(),
                contexts: state.contexts.into_iter().map(context).collect(),
                oom: state.oom.and_then(|json| parse_brief(json.as_bytes())),
                ..empty
            },
        }
    }
}

/// Whether `process` wrote this header, rather than inherited the channel through a fork.
pub fn is_written_by(header: &Header, process: &Process) -> bool {
    header.pid == process.inner_pid && header.start == process.start
}

fn pool(pool: state::Pool) -> sample::PoolStats {
    sample::PoolStats {
        device: pool.device.to_string().into(),
        backend: pool.backend.into(),
        live: Bytes(pool.live),
        cached: Bytes(pool.cached),
        releasable: Bytes(pool.releasable),
        releasable_exact: pool.releasable_exact,
        can_release: pool.can_release,
        expandable: pool.expandable,
        mostly_graph_pools: pool.mostly_graph_pools,
        mostly_private_pools: pool.mostly_private_pools,
        peak_live: Bytes(pool.peak_live),
        peak_held: Bytes(pool.peak_held),
        retries: (!pool.lacks_failure_counts).then_some(pool.retries),
        ooms: (!pool.lacks_failure_counts).then_some(pool.ooms),
        allocations: pool.allocations,
        idle_ms: Some(pool.idle_ms),
        last_pause: (pool.pause_ms > 0)
            .then_some(sample::Pause { length_ms: pool.pause_ms, ago_ms: pool.since_pause_ms }),
        limit: pool.limit.map(Bytes),
    }
}

fn context(context: state::Context) -> sample::Context {
    let state::Context { device, is_sure, file, line, call } = context;
    let call = (!call.is_empty()).then(|| call.into());
    sample::Context {
        device: device.to_string().into(),
        made_at: sample::Place { file: file.into(), line, call, sure: is_sure },
    }
}

fn floors(history: state::History) -> sample::Floors {
    sample::Floors {
        device: history.device.to_string().into(),
        period_ms: history.period_ms,
        mib: history.floors_mib,
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::fd::{AsRawFd, OwnedFd};
    use std::sync::atomic::{AtomicBool, Ordering};

    use super::*;
    use crate::channel::layout::Doorbell;
    use crate::channel::server::{create, seal};

    fn this_process() -> Process {
        Process { pid: std::process::id(), uid: rustix::process::geteuid().as_raw(), ..Default::default() }
    }

    fn sealed() -> File {
        let file = create(None).unwrap();
        seal(&file).unwrap();
        file
    }

    fn open(file: &impl AsRawFd) -> io::Result<Channel> {
        Channel::open(&this_process(), file.as_raw_fd(), OFlags::RDWR)
    }

    /// Every figure, and the number of pools, follows from `sequence`.
    fn state(sequence: u64) -> State {
        let pool =
            state::Pool { live: sequence, cached: sequence, peak_live: sequence, ..Default::default() };
        State { sequence, pools: vec![pool; 1 + sequence as usize % 60], ..Default::default() }
    }

    #[test]
    fn a_reader_never_sees_a_torn_record() {
        let file = sealed();
        let (channel, done) = (open(&file).unwrap(), AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for sequence in (1..).take_while(|_| !done.load(Ordering::Relaxed)) {
                    STATE.write(&file, &state(sequence).encode()).unwrap();
                }
            });
            let mut reads = std::iter::repeat_with(|| channel.state()).flatten().take(20_000);
            let torn = reads.find(|read| *read != state(read.sequence));
            done.store(true, Ordering::Relaxed);
            assert_eq!(torn, None);
        });
    }

    #[test]
    fn a_swapped_descriptor_never_yields_the_other_file() {
        let (genuine, victim) = (sealed(), tempfile::tempfile().unwrap());
        victim.set_len(layout::SIZE).unwrap();
        let mut slot = OwnedFd::from(genuine.try_clone().unwrap());
        let (number, done) = (slot.as_raw_fd(), AtomicBool::new(false));
        let (mut opened, mut refused, mut wrong) = (0, 0, 0);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for file in
                    [&victim, &genuine].into_iter().cycle().take_while(|_| !done.load(Ordering::Relaxed))
                {
                    rustix::io::dup3(file, &mut slot, rustix::io::DupFlags::CLOEXEC).unwrap();
                }
            });
            while opened < 2_000 || refused < 2_000 {
                match open(&number) {
                    Ok(channel) if channel.inode() == genuine.metadata().unwrap().ino() => opened += 1,
                    Ok(_) => wrong += 1,
                    Err(_) => refused += 1,
                }
            }
            done.store(true, Ordering::Relaxed);
        });
        assert_eq!(wrong, 0);
    }

    #[test]
    fn only_a_sealed_channel_of_the_right_owner_opens() {
        assert!(open(&create(None).unwrap()).is_err());
        let (file, stranger) = (sealed(), Process { uid: 54_321, ..this_process() });
        assert!(Channel::open(&stranger, file.as_raw_fd(), OFlags::RDONLY).is_err());
        assert!(open(&file).is_ok());
    }

    #[test]
    fn a_doorbell_that_is_not_the_named_pipe_is_not_written_to() {
        let (file, mut victim) = (sealed(), tempfile::tempfile().unwrap());
        let doorbell =
            Some(Doorbell { descriptor: victim.as_raw_fd(), inode: victim.metadata().unwrap().ino() });
        assert!(!open(&file).unwrap().ring(&Header { doorbell, ..Header::read(&file).unwrap() }));
        assert_eq!(victim.read(&mut [0]).unwrap(), 0);
    }
}
