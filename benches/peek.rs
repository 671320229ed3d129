//! Times peeking at a real PyTorch training job, which it starts. Needs a GPU: `cargo bench --bench peek`.

#[path = "../src/monitor/proc/memory.rs"]
#[allow(dead_code, unused_imports)]
mod memory;
#[path = "../src/monitor/source/local/peek/mod.rs"]
#[allow(dead_code, unused_imports)]
mod peek;
#[path = "../src/monitor/sample/mod.rs"]
#[allow(dead_code, unused_imports)]
mod sample;
#[path = "../src/monitor/proc/symbols.rs"]
mod symbols;
#[path = "../src/monitor/text.rs"]
#[allow(dead_code, unused_imports)]
mod text;
#[path = "../src/monitor/units.rs"]
#[allow(dead_code, unused_imports)]
mod units;
mod monitor {
    pub(crate) use crate::{sample, text, units};
    pub mod proc {
        pub(crate) use crate::{memory, symbols};
    }
}

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

fn median_and_worst(count: usize, mut work: impl FnMut()) -> String {
    let mut timed = || {
        let started = Instant::now();
        work();
        started.elapsed()
    };
    let mut times: Vec<Duration> = (0..count).map(|_| timed()).collect();
    times.sort();
    format!("median {:.1?}, 99th percentile {:.1?}, of {count}", times[count / 2], times[count * 99 / 100])
}

fn main() -> std::io::Result<()> {
    let mut python = Command::new("python3");
    let mut job = python
        .args(["tests/gpu/scripts/healthy.py", "resnet"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut output = BufReader::new(job.stdout.take().expect("it is piped"));
    output.read_line(&mut String::new())?;

    let find = || peek::Located::find(format!("/proc/{}", job.id()), None).expect("the counters are found");
    println!("locate: {}", median_and_worst(200, || drop(find())));
    let located = find();
    println!(
        "sample: {}",
        median_and_worst(100_000, || drop(located.read().expect("the counters are read")))
    );
    job.kill()?;
    job.wait().map(drop)
}
