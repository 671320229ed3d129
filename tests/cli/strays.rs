//! Stray contexts, which take more than one GPU.

use serde_json::json;

use crate::job::Job;
use crate::world::*;

#[test]
fn seven_of_eight_ranks_on_gpu_0_are_one_finding_even_without_figures() {
    within("eight-gpus", |_| {
        let ranks: Vec<Job> = (0..8)
            .map(|rank| Job::plain(&format!("torch.cuda.set_device(0); kept = Tensor(20 << 30, {rank})")))
            .collect();
        let document = look();
        let finding = document.finding("stray_context");
        let pids: Vec<u32> = ranks[1..].iter().map(|rank| rank.pid).collect();
        let expected = json!([pids, [0], 7 * CONTEXT, "problem"]);
        assert_eq!(json!(["pids", "gpus", "bytes", "severity"].map(|name| &finding[name])), expected);
        assert!(!finding["advice"].to_string().contains("kill"));
    });
}

#[test]
fn q5_a_context_where_nothing_was_ever_allocated_points_to_set_device() {
    within("two-gpus", |_| {
        let job = Job::attached("torch.cuda.set_device(0); kept = Tensor(64 * MIB, 1)");
        let finding = finding_of("stray_context");
        assert_eq!(
            json!([finding["pids"], finding["gpus"], finding["bytes"]]),
            json!([[job.pid], [0], CONTEXT])
        );
        says(&finding["advice"], "set_device");
        assert!(run("--once").ok().contains("stray ctx"));
    });
}

#[test]
fn a_context_that_tensors_passed_through_points_to_torch_load() {
    within("two-gpus", |_| {
        let _job = Job::attached("Tensor(64 * MIB, 0); kept = Tensor(64 * MIB, 1)");
        says(&finding_of("stray_context")["advice"], "map_location");
    });
}

#[test]
fn the_line_that_made_a_context_is_named_whichever_thread_ran_it() {
    within("two-gpus", |world| {
        // The stand-in PyTorch is in no site-packages, so the driver is called as a C extension would call it.
        let source = "import ctypes\n\ndef query(cuda):\n    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)\n";
        let file = world.write("careless.py", source);
        for call in [
            "query(cuda)",
            "pool = concurrent.futures.ThreadPoolExecutor(); pool.submit(query, cuda).result()",
        ] {
            let mut job = Job::attached("kept = Tensor(64 * MIB, 1); cuda = torch.cuda._driver");
            job.run(&format!(
                "import concurrent.futures; sys.path.append(os.getcwd()); from careless import query; {call}"
            ));
            let finding = finding_of("stray_context");
            let call = source.lines().last().unwrap().trim();
            assert_eq!(
                finding["made_at"],
                json!([{"pid": job.pid, "file": file, "line": 4, "call": call, "sure": true}])
            );
            says(&finding["evidence"], &format!("It was made at {}:4: `{call}`.", file.display()));
            job.kill();
        }
    });
}
