//! Random process trees, in which random processes are killed.
//!
//! A small imitation of the kernel starts each process as its library would, hands down descriptors
//! across `fork` and `exec`, and adopts orphans. It knows who is wanted, which the model has to work out.

use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;
use proptest::sample::Index;

use super::{orphans, tcp};
use crate::monitor::fuzz::config;
use crate::monitor::sample::{Connection, Endpoint, FarEnd, Pid, Process};
use crate::monitor::scene::Scene;

const TITLES: [&str; 7] = [
    "python train.py",
    "python train.py --note multiprocessing.forkserver",
    super::SPAWNED,
    "VLLM::EngineCore",
    "sglang::scheduler",
    "ray::Actor",
    "pt_data_worker",
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Start {
    /// From a shell, under `nohup`. It works for nobody, and is always wanted.
    Job,
    /// The same, but by another process, whose variables and inheritable descriptors it gets.
    Server,
    Spawn,
    Fork,
    Rank,
}

#[derive(Clone, Debug)]
struct Step {
    start: Start,
    parent: Index,
    title: &'static str,
    has_gpu: bool,
    /// Then it opens a socket to this earlier process.
    talks_to: Option<Index>,
    is_killed: bool,
}

/// One end of a pipe or a socket. The two ends have the same `link` and differ in `side`.
#[derive(Clone)]
struct End {
    link: usize,
    side: bool,
    endpoint: Endpoint,
    inheritable: bool,
}

struct Machine {
    scene: Scene,
    ends: BTreeMap<Pid, Vec<End>>,
    links: usize,
    /// Whom each helper works for.
    employers: BTreeMap<Pid, Pid>,
    /// Pairs that use a connection, and do not merely hold one.
    talking: Vec<(Pid, Pid)>,
}

impl Machine {
    fn process(&mut self, pid: Pid) -> &mut Process {
        self.scene.0.processes.get_mut(&pid).unwrap()
    }

    fn link(&mut self, ends: [(Pid, Endpoint, bool); 2]) {
        self.links += 1;
        for ((pid, endpoint, inheritable), side) in ends.into_iter().zip([false, true]) {
            self.ends.entry(pid).or_default().push(End { link: self.links, side, endpoint, inheritable });
        }
    }

    fn start(&mut self, pid: Pid, parent: Pid, step: &Step) {
        let above = self.process(parent).clone();
        self.scene.process(pid, parent, step.title);
        let child = self.process(pid);
        (child.executable, child.environment) = (Some("python3".into()), above.environment.clone());
        (child.group, child.session) = (above.group, above.session);
        let mut inherited = self.ends.get(&parent).cloned().unwrap_or_default();
        inherited.retain(|end| step.start == Start::Fork || (step.start == Start::Server && end.inheritable));
        self.ends.insert(pid, inherited);
        match step.start {
            Start::Job => self.process(pid).group = pid,
            Start::Server => self.process(pid).parent = 1,
            Start::Spawn => self.spawn(pid, parent),
            Start::Fork => {
                let child = self.process(pid);
                (child.forked, child.image, child.files) = (true, above.image, above.files.clone());
            }
            Start::Rank => {
                let port = 20_000 + parent as u16;
                let rank = self.scene.actor(pid).leads_session().variable("RANK", "0");
                rank.variable("MASTER_PORT", &port.to_string()).with(|rank| rank.group = pid);
                self.link([(pid, tcp(40_000, port), false), (parent, tcp(port, 40_000), false)]);
            }
        }
        if !matches!(step.start, Start::Job | Start::Server) {
            self.employers.insert(pid, parent);
            // A plain fork has no connection by which anyone could know that it is at work.
            self.talking.extend((step.start != Start::Fork).then_some((pid, parent)));
        }
        // CUDA does not survive a fork.
        if step.has_gpu && self.process(pid).holds(None) == Some(false) {
            self.scene
                .actor(pid)
                .uses(0, 600)
                .with(|user| user.files.as_mut().unwrap().device_family = Some(pid));
        }
    }

    fn spawn(&mut self, pid: Pid, parent: Pid) {
        self.link([(pid, Endpoint::PipeReader, false), (parent, Endpoint::PipeWriter, false)]);
        self.link([(pid, Endpoint::PipeWriter, true), (parent, Endpoint::PipeReader, false)]);
        let tracker = pid + 1;
        self.scene.process(tracker, parent, "python -c from multiprocessing.resource_tracker import main");
        self.link([(pid, Endpoint::PipeWriter, true), (tracker, Endpoint::PipeReader, true)]);
    }

    fn kill(&mut self, pid: Pid) {
        self.ends.remove(&pid);
        let processes = &mut self.scene.0.processes;
        processes.remove(&pid);
        processes.values_mut().filter(|child| child.parent == pid).for_each(|child| child.parent = 1);
    }

    /// Writes into the scene what the collector would find.
    fn trace(&mut self) {
        for (&pid, ends) in &self.ends {
            let holders = |end: &End| -> Vec<Pid> {
                let holds =
                    |theirs: &[End]| theirs.iter().any(|far| far.link == end.link && far.side != end.side);
                self.ends.iter().filter(|(_, theirs)| holds(theirs)).map(|(&pid, _)| pid).collect()
            };
            let list = ends.iter().map(|end| Connection {
                inode: (2 * end.link + usize::from(end.side)) as u64,
                descriptor: 0,
                endpoint: end.endpoint.clone(),
                inheritable: end.inheritable,
                far_end: if holders(end).is_empty() { FarEnd::Closed } else { FarEnd::Held },
                peers: holders(end).into_iter().filter(|&peer| peer != pid).collect(),
                writers: Vec::new(),
            });
            let list: Vec<_> = list.collect();
            let process = self.scene.0.processes.get_mut(&pid).unwrap();
            let files = process.files.as_mut().unwrap();
            files.parent_pipe =
                Some(list.iter().any(|each| each.is_pipe() && each.peers.contains(&process.parent)));
            files.handed_pipe =
                list.iter().any(|each| each.inheritable && each.endpoint == Endpoint::PipeWriter);
            let connections = process.connections.as_mut().unwrap();
            (connections.list, connections.waits) = (list, ["hrtimer_nanosleep".into()].into());
        }
        let sample = &mut self.scene.0;
        let is_held = |pid: Pid| {
            sample.processes.values().any(|each| each.files.as_ref().unwrap().device_family == Some(pid))
        };
        sample.gpus[0].listings.as_mut().unwrap().retain(|listing| is_held(listing.pid));
    }

    /// Those that work for nobody, or through living employers for such a one.
    fn is_wanted(&self, pid: Pid) -> bool {
        self.ends.contains_key(&pid)
            && self.employers.get(&pid).is_none_or(|&employer| self.is_wanted(employer))
    }
}

fn run(steps: &[Step]) -> Machine {
    let mut machine = Machine {
        scene: Scene::new(1),
        ends: BTreeMap::new(),
        links: 0,
        employers: BTreeMap::new(),
        talking: Vec::new(),
    };
    let pid_of = |place: usize| 100 + 2 * place as Pid;
    for (place, step) in steps.iter().enumerate() {
        let pid = pid_of(place);
        if place == 0 || step.start == Start::Job {
            machine.start(pid, 50, &Step { start: Start::Job, ..step.clone() });
        } else {
            machine.start(pid, pid_of(step.parent.index(place)), step);
        }
        if let Some(other) = step.talks_to.filter(|_| place > 0).map(|other| pid_of(other.index(place))) {
            machine.link([pid, other].map(|pid| (pid, Endpoint::Unix { path: None }, false)));
            machine.talking.push((pid, other));
        }
    }
    (0..steps.len()).filter(|&place| steps[place].is_killed).for_each(|place| machine.kill(pid_of(place)));
    machine.trace();
    machine
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let starts = vec![Start::Job, Start::Server, Start::Spawn, Start::Spawn, Start::Fork, Start::Rank];
    let parts = (
        prop::sample::select(starts),
        any::<Index>(),
        prop::sample::select(TITLES.to_vec()),
        prop::bool::weighted(0.8),
        prop::option::weighted(0.25, any::<Index>()),
        prop::bool::weighted(0.3),
    );
    let step = parts.prop_map(|(start, parent, title, has_gpu, talks_to, is_killed)| Step {
        start,
        parent,
        title,
        has_gpu,
        talks_to,
        is_killed,
    });
    prop::collection::vec(step, 2..10)
}

fn certain(scene: &Scene) -> BTreeSet<Pid> {
    orphans(scene).into_iter().filter(|(_, _, certain)| *certain).flat_map(|(pids, ..)| pids).collect()
}

proptest! {
    #![proptest_config(config(600))]

    #[test]
    fn nothing_that_is_wanted_or_that_a_living_job_is_connected_to_is_certain(steps in steps()) {
        let machine = run(&steps);
        for pid in certain(&machine.scene) {
            prop_assert!(!machine.is_wanted(pid), "{pid} is wanted");
            for &(a, b) in machine.talking.iter().filter(|&&(a, b)| a == pid || b == pid) {
                prop_assert!(!machine.is_wanted(a) && !machine.is_wanted(b), "{a} talks to {b}");
            }
        }
    }

    #[test]
    fn no_title_changes_who_is_certain(steps in steps()) {
        let untitled: Vec<Step> = steps.iter().map(|step| Step { title: TITLES[0], ..step.clone() }).collect();
        prop_assert_eq!(certain(&run(&steps).scene), certain(&run(&untitled).scene));
    }

    /// Without this, the others would hold of a model that is never certain.
    #[test]
    fn every_helper_of_a_lone_dead_job_is_certain(mut steps in steps()) {
        for (place, step) in steps.iter_mut().enumerate() {
            let start = if step.start == Start::Rank { Start::Rank } else { Start::Spawn };
            *step = Step { start, has_gpu: true, talks_to: None, is_killed: place == 0, ..step.clone() };
        }
        let machine = run(&steps);
        let has_ranks_of_helpers = |(&pid, &employer): (&Pid, &Pid)| employer != 100 && steps[(pid as usize - 100) / 2].start == Start::Rank;
        if !machine.employers.iter().any(has_ranks_of_helpers) {
            prop_assert_eq!(certain(&machine.scene), machine.employers.keys().copied().collect());
        }
    }
}
