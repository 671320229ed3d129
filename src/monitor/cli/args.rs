//! The arguments. Their names are a contract: add to them, and rename none.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};

use super::values::{DEFAULT_ADDRESS, List, address, idle, interval, pid, positive, size, timeout, wait};
use super::view::{Filters, View};
use crate::monitor::action::pipeline::Policy;
use crate::monitor::sample::Pid;
use crate::monitor::source::local::{NoDriver, Setup};
use crate::monitor::source::monitor::Monitor;
use crate::monitor::source::remote::list;
use crate::monitor::text::Text;
use crate::monitor::units::Bytes;

/// See which GPU memory is live and which is cached, and get it back safely.
#[derive(Debug, Parser)]
#[command(name = "vramscope", version, max_term_width = 100)]
#[command(after_help = "Example: vramscope --json --interval 5 prints a line of JSON every 5 s.\n\n\
                  `vramscope smi` takes nvidia-smi's read-only flags and prints its output.\n\n\
                  Exit codes: 0 done; 1 failed, refused or a problem found; 2 usage; 3 no usable driver;\n\
                  4 epilog found the node unfit.")]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Option<Command>,
    /// Use a built-in recording, which also answers holders and peak; needs no GPU
    #[arg(long, global = true)]
    pub demo: bool,
    #[command(flatten)]
    pub view: View,
    #[command(flatten)]
    pub options: Options,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Run a command, with every CUDA process under it attached
    Run(Run),
    #[command(flatten)]
    Act(Act),
    /// Print the findings; exit 1 if any is a problem
    Doctor {
        /// Watch this long first, to see growth in memory that a job keeps no history of
        #[arg(long, value_name = "SECONDS", value_parser = wait)]
        watch: Option<Duration>,
        #[command(flatten)]
        filters: Filters,
    },
    /// For Slurm: exit 4 if a GPU is broken or the job left processes
    Epilog,
    /// List the reports of out-of-memory errors, or print one
    Oom {
        /// Print this process's latest, though it may have ended; or a report that was sent to you (- for standard input)
        #[arg(value_name = "PID|FILE")]
        which: Option<PathBuf>,
        /// Only the reports of this Slurm job, array, or task such as 4100_2
        #[arg(long, value_name = "ID")]
        job: Option<String>,
        /// Only the reports that were written on this host, where hosts share a home
        #[arg(long, value_name = "HOST")]
        from: Option<String>,
    },
    /// Show what grew between two profiles or snapshots
    Diff {
        /// The earlier one
        #[arg(value_name = "A")]
        before: PathBuf,
        /// The later one
        #[arg(value_name = "B")]
        after: PathBuf,
        /// Show every row
        #[arg(long)]
        expand: bool,
    },
    /// Print the freest GPUs, as a value for CUDA_VISIBLE_DEVICES
    Pick(Pick),
    /// Serve metrics for Prometheus at /metrics
    Serve {
        /// Where to listen; :9836 is every interface
        #[arg(long, value_name = "ADDR", default_value_t = DEFAULT_ADDRESS, value_parser = address)]
        listen: SocketAddr,
    },
    /// Attach every future job and notebook of one Python environment
    Hook(Hook),
    /// Print a directory from which any Python can `import vramscope`
    PythonPath,
    /// Save samples to a file, until Ctrl-C
    Record(Record),
    /// Play a recording on the screen, or print its last sample
    Replay {
        /// A file made by `vramscope record`, or - for standard input
        file: PathBuf,
        /// List each process's peak and growth over the whole recording, also for one that has ended
        #[arg(long)]
        peaks: bool,
        #[command(flatten)]
        view: View,
    },
    /// Print a shell's completion script
    Completions {
        /// The shell to print it for
        shell: clap_complete::Shell,
    },
    /// Print the man page; read it with `vramscope man | man -l -`
    Man,
    /// Answer the `--hosts` of another vramscope, on standard input and output
    #[command(hide = true)]
    Stream,
    /// Do for a job what its native part cannot do from inside the driver
    #[command(hide = true, subcommand)]
    ForJob(ForJob),
}

// `native/helper.rs` of any release may run these, so their arguments never change.
#[derive(Debug, Subcommand)]
pub enum ForJob {
    /// Write the report of the error that it is dying of
    Report { pid: Pid },
    /// Have its neighbours make room on the device of this number in its ledger
    Room { pid: Pid, device: usize, bytes: u64, wait_ms: u64 },
}

#[derive(Debug, Args)]
pub struct Run {
    /// Replace PyTorch's GPU allocator with vramscope's
    #[arg(long)]
    pub allocator: bool,
    /// Record the run, print what made its peak at exit, and save that here
    #[arg(long, value_name = "FILE", conflicts_with = "allocator")]
    pub profile: Option<PathBuf>,
    /// Exit 1 if the job succeeds, but a process's live memory went above this, as in 20G
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub max_peak: Option<Bytes>,
    #[command(flatten)]
    pub share: Share,
    /// The command and its arguments, as in `vramscope run -- python train.py`
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

#[derive(Debug, Args)]
pub struct Share {
    /// Lend cache to, and borrow from, your other sharing jobs on the same GPU
    #[arg(long)]
    share: bool,
    /// With --share, the longest to wait for a neighbour's peak to pass [default: 10]
    #[arg(long, value_name = "SECONDS", value_parser = wait, requires = "share")]
    share_wait: Option<Duration>,
}

impl Share {
    /// `None` unless the job is to share.
    pub fn longest_wait(&self) -> Option<Duration> {
        self.share.then(|| self.share_wait.unwrap_or(Duration::from_secs(10)))
    }
}

// The commands that go through `action`.
#[derive(Debug, Subcommand)]
pub enum Act {
    /// Attach jobs that are already running
    Attach(Attach),
    /// Ask attached jobs to return their cached memory to the driver
    EmptyCache(EmptyCache),
    /// End GPU processes, and report the memory that came back
    Kill(Kill),
    /// Watch orphans for 10 s, and end those that are certain
    Clean(Clean),
    /// Name what holds an attached job's memory, live and other
    Holders(Holders),
    /// Drop tracebacks, cell outputs and garbage, then empty the cache
    Tidy(Tidy),
    /// Show what makes the peak of a step, and the batch that fits
    Peak(Peak),
}

#[derive(Clone, Debug, Args)]
pub struct Options {
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// Draw with ASCII alone; the default in a locale that is not UTF-8
    #[arg(long, global = true)]
    pub ascii: bool,
    /// Time between samples [default: 1]
    #[arg(long, global = true, value_name = "SECONDS", value_parser = interval)]
    pub interval: Option<Duration>,
    /// Allow no actions
    #[arg(long, global = true)]
    pub readonly: bool,
    /// Do not read PyTorch's counters from the memory of jobs that are not attached
    #[arg(long, global = true)]
    pub no_peek: bool,
    /// How long to wait for the driver to start [default: 4], a host to answer [default: 10], or a job to answer
    #[arg(long, global = true, value_name = "SECONDS", value_parser = timeout)]
    pub timeout: Option<Duration>,
    /// How long an orphan must be seen idle before it is certain [default: 10]
    #[arg(long, global = true, value_name = "SECONDS", value_parser = idle)]
    pub idle: Option<Duration>,
    /// Look at these hosts over SSH: gpu[01-04],a9 or @FILE
    #[arg(long, global = true, value_name = "LIST", value_parser = list::parse)]
    pub hosts: Option<List<Text>>,
    /// Where vramscope is on those hosts [default: on their PATH]
    #[arg(long, global = true, value_name = "PATH")]
    pub remote_path: Option<String>,
}

#[derive(Debug, Args)]
pub struct Attach {
    /// The jobs to attach; a launcher stands for its ranks
    #[arg(value_name = "PID", value_parser = pid, required = true)]
    pub pids: Vec<Pid>,
    #[command(flatten)]
    pub share: Share,
    /// Do not ask first
    #[arg(long, short)]
    pub yes: bool,
}

#[derive(Debug, Args)]
pub struct EmptyCache {
    /// The jobs to ask; a launcher stands for its ranks
    #[arg(value_name = "PID", value_parser = pid, required_unless_present = "all", conflicts_with = "all")]
    pub pids: Vec<Pid>,
    /// Ask every attached job that you may
    #[arg(long)]
    pub all: bool,
    /// Only say what would be returned
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Debug, Args)]
pub struct Kill {
    /// The processes to end; their children and groups get no signal
    #[arg(value_name = "PID", value_parser = pid, required = true)]
    pub pids: Vec<Pid>,
    #[command(flatten)]
    pub ending: Ending,
}

#[derive(Debug, Args)]
pub struct Clean {
    /// Only what this Slurm job has left behind, once it has ended
    #[arg(long, value_name = "ID", value_parser = pid)]
    pub job: Option<u32>,
    /// Only list what would be ended
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub ending: Ending,
}

#[derive(Debug, Args)]
pub struct Holders {
    /// The job to ask; a launcher stands for its ranks
    #[arg(value_parser = pid)]
    pub pid: Pid,
    /// Show every row and path, and what each row is made of
    #[arg(long)]
    pub expand: bool,
    /// Search every object, even in a job with so many that this stalls it
    #[arg(long, conflicts_with = "growth")]
    pub garbage: bool,
    /// Look twice, this far apart, and put what grew most first
    #[arg(long, value_name = "SECONDS", value_parser = timeout)]
    pub growth: Option<Duration>,
    /// With --growth, add the lines that allocated what stayed; this slows the job meanwhile
    #[arg(long, requires = "growth")]
    pub lines: bool,
}

#[derive(Debug, Args)]
pub struct Peak {
    /// A running job, or a launcher for its ranks; or a saved profile, or a snapshot of PyTorch's
    #[arg(value_name = "PID|FILE")]
    pub which: PathBuf,
    /// Record for this long [default: a few steps, and at most 60]
    #[arg(long, value_name = "SECONDS", value_parser = timeout)]
    pub seconds: Option<Duration>,
    /// Also predict the peak at this batch size
    #[arg(long, value_name = "N", value_parser = positive::<u64>)]
    pub batch: Option<u64>,
    /// Save the profile, for `peak` and `diff`
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Write a flame graph
    #[arg(long, value_name = "FILE")]
    pub svg: Option<PathBuf>,
    /// Of a snapshot's devices, this one [default: the one with the highest peak]
    #[arg(long, value_name = "N")]
    pub device: Option<u32>,
    /// Show every row
    #[arg(long)]
    pub expand: bool,
}

/// A word that is a number is a PID, and any other names a file.
pub fn as_pid(word: &std::path::Path) -> Option<Pid> {
    word.to_str()?.parse().ok()
}

#[derive(Debug, Args)]
pub struct Tidy {
    /// The jobs to tidy
    #[arg(value_name = "PID", value_parser = pid, required = true)]
    pub pids: Vec<Pid>,
    /// Only list what would be dropped
    #[arg(long)]
    pub dry_run: bool,
    /// Do not ask first
    #[arg(long, short)]
    pub yes: bool,
}

#[derive(Debug, Args)]
pub struct Pick {
    /// How many GPUs [default: 1]
    #[arg(value_name = "COUNT", value_parser = positive::<u16>)]
    pub number: Option<u16>,
    /// The same as COUNT
    #[arg(long, value_name = "N", conflicts_with = "number", value_parser = positive::<u16>)]
    pub count: Option<u16>,
    /// Only GPUs with this much free memory, as in 20G or 500M
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub min_free: Option<Bytes>,
    /// Wait until there are enough, for ever or for this long
    #[arg(long, value_name = "SECONDS", value_parser = wait)]
    pub wait: Option<Option<Duration>>,
    /// Print UUIDs, even where indices would do
    #[arg(long)]
    pub uuid: bool,
    /// Also pick GPUs that the present CUDA_VISIBLE_DEVICES leaves out
    #[arg(long)]
    pub all: bool,
}

#[derive(Debug, Args)]
pub struct Hook {
    /// What to do with the hook
    pub verb: HookVerb,
    /// The environment's interpreter [default: python3, else python, on PATH]
    #[arg(long, value_name = "PATH")]
    pub python: Option<PathBuf>,
    /// Use your user site, which every Python of that version shares, except in a venv
    #[arg(long)]
    pub user: bool,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum HookVerb {
    Install,
    Remove,
    Status,
}

#[derive(Debug, Args)]
pub struct Ending {
    /// Do not ask first
    #[arg(long, short)]
    pub yes: bool,
    /// Time between TERM and KILL [default: 5]
    #[arg(long, value_name = "SECONDS", value_parser = wait)]
    pub grace: Option<Duration>,
}

#[derive(Debug, Args)]
pub struct Record {
    /// Where to write, or - for standard output; a name that ends in .gz is compressed
    pub file: PathBuf,
    /// Stop after this many samples
    #[arg(long, value_parser = positive::<u64>)]
    pub count: Option<u64>,
    /// A few words to show when it is played
    #[arg(long)]
    pub note: Option<String>,
    /// Replace the file if it exists
    #[arg(long)]
    pub force: bool,
}

impl Options {
    pub fn pace(&self) -> Duration {
        self.interval.unwrap_or(Duration::from_secs(1))
    }

    pub fn policy(&self) -> Policy {
        Policy { is_readonly: self.readonly, timeout: self.timeout }
    }

    pub fn setup(&self) -> Setup {
        // A short wait for a job's answer is no reason to give up on the driver sooner.
        let usual = Setup::default();
        Setup {
            start_timeout: self.timeout.unwrap_or_default().max(usual.start_timeout),
            peeks: !self.no_peek,
            idle_time: self.idle.unwrap_or(usual.idle_time),
            ..usual
        }
    }

    /// For a command that stays up: unless given a timeout, it waits for the driver for as long as that takes.
    pub fn long_running_setup(&self) -> Setup {
        let usual = self.setup();
        Setup { start_timeout: self.timeout.map_or(Duration::MAX, |_| usual.start_timeout), ..usual }
    }

    pub fn monitor(&self) -> Result<Monitor, NoDriver> {
        // Only JSON and the screen show the lesser sensors.
        Monitor::start(Setup { sensors: self.json, ..self.setup() })
    }
}
