//! Advice fits the process that it is about.

use std::process::Command;

use crate::exporter::Exporter;
use crate::job::Job;
use crate::terminal::Terminal;
use crate::world::*;

#[test]
fn a_job_between_steps_is_said_to_need_its_peak() {
    within("h100", |_| {
        // 8 GiB is live, the peak is 19 and 31 is held. The loop keeps it at work.
        let mut job =
            Job::attached("kept = Tensor(8192 * MIB)\nfor gib in (11, 7, 5): Tensor(gib * 1024 * MIB)");
        job.tell("import time\nwhile True: torch.cuda._totals[0]['allocations'] += 1; time.sleep(0.05)");
        entry_when(job.pid, |entry| entry["memory"]["cached"] == 23 * 1024 * MIB);
        let warning = "needs 19.0 GiB at its peak and would take that back; about 12.0 GiB is spare.";
        let predicted = run(&format!("empty-cache {} --dry-run", job.pid)).ok();
        assert_eq!(predicted, format!("{} would return 23.0 GiB. It {warning}\n", job.pid));
        Terminal::open("").wait(|text| Vec::from_iter(text.split_whitespace()).join(" ").contains(warning));
        let page = Exporter::start().when(|page| page.get("reclaimable_bytes", "").is_some());
        assert_eq!(page.get("reclaimable_bytes", "reason=cache exact=false"), Some(12 * 1024 * MIB));
    });
}

#[test]
fn a_job_that_dropped_one_large_tensor_and_rests_has_only_cache() {
    within("h100", |_| {
        let _job = Job::attached("kept = Tensor(100 * MIB); Tensor(8192 * MIB)");
        Terminal::open("--interval 0.1").shows("8.0 GiB is cache and only 100 MiB is live");
    });
}

#[test]
fn a_program_that_is_not_python_is_told_to_attach_but_not_for_its_cache() {
    within("h100", |world| {
        let program = Job::holding(0, &mut Command::new("cat"));
        world.add(&format!("process gpu=0 pid={} used={MIB}", program.pid));
        let refusal = run(&format!("empty-cache {}", program.pid)).err;
        assert!(refusal.contains("libvramscope") && !refusal.contains("vramscope attach"), "{refusal}");
        run(&format!("holders {}", program.pid)).fails(1, &["vramscope attach"]);
        for text in ["--once", "--once --no-peek", "--json", "doctor"].map(|command| run(command).ok()) {
            assert!(text.contains("vramscope run") && text.contains("vramscope attach"), "{text}");
        }
    });
}
