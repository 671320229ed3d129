//! Works out which processes share pipes and open device files.
//!
//! `model::orphans` uses the result to tell whose forks keep a dead process's memory.

#![allow(unsafe_code)]

use std::cmp::Ordering;
use std::collections::{BTreeMap, HashMap};

use crate::monitor::proc::Descriptors;
use crate::monitor::sample::{Pid, Process};

/// Device files are compared only if there is `any_holder` to place in a family.
pub fn relate(
    processes: &mut BTreeMap<Pid, Process>,
    descriptors: &HashMap<Pid, &Descriptors>,
    any_holder: bool,
) {
    // One descriptor for each open file met so far, in the kernel's order.
    let mut open_files: Vec<(Pid, i32)> = Vec::new();
    for process in processes.values_mut() {
        let (Some(own), Some(files)) = (descriptors.get(&process.pid), &mut process.files) else {
            continue;
        };
        let parents = descriptors.get(&process.parent);
        files.parent_pipe = parents.map(|parents| own.is_piped_to(parents));

        // The last descriptor is the likeliest to have been opened by the job and not its launcher.
        let Some(&(number, _)) = own.devices.last().filter(|_| any_holder) else { continue };
        let (this, mut answered) = ((process.pid, number), true);
        let place = open_files.binary_search_by(|&other| {
            compare_files(other, this).unwrap_or_else(|| {
                answered = false;
                Ordering::Less
            })
        });
        files.device_family = match place {
            Ok(place) => Some(open_files[place].0),
            Err(place) if answered && compare_files(this, this).is_some() => {
                open_files.insert(place, this);
                Some(process.pid)
            }
            Err(_) => None,
        };
    }
}

const KCMP_FILE: libc::c_long = 0;

/// Orders two descriptors so that those on one open file are equal. `None` where the kernel will
/// not say, as under Docker's default filter.
fn compare_files(first: (Pid, i32), second: (Pid, i32)) -> Option<Ordering> {
    let pids = [first.0, second.0].map(libc::c_long::from);
    let descriptors = [first.1, second.1].map(libc::c_long::from);
    // SAFETY: with KCMP_FILE every argument is a plain integer, and no memory is read or written.
    let order =
        unsafe { libc::syscall(libc::SYS_kcmp, pids[0], pids[1], KCMP_FILE, descriptors[0], descriptors[1]) };
    [Ordering::Equal, Ordering::Less, Ordering::Greater].get(usize::try_from(order).ok()?).copied()
}
