//! The payload of the state frame: tagged sections, so that a reader skips what it does not know.

use uuid::Uuid;

use super::layout::{Damage, Fields};

const HEARTBEAT: u32 = 1;
const IDENTITY: u32 = 2;
const POOL: u32 = 3;
const HISTORY: u32 = 4;
const FAULT: u32 = 5;
const OOM: u32 = 6;
const CONTEXT: u32 = 7;
const PAUSE: u32 = 8;
const LIMIT: u32 = 9;

const RELEASABLE_EXACT: u32 = 1;
const CAN_RELEASE: u32 = 2;
const EXPANDABLE: u32 = 4;
const MOSTLY_GRAPH_POOLS: u32 = 8;
const LACKS_FAILURE_COUNTS: u32 = 16;
const MOSTLY_PRIVATE_POOLS: u32 = 32;

const BACKEND_LEN: usize = 16;
/// The most bytes of a command or a fault that are written or read.
const TEXT_LIMIT: usize = 1024;
/// A longer report is skipped.
const OOM_LIMIT: usize = 16 << 10;
/// No GPU holds a pebibyte, and below this no sum of a frame's figures overflows.
const IMPOSSIBLE_BYTES: u64 = 1 << 50;

/// Everything that one writer publishes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct State {
    /// Rises with every write.
    pub sequence: u64,
    pub written_ms: u64,
    pub rank: Option<u32>,
    pub command: String,
    pub pools: Vec<Pool>,
    pub history: Vec<History>,
    pub contexts: Vec<Context>,
    /// Why the writer has no figures. The job prints nothing, so the monitor shows this.
    pub fault: Option<String>,
    /// The JSON of its latest out-of-memory error.
    pub oom: Option<String>,
}

/// One allocator's figures on one device, in bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pool {
    pub device: Uuid,
    /// The device's CUDA ordinal in the job, for messages only.
    pub ordinal: u32,
    pub backend: String,
    pub live: u64,
    pub cached: u64,
    pub releasable: u64,
    /// False when `releasable` is an upper bound.
    pub releasable_exact: bool,
    pub can_release: bool,
    /// The pool maps pages on demand, so that gaps between live blocks can be returned.
    pub expandable: bool,
    /// Most of the cache that is not releasable is in the pools of CUDA graphs.
    pub mostly_graph_pools: bool,
    /// `retries` and `ooms` are unknown.
    pub lacks_failure_counts: bool,
    /// Most of it is in private pools, and not mostly in those that a graph was seen to own.
    pub mostly_private_pools: bool,
    pub peak_live: u64,
    /// The peak of live plus cached.
    pub peak_held: u64,
    /// How often the pool had to release its cache to satisfy an allocation.
    pub retries: u64,
    pub ooms: u64,
    /// Allocations served so far.
    pub allocations: u64,
    /// Time since the last allocation, as far as the writer has noticed.
    pub idle_ms: u64,
    /// The length of the last pause after which it allocated again, or 0.
    pub pause_ms: u64,
    /// Time since that pause ended.
    pub since_pause_ms: u64,
    /// The most that it may take, if the job has set that.
    pub limit: Option<u64>,
}

/// The lowest live memory on one device in each of a run of periods, oldest first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct History {
    pub device: Uuid,
    pub period_ms: u32,
    pub floors_mib: Vec<u32>,
}

/// The line of the job that made its context on one device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Context {
    pub device: Uuid,
    pub is_sure: bool,
    pub file: String,
    pub line: u32,
    /// The text of that line. It may be empty.
    pub call: String,
}

impl State {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        let mut section = |tag: u32, parts: &[&[u8]]| {
            let body = parts.concat();
            out.extend(tag.to_le_bytes());
            out.extend((body.len() as u32).to_le_bytes());
            out.extend(body);
        };
        section(HEARTBEAT, &[&self.sequence.to_le_bytes(), &self.written_ms.to_le_bytes()]);
        let rank = self.rank.unwrap_or(u32::MAX).to_le_bytes();
        section(IDENTITY, &[&rank, clipped(self.command.as_bytes())]);
        for pool in &self.pools {
            section(POOL, &[&pool.encode()]);
            if pool.pause_ms > 0 {
                section(PAUSE, &[&pool.pause_ms.to_le_bytes(), &pool.since_pause_ms.to_le_bytes()]);
            }
            if let Some(limit) = pool.limit {
                section(LIMIT, &[&limit.to_le_bytes()]);
            }
        }
        for history in &self.history {
            let floors: Vec<u8> = history.floors_mib.iter().flat_map(|f| f.to_le_bytes()).collect();
            section(HISTORY, &[history.device.as_bytes(), &history.period_ms.to_le_bytes(), &floors]);
        }
        for context in &self.contexts {
            let (file, call) = (clipped(context.file.as_bytes()), clipped(context.call.as_bytes()));
            let numbers = [context.is_sure.into(), context.line, file.len() as u32].map(u32::to_le_bytes);
            section(CONTEXT, &[context.device.as_bytes(), numbers.as_flattened(), file, call]);
        }
        if let Some(fault) = &self.fault {
            section(FAULT, &[clipped(fault.as_bytes())]);
        }
        if let Some(oom) = &self.oom {
            section(OOM, &[oom.as_bytes()]);
        }
        out
    }

    pub fn decode(payload: &[u8]) -> Result<Self, Damage> {
        let mut state = Self::default();
        let mut has_heartbeat = false;
        let mut sections = Fields(payload);
        while !sections.0.is_empty() {
            let (tag, length) = (sections.u32()?, sections.u32()?);
            let mut body = Fields(sections.take(length as usize)?);
            match tag {
                HEARTBEAT => {
                    (state.sequence, state.written_ms) = (body.u64()?, body.u64()?);
                    has_heartbeat = true;
                }
                IDENTITY => {
                    state.rank = Some(body.u32()?).filter(|&rank| rank != u32::MAX);
                    state.command = text(body.0);
                }
                POOL => state.pools.push(Pool::decode(body)?),
                PAUSE => {
                    if let Some(pool) = state.pools.last_mut() {
                        (pool.pause_ms, pool.since_pause_ms) = (body.u64()?, body.u64()?);
                    }
                }
                LIMIT => {
                    if let Some(pool) = state.pools.last_mut() {
                        pool.limit = Some(body.u64()?).filter(|&limit| limit < IMPOSSIBLE_BYTES);
                    }
                }
                HISTORY => state.history.push(History {
                    device: Uuid::from_bytes(body.array()?),
                    period_ms: body.u32()?,
                    floors_mib: std::iter::from_fn(|| body.u32().ok()).collect(),
                }),
                CONTEXT => {
                    let device = Uuid::from_bytes(body.array()?);
                    let (flags, line, length) = (body.u32()?, body.u32()?, body.u32()?);
                    let file = text(body.take(length as usize)?);
                    state.contexts.push(Context {
                        device,
                        is_sure: flags & 1 != 0,
                        file,
                        line,
                        call: text(body.0),
                    });
                }
                FAULT => state.fault = Some(text(body.0)),
                OOM if body.0.len() <= OOM_LIMIT => state.oom = Some(String::from_utf8_lossy(body.0).into()),
                _ => {}
            }
        }
        if has_heartbeat { Ok(state) } else { Err(Damage::Corrupt("no heartbeat")) }
    }
}

impl Pool {
    fn encode(&self) -> Vec<u8> {
        let mut body = self.device.as_bytes().to_vec();
        body.extend(self.backend.bytes().chain([0; BACKEND_LEN]).take(BACKEND_LEN));
        let flags = u32::from(self.releasable_exact) * RELEASABLE_EXACT
            + u32::from(self.can_release) * CAN_RELEASE
            + u32::from(self.expandable) * EXPANDABLE
            + u32::from(self.mostly_graph_pools) * MOSTLY_GRAPH_POOLS
            + u32::from(self.lacks_failure_counts) * LACKS_FAILURE_COUNTS
            + u32::from(self.mostly_private_pools) * MOSTLY_PRIVATE_POOLS;
        body.extend(flags.to_le_bytes());
        body.extend(self.ordinal.to_le_bytes());
        let sizes = [self.live, self.cached, self.releasable, self.peak_live, self.peak_held];
        let counts = [self.retries, self.ooms, self.allocations, self.idle_ms];
        body.extend(sizes.into_iter().chain(counts).flat_map(u64::to_le_bytes));
        body
    }

    fn decode(mut body: Fields) -> Result<Self, Damage> {
        let device = Uuid::from_bytes(body.array()?);
        let backend = text(body.take(BACKEND_LEN)?).trim_end_matches('\0').to_owned();
        let flags = body.u32()?;
        let pool = Self {
            device,
            backend,
            releasable_exact: flags & RELEASABLE_EXACT != 0,
            can_release: flags & CAN_RELEASE != 0,
            expandable: flags & EXPANDABLE != 0,
            mostly_graph_pools: flags & MOSTLY_GRAPH_POOLS != 0,
            lacks_failure_counts: flags & LACKS_FAILURE_COUNTS != 0,
            mostly_private_pools: flags & MOSTLY_PRIVATE_POOLS != 0,
            ordinal: body.u32()?,
            live: body.u64()?,
            cached: body.u64()?,
            releasable: body.u64()?,
            peak_live: body.u64()?,
            peak_held: body.u64()?,
            retries: body.u64()?,
            ooms: body.u64()?,
            allocations: body.u64()?,
            idle_ms: body.u64()?,
            ..Self::default()
        };
        let sizes = [pool.live, pool.cached, pool.peak_live, pool.peak_held];
        if pool.releasable > pool.cached || sizes.iter().any(|&size| size >= IMPOSSIBLE_BYTES) {
            return Err(Damage::Corrupt("impossible figures"));
        }
        Ok(pool)
    }
}

fn clipped(text: &[u8]) -> &[u8] {
    &text[..text.len().min(TEXT_LIMIT)]
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(clipped(bytes)).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn example() -> State {
        let device = Uuid::from_bytes([7; 16]);
        let pool = Pool {
            device,
            ordinal: 1,
            backend: "pytorch".into(),
            live: 10,
            cached: 9,
            releasable: 8,
            releasable_exact: true,
            expandable: true,
            peak_live: 11,
            peak_held: 20,
            retries: 2,
            ooms: 3,
            allocations: 4,
            idle_ms: 5,
            pause_ms: 2_000,
            since_pause_ms: 6,
            limit: Some(30),
            ..Pool::default()
        };
        State {
            sequence: 3,
            written_ms: 99,
            rank: Some(0),
            command: "python train.py".into(),
            pools: vec![pool],
            history: vec![History { device, period_ms: 1000, floors_mib: vec![1, 2] }],
            contexts: vec![Context {
                device,
                is_sure: true,
                file: "a.py".into(),
                line: 3,
                call: "f()".into(),
            }],
            oom: Some("{}".into()),
            fault: Some("broken".into()),
        }
    }

    #[test]
    fn unknown_sections_are_skipped() {
        let mut payload = [77u32.to_le_bytes(), 4u32.to_le_bytes(), *b"junk"].concat();
        payload.extend(example().encode());
        assert_eq!(State::decode(&payload).unwrap(), example());
    }

    #[test]
    fn a_pool_may_grow_new_fields() {
        let pool = Pool { pause_ms: 0, since_pause_ms: 0, limit: None, ..example().pools.remove(0) };
        let longer = [pool.encode(), vec![0xff; 24]].concat();
        assert_eq!(Pool::decode(Fields(&longer)).unwrap(), pool);
    }

    #[test]
    fn impossible_figures_are_refused() {
        for (cached, releasable) in [(1, 2), (u64::MAX, 0)] {
            let mut state = example();
            (state.pools[0].cached, state.pools[0].releasable) = (cached, releasable);
            assert!(matches!(State::decode(&state.encode()), Err(Damage::Corrupt(_))));
        }
    }
}
