//! The arguments that choose what is shown, and how.

use clap::Args;

use crate::report::selection::Selection;
use crate::sample::Pid;

#[derive(Clone, Debug, Args)]
pub struct View {
    /// Print one sample as a table; the default when output is not a terminal
    #[arg(long, short = '1')]
    pub once: bool,
    /// Show only these GPUs, as in 0,3
    #[arg(long, short, value_name = "INDEX", value_delimiter = ',')]
    pub gpu: Vec<u32>,
    /// Show only these users' processes
    #[arg(long, short, value_name = "NAME", value_delimiter = ',')]
    pub user: Vec<String>,
    /// Show only these processes
    #[arg(long, short, value_delimiter = ',')]
    pub pid: Vec<Pid>,
    /// Draw with ASCII alone
    #[arg(long)]
    pub ascii: bool,
    /// Leave the mouse to the terminal
    #[arg(long)]
    pub no_mouse: bool,
}

impl View {
    /// Its flags count both before and after a command's name.
    pub fn or(self, other: Self) -> Self {
        Self {
            once: self.once || other.once,
            gpu: [self.gpu, other.gpu].concat(),
            user: [self.user, other.user].concat(),
            pid: [self.pid, other.pid].concat(),
            ascii: self.ascii || other.ascii,
            no_mouse: self.no_mouse || other.no_mouse,
        }
    }

    pub fn narrows(&self) -> bool {
        !(self.gpu.is_empty() && self.user.is_empty() && self.pid.is_empty())
    }

    pub fn selection(&self) -> Selection {
        Selection { gpus: self.gpu.clone(), users: self.user.clone(), pids: self.pid.clone() }
    }
}
