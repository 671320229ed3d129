//! Real processes for the monitor to look at.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::Value;

use crate::world::{ROOT, VRAMSCOPE, python, vramscope};

/// Code that leaves 100 MiB live and 300 MiB cached.
pub const CACHING: &str = "kept = Tensor(100 * MIB); Tensor(300 * MIB)";

pub struct Job {
    pub pid: u32,
    pub child: Child,
    output: BufReader<ChildStdout>,
}

pub fn puppet_script() -> String {
    format!("{ROOT}/tests/jobs/puppet.py")
}

impl Job {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { pid: child.id(), output: BufReader::new(child.stdout.take().unwrap()), child }
    }

    /// Holds a GPU's device file. No driver lists it yet.
    pub fn holding(minor: u32, command: &mut Command) -> Self {
        Self::start(command.stderr(std::fs::File::open(format!("/dev/nvidia{minor}")).unwrap()))
    }

    /// A Python that runs what it is told, with the stand-in PyTorch and some helpers at hand.
    pub fn puppet(command: &mut Command, code: &str) -> Self {
        let mut job = Self::start(command.arg(puppet_script()));
        job.run("from antics import *");
        job.run(code);
        job
    }

    pub fn attached(code: &str) -> Self {
        Self::puppet(vramscope("run --").arg(python()), code)
    }

    pub fn plain(code: &str) -> Self {
        Self::puppet(&mut Command::new(python()), code)
    }

    /// The allocator's example, once it holds its cache, and its own figures.
    pub fn example(arguments: &[&str]) -> (Self, Value) {
        let path = std::path::Path::new(VRAMSCOPE).with_file_name("examples/job");
        assert!(path.exists(), "plain `cargo test` builds the example, and so does `cargo build --examples`");
        let mut job = Self::start(Command::new(path).arg("--hold").args(arguments));
        let figures = job.read();
        (job, figures)
    }

    pub fn tell(&mut self, code: &str) {
        let line = format!("{}\n", Value::from(code));
        self.child.stdin.as_mut().unwrap().write_all(line.as_bytes()).unwrap();
    }

    pub fn line(&mut self) -> String {
        let mut line = String::new();
        self.output.read_line(&mut line).unwrap();
        line
    }

    pub fn read(&mut self) -> Value {
        let line = self.line();
        serde_json::from_str(&line).unwrap_or_else(|_| panic!("the job said {line:?}"))
    }

    /// The value of the code's last expression.
    #[track_caller]
    pub fn run(&mut self, code: &str) -> Value {
        self.tell(code);
        let mut answer = self.read();
        assert!(answer["error"].is_null(), "{}", answer["error"].as_str().unwrap());
        answer["value"].take()
    }

    #[track_caller]
    pub fn pids(&mut self, code: &str) -> Vec<u32> {
        serde_json::from_value(self.run(code)).unwrap()
    }

    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

/// A job that held 4 GiB on GPU 0 and was killed, and the two forks that it left.
pub fn dead_family(start: fn(&str) -> Job) -> (u32, Vec<u32>) {
    let mut job = start("weights = Tensor(4096 * MIB)");
    let workers = job.pids("forks(2)");
    job.kill();
    (job.pid, workers)
}
