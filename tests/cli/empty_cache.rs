//! `vramscope empty-cache`.

use rustix::process::Signal;
use serde_json::json;

use crate::job::{CACHING, Job};
use crate::world::*;

fn cached(job: &mut Job) -> u64 {
    job.run("torch.cuda._sum(0, 'total_size') - torch.cuda._sum(0, 'allocated_size')").as_u64().unwrap()
}

#[test]
fn it_predicts_then_returns_and_the_driver_agrees() {
    within("two-gpus", |_| {
        let mut job = Job::attached(CACHING);
        let pid = job.pid;
        assert_eq!(
            run(&format!("empty-cache {pid} --dry-run")).ok(),
            format!("{pid} would return 300 MiB.\n")
        );
        assert_eq!(cached(&mut job), 300 * MIB);
        let expected = json!({"results": [{"pid": pid, "predicted": 300 * MIB, "predicted_exact": true,
            "returned": 300 * MIB, "driver_returned": 300 * MIB, "error": null}]});
        assert_eq!(run(&format!("empty-cache {pid} {pid} --json")).json(), expected);
        assert_eq!(cached(&mut job), 0);
    });
}

#[test]
fn a_graphs_pool_is_stuck_until_the_graph_is_deleted() {
    within("two-gpus", |_| {
        let mut job = Job::attached(
            "graph = torch.cuda.CUDAGraph(); graph.capture_begin(); Tensor(64 * MIB); graph.capture_end()",
        );
        assert!(run("empty-cache --all").ok().contains("returned 0 B (predicted 0 B)"));
        job.run("del graph");
        assert!(run("empty-cache --all").ok().contains("returned 64 MiB (predicted 64 MiB)"));
    });
}

#[test]
fn the_rust_job_returns_what_it_publishes_and_carries_on() {
    within("two-gpus", |world| {
        let (mut job, own) = Job::example(&["--device", "1"]);
        let entry = entry_when(job.pid, |entry| entry["memory"]["cached"] == own["cached"]);
        assert_eq!(
            json!([entry["source"], entry["gpu"], entry["memory"]["live"]]),
            json!(["allocator", 1, own["live"]])
        );
        let result = &run(&format!("empty-cache {} --json", job.pid)).json()["results"][0];
        assert_eq!(
            [&result["predicted"], &result["returned"], &result["driver_returned"]],
            [&own["releasable"]; 3]
        );
        job.tell("");
        assert_eq!(job.read()["live"], own["live"]);
        assert_eq!(world.events(job.pid), ["context gpu=1"]);
    });
}

#[test]
fn a_job_can_ask_for_itself() {
    within("two-gpus", |_| {
        let mut job = Job::attached(CACHING);
        says(
            &job.run(&format!(
                "subprocess.check_output([{VRAMSCOPE:?}, 'empty-cache', str(os.getpid())], text=True)"
            )),
            "returned 300 MiB",
        );
    });
}

#[test]
fn monitors_take_turns() {
    within("two-gpus", |_| {
        let job = Job::attached(CACHING);
        let ask = || {
            run(&format!("empty-cache {} --json --timeout 60", job.pid)).json()["results"][0]["returned"]
                .as_u64()
                .unwrap()
        };
        let returned: u64 = std::thread::scope(|scope| {
            [(); 6].map(|()| scope.spawn(ask)).map(|asking| asking.join().unwrap()).iter().sum()
        });
        assert_eq!(returned, 300 * MIB);
    });
}

#[test]
fn each_bad_target_gets_its_own_message() {
    within("two-gpus", |_| {
        let (plain, idle, stopped) = (Job::plain(CACHING), Job::plain(""), Job::attached(CACHING));
        signal(stopped.pid, Signal::STOP);
        wait_until(|| state(stopped.pid) == Some('T'));
        run("empty-cache 99999").fails(1, &["99999", "no such process"]);
        run(&format!("empty-cache {}", idle.pid)).fails(1, &["not a GPU process"]);
        run(&format!("empty-cache {}", plain.pid)).fails(1, &["not attached", "vramscope attach"]);
        run(&format!("empty-cache {} --timeout 9999", stopped.pid)).fails(1, &["stopped", "kill -CONT"]);
        run(&format!("--readonly empty-cache {}", stopped.pid)).fails(1, &["--readonly"]);
        for usage in [
            "empty-cache",
            "empty-cache x",
            "empty-cache 1 --all",
            "--demo empty-cache 1",
            "--interval 0",
            "--interval nan",
        ] {
            assert_eq!(run(usage).code, 2, "{usage}");
        }
    });
}

#[test]
fn one_refusal_does_not_stop_the_others() {
    within("two-gpus", |_| {
        let job = Job::attached(CACHING);
        let ran = run(&format!("empty-cache 99999 {} --json", job.pid));
        let results = &ran.json()["results"];
        assert_eq!(
            json!([ran.code, results[0]["returned"], results[1]["returned"]]),
            json!([1, null, 300 * MIB])
        );
        says(&results[0]["error"], "no such process");
    });
}

#[test]
fn a_request_that_expired_in_a_long_c_call_never_runs() {
    within("two-gpus", |_| {
        let mut job = Job::attached(CACHING);
        entry_when(job.pid, |entry| entry["memory"]["cached"] == 300 * MIB);
        // PyDLL keeps the interpreter's lock for the whole call, which lasts until the next line of input.
        job.tell("byte = ctypes.create_string_buffer(3); libc = ctypes.PyDLL(None); libc.write(1, b'0\\n', 2); libc.read(0, byte, 3)");
        job.read();
        wait_until(|| look().entry(job.pid)["stale_ms"].is_u64());
        run(&format!("empty-cache {} --timeout 0.3", job.pid)).fails(1, &["did not answer", "will not run"]);
        job.tell("");
        job.read();
        assert!(run(&format!("empty-cache {} --dry-run", job.pid)).ok().contains("300 MiB"));
    });
}

const SHARDED: &str =
    "kept = [Tensor(8 * MIB, 1), Tensor(8 * MIB, 2)]; Tensor(64 * MIB, 1); Tensor(32 * MIB, 2)
def context():
    found = ctypes.c_void_p(); torch.cuda._call('cuCtxGetCurrent', ctypes.byref(found)); return found.value";

#[test]
fn a_job_at_work_on_two_gpus_frees_on_its_own_thread_and_stays_on_its_device() {
    within("eight-gpus", |world| {
        let mut job = Job::attached(SHARDED);
        let context = job.run("context()");
        job.tell("print(0, flush=True)\nwhile not torch.cuda.emptied_on: pass");
        job.read();
        assert!(
            run(&format!("empty-cache {} --timeout 30", job.pid))
                .ok()
                .contains("returned 96 MiB (predicted 96 MiB)")
        );
        job.read();
        assert_eq!(
            job.run("torch.cuda.emptied_on == [threading.get_ident()], context()"),
            json!([true, context])
        );
        assert_eq!(world.events(job.pid), ["context gpu=1", "context gpu=2"]);
    });
}

#[test]
fn a_job_asleep_on_two_gpus_is_emptied_once_they_have_finished_their_work() {
    within("eight-gpus", |world| {
        let mut job = Job::attached(SHARDED);
        job.run("cuda = torch.cuda._driver; gate = cuda.standinHoldStream(None)");
        assert_eq!(run(&format!("empty-cache {} --timeout 1", job.pid)).code, 1);
        assert_eq!(job.run("torch.cuda.emptied_on"), json!([]));
        job.run("cuda.standinOpen(gate)");
        run(&format!("empty-cache {} --timeout 30", job.pid)).ok();
        assert_eq!(
            look().entries(job.pid).iter().map(|entry| &entry["memory"]["cached"]).collect::<Vec<_>>(),
            [0, 0]
        );
        assert_eq!(world.events(job.pid), ["context gpu=1", "context gpu=2"]);
    });
}

#[test]
fn a_job_whose_other_thread_drives_two_gpus_is_refused() {
    within("eight-gpus", |_| {
        let mut job = Job::attached(SHARDED);
        job.run("done = threading.Event(); replica = eval('lambda: done.wait()', {'__name__': 'torch.nn.modules', 'done': done})");
        job.run("threading.Thread(target=replica).start()");
        run(&format!("empty-cache {} --timeout 2", job.pid))
            .fails(1, &["several GPUs", "torch.cuda.empty_cache()"]);
        job.run("done.set()");
        assert!(run(&format!("empty-cache {}", job.pid)).ok().contains("returned 96 MiB"));
    });
}

#[test]
fn nothing_is_promised_while_the_job_and_the_driver_disagree() {
    within("two-gpus", |_| {
        let job = Job::attached(
            "Tensor(60 << 30); torch.cuda._call('cuMemFree_v2', torch.cuda._segments[0]['address'])",
        );
        let entry = entry_when(job.pid, |entry| entry["memory"]["cached"] == 60u64 << 30);
        assert_eq!(json!([entry["memory"]["releasable"], entry["memory"]["other"]]), json!([null, null]));
        says(&entry["unknown_reason"], "counters say 60.0 GiB and the driver says 518 MiB");
        run(&format!("empty-cache {}", job.pid)).fails(1, &["counters say"]);
    });
}
