//! Builds samples for unit tests, of machines that a test cannot make: a host outside any
//! container, with Slurm, systemd or sixteen GPUs.

use crate::monitor::findings::diagnose;
use crate::monitor::model::{Look, Watch};
use crate::monitor::sample::{
    Channel, Connection, Endpoint, FarEnd, Files, Gpu, Host, Listing, Memory, Pid, PoolStats, Process, Sample,
};
use crate::monitor::units::Bytes;

#[derive(Clone)]
pub struct Scene(pub Sample);

/// One process of a scene, being described.
pub struct Actor<'a> {
    sample: &'a mut Sample,
    pid: Pid,
}

pub fn uuid(gpu: u32) -> String {
    format!("11111111-2222-3333-4444-{gpu:012}")
}

impl Scene {
    /// A host seen by root, with systemd as PID 1 and a login shell as PID 50.
    pub fn new(gpus: u32) -> Self {
        let gpu = |index| Gpu {
            index,
            uuid: Some(format!("GPU-{}", uuid(index)).into()),
            name: Some("NVIDIA H100 80GB HBM3".into()),
            minor: Some(index),
            memory: Some(Memory { total: Bytes::mib(81_559), used: Bytes::ZERO, free: Bytes::mib(81_079) }),
            utilization: Some(0),
            temperature: Some(43),
            power_mw: Some(125_000),
            power_limit_mw: Some(700_000),
            listings: Some(Vec::new()),
            ..Gpu::default()
        };
        let host = Host {
            name: "node7".into(),
            driver: Some("580.178.04".into()),
            cuda: Some("13.0".into()),
            traces_connections: true,
            idle_time_ms: 1_000,
            ..Host::default()
        };
        let mut scene = Self(Sample { host, gpus: (0..gpus).map(gpu).collect(), ..Sample::default() });
        scene.process(1, 0, "systemd").leads_session();
        scene.process(50, 1, "bash").leads_session();
        scene
    }

    /// An hour-old process in the login shell's session, named after its command's first word.
    pub fn process(&mut self, pid: Pid, parent: Pid, command: &str) -> Actor<'_> {
        let program = command.split(' ').next().unwrap();
        let process = Process {
            pid,
            inner_pid: pid,
            start: pid.into(),
            age_ms: 3_600_000,
            parent,
            group: pid,
            session: 50,
            user: Some("user1".into()),
            name: program.into(),
            executable: Some(program.into()),
            command: Some(command.into()),
            state: 'S',
            thread_count: 1,
            image: Some(pid),
            files: Some(Files::default()),
            connections: Some(Default::default()),
            ..Process::default()
        };
        self.0.processes.insert(pid, process);
        Actor { sample: &mut self.0, pid }
    }

    /// A fork of `creator`, now under `parent`, that inherited a context on `gpu`.
    pub fn fork(&mut self, pid: Pid, creator: Pid, parent: Pid, gpu: u32) -> Actor<'_> {
        self.process(pid, parent, "python train.py").holds(gpu).with(|process| {
            (process.forked, process.image, process.group) = (true, Some(creator), 40);
            process.files.as_mut().unwrap().device_family = Some(creator);
        })
    }

    /// A child of `multiprocessing` whose parent and resource tracker have been killed.
    pub fn abandoned_worker(&mut self, pid: Pid) -> Actor<'_> {
        let worker =
            self.process(pid, 1, "python worker.py").connected(Endpoint::PipeReader, FarEnd::Closed, &[]);
        (0..2).fold(worker, |worker, _| {
            worker.connected(Endpoint::PipeWriter, FarEnd::Closed, &[]).inheritable()
        })
    }

    pub fn actor(&mut self, pid: Pid) -> Actor<'_> {
        Actor { sample: &mut self.0, pid }
    }

    /// An entry in the driver's list, with or without a process behind it.
    pub fn list(&mut self, pid: Pid, gpu: u32, mib: u64) {
        self.actor(pid).list(gpu, mib);
    }

    /// The second of two looks, a second apart, between which nothing changed.
    pub fn look(&self) -> Look {
        let mut watch = Watch::default();
        watch.observe(self.0.clone());
        diagnose(watch.observe(Sample { uptime_ms: self.0.uptime_ms + 1_000, ..self.0.clone() }))
    }
}

impl Actor<'_> {
    pub fn with(self, change: impl FnOnce(&mut Process)) -> Self {
        change(self.sample.processes.get_mut(&self.pid).unwrap());
        self
    }

    pub fn named(self, name: &str) -> Self {
        self.with(|process| process.name = name.into())
    }

    pub fn leads_session(self) -> Self {
        self.with(|process| process.session = process.pid)
    }

    pub fn variable(self, name: &str, value: &str) -> Self {
        self.with(|process| {
            process.environment.insert(name.into(), value.into());
            process.slurm_job = process.variable("SLURM_JOB_ID").cloned();
        })
    }

    /// Has a pipe or a socket, which it opened itself.
    pub fn connected(self, endpoint: Endpoint, far_end: FarEnd, peers: &[Pid]) -> Self {
        let connection = Connection { endpoint, far_end, peers: peers.into(), ..Connection::default() };
        self.with(|process| process.connections.as_mut().unwrap().list.push(connection))
    }

    /// The connection that was added last is not closed by `exec`.
    pub fn inheritable(self) -> Self {
        self.with(|process| process.connections.as_mut().unwrap().list.last_mut().unwrap().inheritable = true)
    }

    pub fn holds(self, gpu: u32) -> Self {
        self.with(|process| process.files.as_mut().unwrap().devices.extend([(gpu, 23)]))
    }

    /// Has a context on `gpu`, and is listed there.
    pub fn uses(self, gpu: u32, mib: u64) -> Self {
        self.holds(gpu).list(gpu, mib)
    }

    fn list(self, gpu: u32, mib: u64) -> Self {
        let card = &mut self.sample.gpus[gpu as usize];
        let (used, memory) = (Bytes::mib(mib), card.memory.as_mut().unwrap());
        (memory.used, memory.free) = (memory.used + used, memory.free - used);
        let listing =
            Listing { pid: self.pid, used: Some(used), compute: true, sm: Some(0), ..Listing::default() };
        card.listings.as_mut().unwrap().push(listing);
        self
    }

    /// Changes the pool that was added last.
    pub fn with_pool(self, change: impl FnOnce(&mut PoolStats)) -> Self {
        self.with(|process| change(process.channels[0].pools.last_mut().unwrap()))
    }

    /// Is attached, and has these MiB on `gpu` beside a context.
    pub fn pool(self, gpu: u32, [live, cached, releasable]: [u64; 3]) -> Self {
        let pool = PoolStats {
            device: uuid(gpu).into(),
            backend: "pytorch".into(),
            live: Bytes::mib(live),
            cached: Bytes::mib(cached),
            releasable: Bytes::mib(releasable),
            releasable_exact: true,
            can_release: true,
            retries: Some(0),
            ooms: Some(0),
            peak_live: Bytes::mib(live),
            peak_held: Bytes::mib(live + cached),
            ..PoolStats::default()
        };
        self.uses(gpu, 518 + live + cached).with(|process| {
            process.channels.resize(1, Channel::default());
            process.channels[0].pools.push(pool);
        })
    }
}
