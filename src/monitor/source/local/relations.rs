//! Works out which processes share pipes and open device files.
//!
//! `model::orphans` uses the result to tell whose forks keep a dead process's memory.

use std::collections::{BTreeMap, HashMap};

use super::kcmp;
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
            kcmp::compare_files(other, this).unwrap_or_else(|| {
                answered = false;
                std::cmp::Ordering::Less
            })
        });
        files.device_family = match place {
            Ok(place) => Some(open_files[place].0),
            Err(place) if answered && kcmp::compare_files(this, this).is_some() => {
                open_files.insert(place, this);
                Some(process.pid)
            }
            Err(_) => None,
        };
    }
}
