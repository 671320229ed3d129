//! peek against the real allocators of PyTorch's releases, over a stand-in CUDA runtime.
//!
//! The libraries come from the wheels, so these tests are opt-in:
//! `cargo test --test cli -- --ignored peek_wheels`.

use std::process::Command;

use serde_json::json;

use crate::job::Job;
use crate::world::*;

/// Where one release's libraries are, and the runtime under them.
struct Release {
    libraries: String,
    runtime: String,
}

impl Release {
    /// Inside a world, where pip's settings are gone, this finds what the call outside has cached.
    fn prepare(version: &str) -> Self {
        let script = |name: &str, arguments: &[&str]| {
            let mut command = Command::new(python());
            command.arg(format!("{ROOT}/tests/wheels/{name}")).args(arguments);
            Ran::of(command.arg(concat!(env!("CARGO_TARGET_TMPDIR"), "/wheels"))).ok().trim().to_owned()
        };
        Self { libraries: script("fetch.py", &[version]), runtime: script("build.py", &[]) }
    }

    /// A plain job that sees the `visible` GPUs, with the allocator in `cache`.
    fn job(&self, backend: &str, visible: Option<&str>) -> Job {
        let mut command = Command::new(python());
        for (name, first) in
            [("LD_LIBRARY_PATH", &self.runtime), ("PYTHONPATH", &format!("{ROOT}/tests/wheels"))]
        {
            command.env(name, format!("{first}:{}", std::env::var(name).unwrap()));
        }
        command.envs(visible.map(|visible| ("CUDA_VISIBLE_DEVICES", visible)));
        let arguments = json!([self.libraries, backend]);
        Job::puppet(&mut command, &format!("from real_allocator import *; cache = Allocator(*{arguments})"))
    }
}

/// A job, and the CUDA ordinal and GPU of each device that it has used.
struct Subject {
    job: Job,
    devices: Vec<(usize, u64)>,
}

impl Subject {
    fn select(&mut self, ordinal: usize, gpu: u64) {
        self.job.run(&format!("cache.set_device({ordinal})"));
        self.devices.push((ordinal, gpu));
    }

    fn own(&mut self, ordinal: usize, figure: &str) -> u64 {
        self.job.run(&format!("cache.stats({ordinal})"))[figure].as_u64().unwrap()
    }

    /// Runs `code` and holds the next look to the allocator's figures. The job is quiet by then, so
    /// a second look is no remedy for a wrong first one. Returns each device's releasable bytes.
    #[track_caller]
    fn agrees_after(&mut self, code: &str) -> Vec<u64> {
        self.job.run(code);
        let document = look();
        let entries = document.entries(self.job.pid);
        assert_eq!(entries.len(), self.devices.len(), "after {code}: {entries:?}");
        let mut releasable = Vec::new();
        for (ordinal, gpu) in self.devices.clone() {
            let live = self.own(ordinal, "allocated_bytes");
            let cached = self.own(ordinal, "reserved_bytes") - live;
            let entry = entries.iter().find(|entry| entry["gpu"] == gpu).expect("an entry for each GPU used");
            let memory = &entry["memory"];
            assert_eq!(
                json!([
                    entry["source"],
                    entry["attached"],
                    memory["live"],
                    memory["cached"],
                    memory["other"]
                ]),
                json!(["peek", false, live, cached, CONTEXT]),
                "after {code}: {entry}"
            );
            let bound = memory["releasable"].as_u64().filter(|&bound| bound <= cached);
            releasable.push(bound.unwrap_or_else(|| panic!("after {code}: {entry}")));
        }
        releasable
    }

    #[track_caller]
    fn empties_within_the_bound(&mut self) {
        let bounds = self.agrees_after("");
        let ordinals: Vec<usize> = self.devices.iter().map(|&(ordinal, _)| ordinal).collect();
        let held: Vec<u64> = ordinals.iter().map(|&ordinal| self.own(ordinal, "reserved_bytes")).collect();
        self.agrees_after("cache.empty_cache()");
        for ((ordinal, held), bound) in ordinals.into_iter().zip(held).zip(bounds) {
            let returned = held - self.own(ordinal, "reserved_bytes");
            assert!(0 < returned && returned <= bound, "{returned} came back, and releasable was {bound}");
        }
    }
}

fn follows_a_job(release: &Release) {
    let mut subject = Subject { job: release.job("native", None), devices: Vec::new() };
    subject.select(1, 1);
    // Before the first free many counters are equal, so a wrong offset looks most like the right one.
    subject.agrees_after("first = cache.alloc(100 * MIB)");
    subject.agrees_after("a, b, c, d = map(cache.alloc, [1000, 3 * MIB, 5 * MIB, 300 * MIB])");
    subject.agrees_after("cache.free(first, b)");

    subject.select(0, 0);
    subject.agrees_after("e, f, g = map(cache.alloc, [512, 7 * MIB, 64 * MIB])");
    subject.agrees_after("cache.free(g)");
    subject.empties_within_the_bound();

    subject.agrees_after("cache.set_device(1); assert cache.runs_out(200 << 30)");
    assert_eq!([subject.own(1, "num_alloc_retries"), subject.own(1, "num_ooms")], [1, 1]);

    subject.agrees_after("cache.free(d); cache.reset_peak(1)");
    subject.agrees_after("h = cache.alloc(40 * MIB)");
    subject.agrees_after("cache.reset_accumulated(1)");
    subject.agrees_after("i = cache.alloc(500 * MIB)");
    // More has now been freed since the reset than was allocated.
    subject.agrees_after("cache.free(i, h, a)");
    subject.agrees_after("cache.reset_peak(0); cache.reset_accumulated(0)");
    subject.agrees_after("cache.set_device(0); cache.free(cache.alloc(30 * MIB))");
    subject.empties_within_the_bound();

    subject.agrees_after("cache.free(c, e, f)");
    subject.empties_within_the_bound();
    subject.job.kill();
}

fn follows_reordered_devices(release: &Release) {
    let mut subject = Subject { job: release.job("native", Some("1,0")), devices: Vec::new() };
    subject.select(0, 1);
    subject.agrees_after("a = cache.alloc(200 * MIB)");
    subject.select(1, 0);
    // Both hold the same, so the driver's figures cannot tell which is which.
    subject.agrees_after("cache.free(cache.alloc(200 * MIB)); b = cache.alloc(50 * MIB)");
    subject.job.kill();
}

fn leaves_the_async_backend_unknown(release: &Release) {
    let mut job = release.job("cudaMallocAsync", None);
    job.run("cache.set_device(1); cache.alloc(100 * MIB)");
    let document = look();
    let entry = document.entry(job.pid);
    assert_eq!(
        json!([entry["gpu"], entry["source"], entry["memory"]["used"], entry["memory"]["live"]]),
        json!([1, null, CONTEXT + 100 * MIB, null])
    );
    says(&entry["unknown_reason"], "cudaMallocAsync");
    job.kill();
}

macro_rules! releases {
    ($($name:ident: $version:literal,)*) => {$(
        #[test]
        #[ignore = "downloads PyTorch's libraries"]
        fn $name() {
            let release = Release::prepare($version);
            within("two-gpus", |_| {
                follows_a_job(&release);
                follows_reordered_devices(&release);
                leaves_the_async_backend_unknown(&release);
            });
        }
    )*};
}

releases! {
    torch_2_1: "2.1.2",
    torch_2_2: "2.2.2",
    torch_2_3: "2.3.1",
    torch_2_4: "2.4.1",
    torch_2_5: "2.5.1",
    torch_2_6: "2.6.0",
    torch_2_7: "2.7.1",
    torch_2_8: "2.8.0",
    torch_2_9: "2.9.1",
    torch_2_10: "2.10.0",
    torch_2_11: "2.11.0",
    torch_2_12: "2.12.1",
    torch_2_13: "2.13.0",
    torch_2_14: "2.14.1",
    torch_2_15: "2.15.0",
    torch_2_16: "2.16.0",
}
