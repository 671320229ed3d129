//! Jobs that lend each other cache, on a stand-in GPU of 10 GiB that they really compete for.

use std::process::Command;

use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::job::Job;
use crate::native::{ask, program, tell, value};
use crate::world::*;

fn on_a_small_gpu(test: impl FnOnce(&World)) {
    within("small-shared", test);
}

fn native(flags: &str) -> Job {
    let mut job = Job::start(vramscope(&format!("run {flags} --")).arg(program()));
    ask(&mut job, "gpu 0");
    job
}

fn python_with(flags: &str, code: &str) -> Job {
    Job::puppet(vramscope(&format!("run {flags} --")).arg(python()), code)
}

fn caching(flags: &str, mib: u64) -> Job {
    python_with(flags, &format!("kept = Tensor(100 * MIB); Tensor({mib} * MIB)"))
}

fn times_emptied(job: &mut Job) -> Value {
    job.run("len(torch.cuda.emptied_on)")
}

fn sharing(job: &Job) -> Value {
    look().entry(job.pid)["sharing"].clone()
}

fn until_waiting(job: &Job) {
    entry_when(job.pid, |entry| entry["sharing"]["waiting"].is_object());
}

#[test]
fn a_request_is_served_from_one_neighbours_cache_and_the_borrower_sees_no_child() {
    on_a_small_gpu(|world| {
        let (mut small, mut large) = (caching("--share", 1000), caching("--share", 6000));
        let mut borrower = native("--share");
        ask(&mut borrower, "frame 5000");
        assert_eq!([times_emptied(&mut small), times_emptied(&mut large)], [0, 1]);
        assert_eq!(look().entry(large.pid)["memory"]["live"], 100 * MIB);
        assert_eq!([value(&mut borrower, "signals 0"), value(&mut borrower, "children 0")], [0, 0]);
        assert_eq!(json!([sharing(&borrower)["rooms_made"], sharing(&large)["rooms_made"]]), json!([1, 0]));
        assert!(run("--once").ok().contains("sharing"));
        assert!(!world.events(borrower.pid).contains(&"answer-changed".into()));
    });
}

#[test]
fn a_job_that_was_refused_asks_again_once_there_is_cache() {
    on_a_small_gpu(|_| {
        let (mut lender, mut borrower) =
            (python_with("--share", "kept = Tensor(6000 * MIB)"), native("--share-wait 0 --share"));
        assert_eq!(value(&mut borrower, "frame 5000"), 0);
        lender.run("del kept; time.sleep(0.1)");
        ask(&mut borrower, "frame 5000");
    });
}

#[test]
fn a_python_jobs_report_says_why_no_room_was_made() {
    on_a_small_gpu(|_| {
        let _lender = caching("", 6000);
        // The stand-in PyTorch raises without asking the driver.
        let failing = "torch.cuda._driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(5000 * MIB))\n\
                       try: Tensor(5000 * MIB)\nexcept torch.OutOfMemoryError: pass";
        let borrower = python_with("--share", &format!("kept = Tensor(MIB)\n{failing}"));
        let report = || run(&format!("oom {}", borrower.pid));
        wait_until(|| report().code == 0);
        let text = report().ok();
        assert!(text.contains("Sharing: no other job of this user shares"), "{text}");
    });
}

#[test]
fn both_sides_must_have_agreed() {
    on_a_small_gpu(|_| {
        for (of_lender, of_borrower) in [("", "--share"), ("--share", "")] {
            let (mut lender, mut borrower) = (caching(of_lender, 6000), native(of_borrower));
            assert_eq!([value(&mut borrower, "frame 5000"), times_emptied(&mut lender)], [0, 0]);
            let text = run(&format!("oom {}", borrower.pid)).ok();
            assert_eq!(
                text.contains("Sharing: no other job of this user shares"),
                of_lender.is_empty(),
                "{text}"
            );
            assert_eq!(
                text.contains("Next time: with `vramscope run --share`"),
                of_borrower.is_empty(),
                "{text}"
            );
            run("pick --min-free 5G").fails(1, &["5.9 GiB more is releasable cache", "--share"]);
            lender.kill();
            borrower.kill();
        }
    });
}

#[test]
fn a_child_inherits_it_and_gets_room_even_for_its_context() {
    on_a_small_gpu(|_| {
        let mut trainer = caching("--share", 9500);
        let code = format!(
            "import subprocess; subprocess.check_output([{:?}], input='gpu 0 frame 4000', text=True)",
            program()
        );
        assert_eq!(trainer.run(&code), "1\n1\n");
    });
}

#[test]
fn running_jobs_can_be_made_to_share() {
    on_a_small_gpu(|_| {
        let (lender, mut borrower) = (caching("", 6000), Job::start(&mut Command::new(program())));
        ask(&mut borrower, "gpu 0; threads 0");
        let command = format!("attach {} {} --share", lender.pid, borrower.pid);
        run(&command).fails(1, &["--yes"]);
        assert_eq!(sharing(&lender), Value::Null);
        assert_eq!(run(&format!("{command} --yes")).ok().matches("and shares").count(), 2);
        ask(&mut borrower, "frame 5000");
    });
}

#[test]
fn our_allocator_lends_and_borrows() {
    on_a_small_gpu(|_| {
        let library = std::path::Path::new(VRAMSCOPE).with_file_name("deps/libvramscope.so");
        let start = || {
            let mut command = vramscope("run --share --allocator --");
            Job::puppet(command.env("VRAMSCOPE_LIBRARY", &library).arg(python()), "kept = Tensor(2 * MIB)")
        };
        let mut jobs = [start(), start()];
        for turn in [0, 1, 0] {
            jobs[turn].run("Tensor(6000 * MIB); None");
        }
        assert_eq!(jobs.each_ref().map(|job| sharing(job)["rooms_made"].clone()), [1, 1]);
    });
}

#[test]
fn a_peak_is_waited_for_but_not_for_ever_and_what_cannot_fit_is_not() {
    on_a_small_gpu(|_| {
        let mut lender = python_with("--share", "peak = Tensor(6000 * MIB)");
        let mut hasty = native("--share --share-wait 0.3");
        assert_eq!(value(&mut hasty, "frame 5000"), 0);
        says(&sharing(&hasty)["refusal"]["text"], &format!("of waiting for {}", lender.pid));
        hasty.kill();

        // A wait would outlast this test.
        let mut patient = native("--share --share-wait 86400");
        assert_eq!(value(&mut patient, "frame 20000"), 0);
        says(&sharing(&patient)["refusal"]["text"], "would not fit even with the GPU to itself");
        tell(&mut patient, "frame 5000");
        until_waiting(&patient);
        lender.run("del peak");
        assert_eq!(patient.read(), 1);
    });
}

#[test]
fn of_two_that_need_each_others_memory_the_later_gives_way() {
    on_a_small_gpu(|_| {
        let mut first = python_with("--share --share-wait 600", "held = Tensor(4000 * MIB)");
        let mut second = python_with("--share --share-wait 600", "held = Tensor(4000 * MIB)");
        let request = "import ctypes; torch.cuda._driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(4000 * MIB))";
        first.tell(request);
        until_waiting(&first);
        assert_eq!(second.run(request), 2);
        says(&sharing(&second)["refusal"]["text"], &format!("gave way to {}", first.pid));
        second.kill();
        assert_eq!(first.read()["value"], 0);
    });
}

/// Each round has a lender at its peak and a borrower that waits, and then one fault at a random moment.
#[test]
fn whichever_is_killed_or_stopped_the_other_is_unharmed() {
    on_a_small_gpu(|_| {
        let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[27; 32]);
        for round in 0..12 {
            let (peak, wanted) = (random.random_range(5000..8000), random.random_range(5000..8000));
            let mut lender =
                python_with("--share", &format!("kept = Tensor(100 * MIB); peak = Tensor({peak} * MIB)"));
            let mut borrower = native("--share --share-wait 1");
            tell(&mut borrower, &format!("frame {wanted}"));
            lender.run("del peak");
            std::thread::sleep(std::time::Duration::from_micros(random.random_range(0..60_000)));
            let fault = [Signal::KILL, Signal::STOP][round % 2];
            if round % 4 < 2 {
                signal(lender.pid, fault);
                assert!([0, 1].map(Value::from).contains(&borrower.read()));
                ask(&mut borrower, "frame 2");
                assert_eq!(value(&mut borrower, "children 0"), 0);
            } else {
                signal(borrower.pid, fault);
                assert_eq!(
                    run(&format!("empty-cache {} --json --timeout 20", lender.pid)).json()["results"][0]["error"],
                    Value::Null
                );
                assert_eq!(
                    entry_when(lender.pid, |it| it["memory"]["cached"] == 0)["memory"]["live"],
                    100 * MIB
                );
                signal(borrower.pid, Signal::CONT);
                assert!(fault == Signal::KILL || [0, 1].map(Value::from).contains(&borrower.read()));
            }
            lender.kill();
            borrower.kill();
            wait_until(|| look().0["processes"] == json!([]));
        }
    });
}
