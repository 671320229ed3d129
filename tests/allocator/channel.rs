//! What the monitor sees and gets, with no help from the job's code.

use std::os::fd::AsRawFd;

use serde_json::json;

use crate::monitor::{EMPTY_CACHE, Monitor, PATIENT, PREDICT};
use crate::standin::*;

#[test]
fn a_job_on_gpu_1_returns_what_was_predicted_and_gets_no_context_on_gpu_0() {
    with_gpus(|| {
        let (allocator, stream) = job(1);
        let _live = bytes(&allocator, &stream, 2 * MIB);
        let mut visited = bytes(&allocator, &stream, 30 * MIB);
        stream.context().new_stream().unwrap().memset_zeros(&mut visited).unwrap();
        drop((visited, bytes(&allocator, &stream, 40 * MIB)));

        let (spare, stuck) = (70 * MIB, paged_or(0, 18 * MIB));
        let mut monitor = Monitor::find().unwrap();
        assert_eq!(monitor.ask(PREDICT), json!({"predicted": spare}));
        assert_eq!(monitor.pools(), [(0x22, [2 * MIB, spare + stuck, spare])]);
        assert_eq!(monitor.ask(EMPTY_CACHE), json!({"predicted": spare, "returned": spare}));
        assert_eq!(monitor.pools(), [(0x22, [2 * MIB, stuck, 0])]);
        assert_eq!(held(1), 2 * MIB + stuck);
        assert_eq!(events(), ["context gpu=1"]);
    });
}

#[test]
fn an_unused_allocator_answers_and_creates_no_context() {
    with_gpus(|| {
        let _allocator = vramscope::allocator::Allocator::new().unwrap();
        assert_eq!(Monitor::find().unwrap().ask(EMPTY_CACHE), json!({"predicted": 0, "returned": 0}));
        assert!(events().is_empty());
    });
}

#[test]
fn the_job_allocates_while_a_slow_free_is_in_progress() {
    with_gpus(|| {
        let (allocator, stream) = job(0);
        let _live = bytes(&allocator, &stream, 1);
        drop(bytes(&allocator, &stream, 30 * MIB));
        let (mut monitor, gate) = (Monitor::find().unwrap(), Gate::on_frees());
        monitor.send(EMPTY_CACHE, PATIENT);
        eventually("the free", || (frees_begun() > 0).then_some(()));

        let job = std::thread::spawn(move || [1, 50 * MIB].map(|size| bytes(&allocator, &stream, size)));
        eventually("a hit and a miss", || job.is_finished().then_some(()));
        drop(gate);
        assert_eq!(monitor.outcome()["returned"], 30 * MIB);
        job.join().unwrap();
    });
}

#[test]
fn dropping_the_allocator_spares_files_that_took_its_descriptors() {
    with_paging(|| {
        // SAFETY: this only asks about a number.
        let is_open = |number: &i32| unsafe { libc::fcntl(*number, libc::F_GETFD) } >= 0;
        let file = tempfile::tempfile().unwrap();
        let free: Vec<i32> = (0..64).filter(|number| !is_open(number)).collect();
        let allocator = vramscope::allocator::Allocator::new().unwrap();
        let taken: Vec<i32> = free.into_iter().filter(is_open).collect();
        assert_eq!(taken.len(), 3);
        for &number in &taken {
            // SAFETY: the allocator must cope with losing its descriptors, and nothing else has these.
            assert_eq!(unsafe { libc::dup2(file.as_raw_fd(), number) }, number);
        }
        drop(allocator);
        assert!(taken.iter().all(is_open));
        assert_eq!(file.metadata().unwrap().len(), 0);
    });
}
