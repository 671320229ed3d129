//! Which GPUs and processes an output shows. A GPU's own figures always cover all of its processes.

use crate::diagnose::{Finding, Look};
use crate::model::Row;
use crate::sample::{Gpu, Pid};

/// An empty list admits everything.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub gpus: Vec<u32>,
    /// Names or numbers.
    pub users: Vec<String>,
    pub pids: Vec<Pid>,
}

impl Selection {
    pub fn gpus<'a>(&'a self, look: &'a Look) -> impl Iterator<Item = &'a Gpu> + Clone {
        look.model.sample.gpus.iter().filter(|gpu| self.has_gpu(gpu.index))
    }

    pub fn rows<'a>(&'a self, look: &'a Look) -> impl Iterator<Item = &'a Row> + Clone {
        look.model.rows.iter().filter(|row| self.admits(look, row))
    }

    pub fn findings<'a>(&'a self, look: &'a Look) -> impl Iterator<Item = &'a Finding> + Clone {
        look.findings.iter().filter(|finding| match &finding.rows[..] {
            [] => finding.gpus.iter().any(|&gpu| self.has_gpu(gpu)),
            keys => keys.iter().any(|&(pid, gpu)| {
                look.model.rows_of(pid).any(|row| row.gpu == gpu && self.admits(look, row))
            }),
        })
    }

    fn has_gpu(&self, index: u32) -> bool {
        self.gpus.is_empty() || self.gpus.contains(&index)
    }

    pub fn admits(&self, look: &Look, row: &Row) -> bool {
        let is_user = |wanted: &String| {
            look.model
                .face(row)
                .is_some_and(|process| *wanted == *process.user_name() || wanted.parse() == Ok(process.uid))
        };
        self.has_gpu(row.gpu)
            && (self.users.is_empty() || self.users.iter().any(is_user))
            && (self.pids.is_empty()
                || self.pids.iter().any(|pid| *pid == row.pid || row.held_by.contains(pid)))
    }
}
