//! `vramscope serve`.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};

use rustix::process::Signal;

use crate::exporter::{Exporter, SERVE};
use crate::job::{CACHING, Job, dead_family};
use crate::users::copy_for_nobody;
use crate::world::*;

#[test]
fn a_jobs_series_are_exact_and_go_with_it() {
    within("two-gpus", |_| {
        let mut command = vramscope("run --");
        command.arg(python()).env("SLURM_JOB_ID", "4\"2\\").env("TOKEN", "hunter2");
        let mut job = Job::puppet(&mut command, CACHING);
        job.run("torch.cuda._totals[0]['ooms'] = 3");
        let exporter = Exporter::start();
        let page = exporter.when(|page| page.of(job.pid, "ooms_total") == Some(3));
        for (word, size) in
            [("used", 918), ("live", 100), ("cached", 300), ("releasable", 300), ("other", 518)]
        {
            assert_eq!(page.of(job.pid, &format!("memory_{word}_bytes")), Some(size * MIB), "{word}");
            assert_eq!(page.get(&format!("gpu_memory_{word}_bytes"), "gpu=0"), Some(size * MIB), "{word}");
        }
        assert!(page.0.contains(r#"user="root",slurm_job="4\"2\\""#), "{}", page.0);
        assert!(!page.0.contains("puppet") && !page.0.contains("hunter2"), "{}", page.0);

        job.kill();
        exporter.when(|page| !page.0.contains("vramscope_process_"));
    });
}

#[test]
fn an_orphan_is_reported_and_left_alone() {
    within("two-gpus", |world| {
        let (dead, workers) = dead_family(Job::attached);
        let exporter = Exporter::start();
        let page = exporter.when(|page| page.get("reclaimable_bytes", "reason=orphan").is_some());
        assert_eq!(page.get("reclaimable_bytes", "reason=orphan user=root"), Some(CONTEXT + 4096 * MIB));
        assert!(!page.0.contains(&format!("pid=\"{dead}\"")), "{}", page.0);
        assert!(workers.into_iter().all(is_running));
        assert!(world.events(exporter.child.id()).iter().all(|event| !event.contains("context")));
    });
}

#[test]
fn it_only_answers_reads_and_ends_cleanly() {
    within("two-gpus", |_| {
        let mut exporter = Exporter::start();
        for (request, status) in [
            ("GET /metrics?x=1", 200),
            ("GET /", 200),
            ("GET /../etc/passwd", 404),
            ("POST /metrics", 405),
            ("?", 400),
        ] {
            assert!(exporter.ask(request).starts_with(&format!("HTTP/1.1 {status}")), "{request}");
        }
        let head = exporter.ask("HEAD /metrics");
        assert!(head.contains("text/plain; version=0.0.4") && head.ends_with("\r\n\r\n"), "{head}");
        signal(exporter.child.id(), Signal::TERM);
        assert!(exporter.child.wait().unwrap().success());
    });
}

#[test]
fn it_listens_on_loopback_unless_told_otherwise() {
    within("two-gpus", |_| {
        // Whether it gets the usual port or finds it taken, it names the address.
        let mut child = vramscope("serve").stderr(Stdio::piped()).spawn().unwrap();
        let said = BufReader::new(child.stderr.take().unwrap()).lines().next().unwrap().unwrap();
        assert!(said.contains("127.0.0.1:9836"), "{said}");
        child.kill().unwrap();
        child.wait().unwrap();
    });
}

#[test]
fn what_stops_it_starting_is_named() {
    within("two-gpus", |world| {
        let taken = Exporter::start().address;
        run(&format!("serve --listen {taken}")).fails(1, &[&taken, "in use", "--listen"]);
        let bad = run("serve --listen 127.0.0.1:70000");
        assert!(bad.code == 2 && bad.err.contains("65535"), "{bad:?}");
        world.add("fault call=nvmlInit_v2 result=18");
        run(SERVE).fails(3, &["mismatch"]);
    });
}

#[test]
fn a_hung_gpu_loses_its_figures_and_gets_them_back() {
    within("two-gpus", |world| {
        let job = Job::attached("kept = Tensor(8 * MIB)");
        let exporter = Exporter::start();
        let hang = "fault call=nvmlDeviceGetMemoryInfo_v2 gpu=0 result=hang";
        world.add(hang);
        let page = exporter.when(|page| page.get("gpu_up", "gpu=0") == Some(0));
        assert_eq!(["gpu=0", "gpu=1"].map(|gpu| page.get("gpu_memory_used_bytes", gpu)), [None, Some(0)]);
        assert_eq!(page.get("findings", "kind=gpu_error severity=problem"), Some(1));
        assert_eq!(page.of(job.pid, "memory_used_bytes"), None);
        world.remove(hang);
        exporter.when(|page| page.of(job.pid, "memory_live_bytes") == Some(8 * MIB));
    });
}

#[test]
fn a_slow_gpu_keeps_its_figures() {
    within("two-gpus", |world| {
        let exporter = Exporter::start();
        world.add("fault call=nvmlDeviceGetMemoryInfo_v2 result=0 delay=1200");
        for size in [8 * MIB, 16 * MIB] {
            let job = Job::attached(&format!("kept = Tensor({size})"));
            exporter.when(|page| page.of(job.pid, "memory_live_bytes") == Some(size));
        }
    });
}

#[test]
fn it_answers_while_the_driver_hangs_in_starting() {
    within("two-gpus", |world| {
        let hang = "fault call=nvmlInit_v2 result=hang";
        world.add(hang);
        let exporter = Exporter::start();
        assert_eq!(["up", "gpu_up"].map(|name| exporter.scrape().get(name, "")), [Some(0), None]);
        world.remove(hang);
        exporter.when(|page| page.get("up", "") == Some(1));
    });
}

#[test]
fn clients_that_stall_shut_nobody_out() {
    within("two-gpus", |_| {
        let exporter = Exporter::start();
        let stall = |sent: &[u8]| {
            let mut stream = exporter.connect();
            stream.write_all(sent).unwrap();
            stream
        };
        let beginnings = [&b""[..], b"GET /metrics HTTP/1.1\r\nHo", b"GET /metrics HTTP/1.1\r\n\r\n"];
        let mut stalled: Vec<_> = beginnings.into_iter().cycle().take(450).map(stall).collect();
        let job = Job::attached("kept = Tensor(8 * MIB)");
        exporter.when(|page| page.of(job.pid, "memory_live_bytes") == Some(8 * MIB));
        assert!(std::fs::read_dir(format!("/proc/{}/fd", exporter.child.id())).unwrap().count() < 200);
        assert_eq!(stalled[0].read(&mut [0]).unwrap(), 0);
    });
}

#[test]
#[ignore = "needs root, for a second user"]
fn the_units_capabilities_show_every_users_split_and_none_is_spare() {
    within("two-gpus", |world| {
        let unit = std::fs::read_to_string(format!("{ROOT}/assets/fleet/vramscope.service")).unwrap();
        let granted = unit.lines().find_map(|line| line.strip_prefix("AmbientCapabilities=")).unwrap();
        let granted: Vec<_> =
            granted.split(' ').map(|name| name.to_lowercase().replace("cap_", "+")).collect();
        let attached = Job::attached(CACHING);
        let peeked = crate::peek::job("use((64, 32))");
        copy_for_nobody(world);
        let serve = |capabilities: &str| {
            let mut command = Command::new("setpriv");
            command.args(["--reuid=65534", "--regid=65534", "--clear-groups"]);
            command.args(["--inh-caps", capabilities, "--ambient-caps", capabilities, "./vramscope"]);
            Exporter::of(command.args(SERVE.split(' ')).env("LD_LIBRARY_PATH", &world.directory))
        };
        // The exact figure shows that the job's doorbell was rung.
        serve(&granted.join(",")).when(|page| {
            page.of(attached.pid, "memory_releasable_exact") == Some(1)
                && [attached.pid, peeked.pid].map(|pid| page.of(pid, "memory_live_bytes"))
                    == [Some(100 * MIB), Some(64 * MIB)]
        });
        assert_eq!(granted.len(), 2);
        for alone in granted {
            let page = serve(&alone).when(|page| page.of(attached.pid, "memory_used_bytes").is_some());
            assert_eq!(page.get("process_memory_live_bytes", ""), None, "{alone}");
        }
    });
}
