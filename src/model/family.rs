//! Finds the forks that keep a dead process's memory allocated.
//!
//! A fork inherits the GPU's device files. The driver frees nothing until the last copy closes, goes
//! on listing the dead parent, and never lists the forks. It does not say which forks are whose,
//! so that is worked out from evidence. Where the evidence cannot tell two families apart they are
//! reported as one, which keeps every figure true.

use std::collections::{BTreeMap, BTreeSet};

use super::role::{self, Helper};
use super::{Presence, Row, Watch};
use crate::sample::{Pid, Process, Sample};

#[derive(Clone, Debug)]
pub struct Family {
    pub members: Vec<Pid>,
    /// The dead PIDs whose memory they keep.
    pub dead: Vec<Pid>,
    /// The weakest link between a member and a dead PID.
    pub link: Link,
}

/// How well forks are tied to a dead PID, from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Link {
    /// They hold its GPU, and that is all.
    Possible,
    /// They are younger than it, in a session that is not.
    Plausible,
    /// They are in the process group that it led.
    Group,
    /// They hold its channel, or have the memory layout that it was seen with.
    Inherited,
}

impl Family {
    pub fn is_proven(&self) -> bool {
        self.link > Link::Possible
    }
}

/// Forks of one process, and the dead PIDs that it may have been.
struct Brood<'a> {
    members: Vec<&'a Process>,
    links: BTreeMap<Pid, Link>,
}

impl Brood<'_> {
    /// A living parent with their memory layout most likely forked them, although it holds no GPU.
    /// It may yet be a subreaper that forked their creator, so direct evidence still counts.
    fn doubt_if_parented(mut self, sample: &Sample) -> Self {
        let eldest = self.members[0];
        let parent = sample.parent_of(eldest).filter(|parent| !parent.has_ended());
        if parent.is_some_and(|parent| parent.image.is_some() && parent.image == eldest.image) {
            self.links.retain(|_, link| *link >= Link::Group);
        }
        self
    }
}

pub fn find(sample: &Sample, rows: &[Row], watch: &Watch) -> Vec<Family> {
    let mut dead: BTreeMap<Pid, Vec<Option<u32>>> = BTreeMap::new();
    for row in rows.iter().filter(|row| row.presence.may_be_dead() && row.pid != 0) {
        if let Some(gpu) = sample.gpu(row.gpu).filter(|gpu| gpu.error.is_none()) {
            dead.entry(row.pid).or_default().push(gpu.minor);
        }
    }
    if dead.is_empty() {
        return Vec::new();
    }
    let mut broods: Vec<Brood> = (parentless_forks(sample, rows).into_iter())
        .map(|members| {
            Brood { links: links(sample, &members, &dead, watch), members }.doubt_if_parented(sample)
        })
        .collect();
    let possible: Vec<_> = broods.iter().map(|brood| brood.links.clone()).collect();
    keep_best_links(&mut broods);
    eliminate(&mut broods);
    dead.keys().for_each(|&pid| restore_if_unheld(&mut broods, &possible, pid));
    let mut families = merge(broods);
    for family in families.iter_mut().filter(|family| family.link == Link::Plausible) {
        // More origins than dead PIDs means that one of them is a bystander.
        let images: BTreeSet<_> =
            family.members.iter().map(|pid| sample.processes.get(pid).map(|fork| fork.image)).collect();
        if images.len() > family.dead.len() {
            family.link = Link::Possible;
        }
    }
    families
}

/// Unlisted forks that hold a GPU which no living process gave them, grouped by common origin.
fn parentless_forks<'a>(sample: &'a Sample, rows: &[Row]) -> Vec<Vec<&'a Process>> {
    let working: BTreeSet<Pid> =
        rows.iter().filter(|row| row.presence == Presence::Living).map(|row| row.pid).collect();
    let is_candidate = |process: &Process| {
        let has_own_cuda = process.libraries.is_some_and(|found| found.cuda_threads);
        let is_monitor = process.libraries.is_some_and(|found| found.nvml && !found.cuda);
        let is_attached = process.channels.iter().any(|channel| channel.damage.is_none());
        let is_inert = !(has_own_cuda || is_monitor || is_attached || role::is_infrastructure(process));
        process.forked && process.holds(None) == Some(true) && !working.contains(&process.pid) && is_inert
    };
    let could_have_forked = |parent: &Process, child: &Process| {
        let is_alike = parent.image.zip(child.image).is_none_or(|(a, b)| a == b);
        let holds = parent.holds(None).unwrap_or(working.contains(&parent.pid));
        is_alike && holds && !parent.has_ended()
    };
    let living: Vec<&Process> = working.iter().filter_map(|pid| sample.processes.get(pid)).collect();

    let mut broods: BTreeMap<_, Vec<&Process>> = BTreeMap::new();
    'forks: for process in sample.processes.values().filter(|process| is_candidate(process)) {
        let mut eldest = process;
        for parent in sample.ancestors_of(process) {
            match (could_have_forked(parent, eldest), is_candidate(parent)) {
                (true, true) => eldest = parent,
                (true, false) => continue 'forks,
                (false, _) => break,
            }
        }
        // A daemon that a living job forked off has no parent either.
        if !living.iter().any(|job| shares_origin(job, eldest)) {
            let origin = device_family(eldest).ok_or((eldest.image, eldest.group));
            broods.entry(origin).or_default().push(process);
        }
    }
    broods.into_values().collect()
}

fn device_family(process: &Process) -> Option<Pid> {
    process.files.as_ref()?.device_family
}

fn shares_origin(a: &Process, b: &Process) -> bool {
    match device_family(a).zip(device_family(b)) {
        Some((a, b)) => a == b,
        None => a.image.is_some() && a.image == b.image,
    }
}

fn links(
    sample: &Sample,
    members: &[&Process],
    dead: &BTreeMap<Pid, Vec<Option<u32>>>,
    watch: &Watch,
) -> BTreeMap<Pid, Link> {
    let eldest = members[0];
    let Some(files) = &eldest.files else { return BTreeMap::new() };
    // CUDA opens every visible GPU, and one with a context about three times as often.
    let most = files.devices.values().copied().max().unwrap_or(0);
    let had_context = |minor: &Option<u32>| {
        minor.is_none_or(|minor| files.devices.get(&minor).is_some_and(|&n| n > most / 2))
    };
    let is_worker = role::helper(eldest) == Some(Helper::Worker);

    let link = |pid: Pid, minors: &[Option<u32>]| {
        let in_our_namespace = eldest.inner_pid == eldest.pid;
        let has_its_image = eldest.image.is_some() && watch.image_of(pid) == eldest.image;
        if !minors.iter().all(|&minor| eldest.holds(minor) == Some(true)) {
            None
        } else if in_our_namespace && files.inherited_from.contains(&pid) {
            Some(Link::Inherited)
        } else if !minors.iter().all(had_context) {
            (!sample.host.in_namespace).then_some(Link::Possible)
        } else if has_its_image {
            Some(Link::Inherited)
        } else if eldest.group == pid {
            Some(Link::Group)
        } else if pid < eldest.pid && (eldest.session <= pid || is_worker) {
            Some(Link::Plausible)
        } else {
            // In a container the PID may not be dead at all, only the host's.
            (is_worker || pid < eldest.pid || !sample.host.in_namespace).then_some(Link::Possible)
        }
    };
    dead.iter().filter_map(|(&pid, minors)| Some((pid, link(pid, minors)?))).collect()
}

/// A brood keeps only its best links, and then a dead PID keeps only its best broods.
fn keep_best_links(broods: &mut [Brood]) {
    let mut best_of_dead: BTreeMap<Pid, Link> = BTreeMap::new();
    for brood in broods.iter_mut() {
        let best = brood.links.values().copied().max();
        brood.links.retain(|_, link| Some(*link) == best);
        for (&pid, &link) in &brood.links {
            best_of_dead.entry(pid).and_modify(|best| *best = link.max(*best)).or_insert(link);
        }
    }
    for brood in broods {
        brood.links.retain(|pid, link| *link == best_of_dead[pid]);
    }
}

/// A dead PID that is one brood's only choice is no other's, as long as the other has a choice left.
fn eliminate(broods: &mut [Brood]) {
    for _ in 0..broods.len() {
        let taken: BTreeSet<Pid> = broods
            .iter()
            .filter(|brood| brood.links.len() == 1)
            .flat_map(|brood| brood.links.keys().copied())
            .collect();
        for brood in broods.iter_mut().filter(|brood| brood.links.keys().any(|pid| !taken.contains(pid))) {
            brood.links.retain(|pid, _| !taken.contains(pid));
        }
    }
}

/// Something holds each dead PID's memory. If elimination left one with nobody, it was too hasty.
fn restore_if_unheld(broods: &mut [Brood], possible: &[BTreeMap<Pid, Link>], pid: Pid) {
    if broods.iter().any(|brood| brood.links.contains_key(&pid)) {
        return;
    }
    for (brood, possible) in broods.iter_mut().zip(possible) {
        let is_open = brood.links.values().all(|&link| link < Link::Inherited);
        if let Some(&link) = possible.get(&pid).filter(|&&link| is_open && link > Link::Possible) {
            brood.links.insert(pid, link);
        }
    }
}

/// Broods that share a dead PID become one family.
fn merge(broods: Vec<Brood>) -> Vec<Family> {
    let mut families: Vec<Family> = Vec::new();
    for brood in broods {
        let Some(link) = brood.links.values().copied().min() else { continue };
        let members = brood.members.iter().map(|member| member.pid).collect();
        let mut family = Family { members, dead: brood.links.keys().copied().collect(), link };
        for kin in families.extract_if(.., |other| other.dead.iter().any(|pid| brood.links.contains_key(pid)))
        {
            family.members.extend(kin.members);
            family.dead.extend(kin.dead);
            family.link = family.link.min(kin.link);
        }
        family.members.sort_unstable();
        family.dead.sort_unstable();
        family.dead.dedup();
        families.push(family);
    }
    families.sort_by_key(|family| family.dead[0]);
    families
}
