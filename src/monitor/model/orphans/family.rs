//! Finds the forks that keep a dead process's memory allocated.
//!
//! A fork inherits the GPU's device files. The driver frees nothing until the last copy closes, goes
//! on listing the dead parent, and never lists the forks. It does not say which forks are whose,
//! so that is worked out from evidence. Where the evidence cannot tell two families apart they are
//! reported as one, so that no memory is put down to the wrong one.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use itertools::Itertools;

use super::role;
use crate::monitor::model::{Presence, Row, presence};
use crate::monitor::sample::{Pid, Process, Sample};

#[derive(Clone, Debug)]
pub struct Family {
    pub members: Vec<Pid>,
    /// The dead PIDs whose memory they keep.
    pub dead: Vec<Pid>,
    /// The weakest link between a member and a dead PID.
    pub link: Confidence,
}

/// How well forks are tied to a dead PID, from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Confidence {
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
    pub fn is_linked(&self) -> bool {
        self.link > Confidence::Possible
    }
}

/// Forks of one process, and the dead PIDs that it may have been.
struct Siblings<'a> {
    members: Vec<&'a Process>,
    links: BTreeMap<Pid, Confidence>,
}

/// NVML opens a GPU's device file three times. A context takes many more.
const NVML_DESCRIPTORS: u32 = 3;

impl Siblings<'_> {
    /// A living parent with their image may be their real one, and they may have opened the GPU themselves.
    /// It may also be a subreaper that forked their dead creator, as a hyperparameter sweep forks a trial. So a link
    /// stays only if it is strong, or if they hold a CUDA context, which with no CUDA threads they cannot have made.
    fn drop_links_if_parent_lives(&mut self, sample: &Sample) {
        let oldest = self.members[0];
        let is_alike =
            |parent: &&Process| !parent.has_ended() && parent.image.is_some() && parent.image == oldest.image;
        let Some(parent) = sample.parent_of(oldest).filter(is_alike) else { return };
        let has_context = oldest.libraries.is_some_and(|found| found.cuda)
            && oldest
                .files
                .iter()
                .flat_map(|files| files.devices.values())
                .any(|&count| count > NVML_DESCRIPTORS);
        let was_between = |dead: Pid| parent.pid < dead && presence::driver_translates(sample);
        self.links.retain(|&dead, link| {
            *link >= Confidence::Group || (*link == Confidence::Plausible && has_context && was_between(dead))
        });
    }
}

pub fn find(sample: &Sample, rows: &[Row], images: &HashMap<Pid, u32>) -> Vec<Family> {
    let minor = |row: &Row| Some((row.pid, sample.gpu(row.gpu).filter(|gpu| gpu.error.is_none())?.minor));
    let gone = rows.iter().filter(|row| row.presence.may_be_dead() && row.pid != 0);
    let dead = BTreeMap::from_iter(gone.filter_map(minor).into_group_map());
    if dead.is_empty() {
        return Vec::new();
    }
    let working = rows.iter().filter(|row| row.presence == Presence::Living).map(|row| row.pid).collect();
    let mut groups: Vec<Siblings> = (parentless_forks(sample, &working).into_iter())
        .map(|members| Siblings { links: links(sample, &members, &dead, images), members })
        .collect();
    groups.iter_mut().for_each(|group| group.drop_links_if_parent_lives(sample));
    let possible: Vec<_> = groups.iter().map(|group| group.links.clone()).collect();
    keep_best_links(&mut groups);
    drop_claimed_links(&mut groups);
    dead.keys().for_each(|&pid| restore_dropped_links(&mut groups, &possible, pid));
    let mut families = merge(groups);
    for family in families.iter_mut().filter(|family| family.link == Confidence::Plausible) {
        // More origins than dead PIDs means that one of them is a bystander.
        let images: BTreeSet<_> =
            family.members.iter().map(|pid| sample.processes.get(pid).map(|fork| fork.image)).collect();
        if images.len() > family.dead.len() {
            family.link = Confidence::Possible;
        }
    }
    families
}

/// Unlisted forks that hold a GPU which no living process gave them, grouped by common origin.
pub fn parentless_forks<'a>(sample: &'a Sample, working: &BTreeSet<Pid>) -> Vec<Vec<&'a Process>> {
    let is_candidate = |process: &Process| {
        let has_own_cuda = process.libraries.is_some_and(|found| found.cuda_threads);
        let is_monitor = process.libraries.is_some_and(|found| found.nvml && !found.cuda);
        let is_attached = process.channels.iter().any(|channel| channel.damage.is_none());
        let is_passive = !(has_own_cuda || is_monitor || is_attached || role::is_infrastructure(process));
        process.forked && process.holds(None) == Some(true) && !working.contains(&process.pid) && is_passive
    };
    let could_have_forked = |parent: &Process, child: &Process| {
        let is_alike = parent.image.zip(child.image).is_none_or(|(a, b)| a == b);
        let holds = parent.holds(None).unwrap_or(working.contains(&parent.pid));
        is_alike && holds && !parent.has_ended()
    };
    let living: Vec<&Process> = working.iter().filter_map(|pid| sample.processes.get(pid)).collect();

    let mut groups: BTreeMap<_, Vec<&Process>> = BTreeMap::new();
    'forks: for process in sample.processes.values().filter(|process| is_candidate(process)) {
        let mut oldest = process;
        for parent in sample.ancestors_of(process) {
            match (could_have_forked(parent, oldest), is_candidate(parent)) {
                (true, true) => oldest = parent,
                (true, false) => continue 'forks,
                (false, _) => break,
            }
        }
        // A daemon that a living job forked off has no parent either.
        if !living.iter().any(|job| shares_origin(job, oldest)) {
            let origin = device_family(oldest).ok_or((oldest.image, oldest.group));
            groups.entry(origin).or_default().push(process);
        }
    }
    groups.into_values().collect()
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
    images: &HashMap<Pid, u32>,
) -> BTreeMap<Pid, Confidence> {
    let oldest = members[0];
    let Some(files) = &oldest.files else { return BTreeMap::new() };
    // CUDA opens every visible GPU, and one with a context about three times as often.
    let most = files.devices.values().copied().max().unwrap_or(0);
    let had_context = |minor: &Option<u32>| {
        minor.is_none_or(|minor| files.devices.get(&minor).is_some_and(|&n| n > most / 2))
    };
    // A worker's name raises a suspicion where the order of the PIDs would not, as after they wrap.
    let is_worker = role::by_name(oldest).is_some();

    let link = |pid: Pid, minors: &[Option<u32>]| {
        let in_our_namespace = oldest.inner_pid == oldest.pid;
        let has_its_image = oldest.image.is_some() && images.get(&pid).copied() == oldest.image;
        if !minors.iter().all(|&minor| oldest.holds(minor) == Some(true)) {
            None
        } else if in_our_namespace && files.inherited_from.contains(&pid) {
            Some(Confidence::Inherited)
        } else if !minors.iter().all(had_context) {
            (!sample.host.in_namespace).then_some(Confidence::Possible)
        } else if has_its_image {
            Some(Confidence::Inherited)
        } else if oldest.group == pid {
            Some(Confidence::Group)
        } else if pid < oldest.pid && oldest.session <= pid {
            Some(Confidence::Plausible)
        } else {
            // In a container the PID may not be dead at all, only the host's.
            (is_worker || pid < oldest.pid || !sample.host.in_namespace).then_some(Confidence::Possible)
        }
    };
    dead.iter().filter_map(|(&pid, minors)| Some((pid, link(pid, minors)?))).collect()
}

/// A group keeps only its best links, and then a dead PID keeps only its best groups.
fn keep_best_links(groups: &mut [Siblings]) {
    let mut best_of_dead: BTreeMap<Pid, Confidence> = BTreeMap::new();
    for group in groups.iter_mut() {
        let best = group.links.values().copied().max();
        group.links.retain(|_, link| Some(*link) == best);
        for (&pid, &link) in &group.links {
            best_of_dead.entry(pid).and_modify(|best| *best = link.max(*best)).or_insert(link);
        }
    }
    for group in groups {
        group.links.retain(|pid, link| *link == best_of_dead[pid]);
    }
}

/// A group with one link claims that dead PID. Other groups lose their link to it, unless they would have none left.
fn drop_claimed_links(groups: &mut [Siblings]) {
    for _ in 0..groups.len() {
        let taken: BTreeSet<Pid> = groups
            .iter()
            .filter(|group| group.links.len() == 1)
            .flat_map(|group| group.links.keys().copied())
            .collect();
        for group in groups.iter_mut().filter(|group| group.links.keys().any(|pid| !taken.contains(pid))) {
            group.links.retain(|pid, _| !taken.contains(pid));
        }
    }
}

/// Some fork holds each dead PID's memory. If no group is linked to this one any more, its links are put back.
fn restore_dropped_links(groups: &mut [Siblings], possible: &[BTreeMap<Pid, Confidence>], pid: Pid) {
    if groups.iter().any(|group| group.links.contains_key(&pid)) {
        return;
    }
    for (group, possible) in groups.iter_mut().zip(possible) {
        let is_open = group.links.values().all(|&link| link < Confidence::Inherited);
        if let Some(&link) = possible.get(&pid).filter(|&&link| is_open && link > Confidence::Possible) {
            group.links.insert(pid, link);
        }
    }
}

/// Groups of siblings that share a dead PID become one family.
fn merge(groups: Vec<Siblings>) -> Vec<Family> {
    let mut families: Vec<Family> = Vec::new();
    for group in groups {
        let Some(link) = group.links.values().copied().min() else { continue };
        let members = group.members.iter().map(|member| member.pid).collect();
        let mut family = Family { members, dead: group.links.keys().copied().collect(), link };
        for kin in families.extract_if(.., |other| other.dead.iter().any(|pid| group.links.contains_key(pid)))
        {
            family.members.extend(kin.members);
            family.dead.extend(kin.dead);
            family.link = family.link.min(kin.link);
        }
        family.members.sort_unstable();
        family.dead = family.dead.into_iter().sorted().dedup().collect();
        families.push(family);
    }
    families.into_iter().sorted_by_key(|family| family.dead[0]).collect()
}
