//! The arguments that choose what is shown, and how.

use clap::Args;

use super::values::{List, gpus, pids, users};
use super::{Done, Failure};
use crate::monitor::model::Look;
use crate::monitor::output::selection::{GpuId, Selection};
use crate::monitor::sample::Pid;
use crate::monitor::text::Text;

#[derive(Clone, Debug, Args)]
pub struct View {
    /// Print one sample as a table; the default when output is not a terminal
    #[arg(long, short = '1')]
    pub once: bool,
    #[command(flatten)]
    pub filters: Filters,
    /// Leave the mouse to the terminal
    #[arg(long)]
    pub no_mouse: bool,
}

#[derive(Clone, Debug, Args)]
pub struct Filters {
    /// Show only these GPUs: indices, ranges or UUIDs, as in 0,3 or 0-3
    #[arg(long, short, value_name = "GPUS", value_parser = gpus)]
    gpu: Vec<List<GpuId>>,
    /// Show only these users' processes
    #[arg(long, short, value_name = "NAME", value_parser = users)]
    user: Vec<List<Text>>,
    /// Show only these processes
    #[arg(long, short, value_parser = pids)]
    pid: Vec<List<Pid>>,
}

impl View {
    /// Its flags count both before and after a command's name.
    pub fn or(self, other: Self) -> Self {
        Self {
            once: self.once || other.once,
            filters: self.filters.or(other.filters),
            no_mouse: self.no_mouse || other.no_mouse,
        }
    }
}

impl Filters {
    pub fn or(self, other: Self) -> Self {
        Self {
            gpu: [self.gpu, other.gpu].concat(),
            user: [self.user, other.user].concat(),
            pid: [self.pid, other.pid].concat(),
        }
    }

    pub fn selection(&self) -> Selection {
        Selection { gpus: self.gpu.concat(), users: self.user.concat(), pids: self.pid.concat() }
    }
}

pub fn require_gpus(selection: &Selection, look: &Look) -> Done {
    match selection.absent_gpu(look) {
        Some(absent) => Err(Failure::Usage(format!(
            "there is no GPU {absent}; `vramscope --once` lists them, and `vramscope smi -L` their UUIDs"
        ))),
        None => Ok(()),
    }
}
