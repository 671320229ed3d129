//! Which GPUs and processes an output shows. A GPU's own figures always cover all of its processes.

use std::fmt::{self, Display};
use std::ops::RangeInclusive;

use itertools::Itertools;

use crate::monitor::model::orphans::Orphans;
use crate::monitor::model::{Departed, Finding, Kind, Look, Row};
use crate::monitor::sample::{Gpu, Pid};
use crate::monitor::text::Text;

/// One item of `--gpu`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GpuId {
    Indices(RangeInclusive<u32>),
    /// The UUID of a GPU or of a MIG instance. As in `CUDA_VISIBLE_DEVICES`, its start is enough.
    Uuid(Text),
}

impl GpuId {
    fn is_uuid(&self, uuid: Option<&Text>) -> bool {
        let Self::Uuid(start) = self else { return false };
        uuid.and_then(|uuid| uuid.get(..start.len())).is_some_and(|found| found.eq_ignore_ascii_case(start))
    }

    fn names_whole(&self, gpu: &Gpu) -> bool {
        matches!(self, Self::Indices(range) if range.contains(&gpu.index)) || self.is_uuid(gpu.uuid.as_ref())
    }

    fn is_on(&self, gpu: &Gpu) -> bool {
        self.names_whole(gpu) || gpu.mig.iter().any(|instance| self.is_uuid(instance.uuid.as_ref()))
    }
}

impl Display for GpuId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Indices(range) if range.start() == range.end() => range.start().fmt(formatter),
            Self::Indices(range) => write!(formatter, "{}-{}", range.start(), range.end()),
            Self::Uuid(uuid) => uuid.fmt(formatter),
        }
    }
}

/// An empty list admits everything.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub gpus: Vec<GpuId>,
    /// Names or numbers.
    pub users: Vec<Text>,
    pub pids: Vec<Pid>,
}

impl Selection {
    pub fn narrows(&self) -> bool {
        !(self.gpus.is_empty() && self.users.is_empty() && self.pids.is_empty())
    }

    /// The first GPU that was asked for and that the machine lacks.
    pub fn absent_gpu(&self, look: &Look) -> Option<String> {
        self.gpus.iter().find_map(|id| match id {
            GpuId::Indices(range) => {
                range.clone().find(|&index| look.model.gpu(index).is_none()).map(|index| index.to_string())
            }
            GpuId::Uuid(uuid) => {
                (!look.model.sample.gpus.iter().any(|gpu| id.is_on(gpu))).then(|| uuid.to_string())
            }
        })
    }

    /// Whether `--user` or `--pid` was given, and leaves no row.
    pub fn names_absent_processes(&self, look: &Look) -> bool {
        !(self.users.is_empty() && self.pids.is_empty()) && self.rows(look).next().is_none()
    }

    /// The sentence for filters that leave no row, so that a misspelt name never reads as an idle machine.
    pub fn unmatched(&self, look: &Look) -> Option<String> {
        fn flag(name: &str, values: &[impl Display]) -> String {
            if values.is_empty() { String::new() } else { format!(" --{name} {}", values.iter().join(",")) }
        }
        (self.narrows() && self.rows(look).next().is_none()).then(|| {
            let flags = [flag("gpu", &self.gpus), flag("user", &self.users), flag("pid", &self.pids)];
            format!("No GPU process matches{}.", flags.concat())
        })
    }

    pub fn gpus<'a>(&'a self, look: &'a Look) -> impl Iterator<Item = &'a Gpu> + Clone {
        look.model.sample.gpus.iter().filter(|gpu| self.has_gpu(gpu))
    }

    pub fn rows<'a>(&'a self, look: &'a Look) -> impl Iterator<Item = &'a Row> + Clone {
        look.model.rows.iter().filter(|row| self.admits(look, row))
    }

    pub fn findings<'a>(&'a self, look: &'a Look) -> impl Iterator<Item = &'a Finding> + Clone {
        look.findings.iter().filter(|finding| match &finding.rows[..] {
            [] => {
                self.gpus(look).any(|gpu| finding.gpus.contains(&gpu.index))
                    && finding.departed.as_ref().is_none_or(|departed| self.admits_departed(departed))
            }
            keys => keys.iter().any(|&(pid, gpu)| {
                look.model.rows_of(pid).any(|row| row.gpu == gpu && self.admits(look, row))
            }),
        })
    }

    pub fn shows_orphans(&self, look: &Look, orphans: &Orphans) -> bool {
        self.findings(look).any(|finding| finding.kind == Kind::Orphan && finding.pids == orphans.pids)
    }

    fn admits_departed(&self, Departed { pid, all, user }: &Departed) -> bool {
        (self.pids.is_empty() || self.pids.iter().any(|wanted| wanted == pid || all.contains(wanted)))
            && (self.users.is_empty() || user.as_ref().is_some_and(|user| self.users.contains(user)))
    }

    fn has_gpu(&self, gpu: &Gpu) -> bool {
        self.gpus.is_empty() || self.gpus.iter().any(|id| id.is_on(gpu))
    }

    pub fn admits(&self, look: &Look, row: &Row) -> bool {
        let is_user = |wanted: &Text| {
            look.model
                .named_process(row)
                .is_some_and(|process| *wanted == process.user_name() || wanted.parse() == Ok(process.uid))
        };
        let is_place = |id: &GpuId| {
            look.model.gpu(row.gpu).is_some_and(|gpu| id.names_whole(gpu))
                || id.is_uuid(row.mig_uuid.as_ref())
        };
        (self.gpus.is_empty() || self.gpus.iter().any(is_place))
            && (self.users.is_empty() || self.users.iter().any(is_user))
            && (self.pids.is_empty()
                || self.pids.iter().any(|pid| *pid == row.pid || row.held_by.contains(pid)))
    }
}
