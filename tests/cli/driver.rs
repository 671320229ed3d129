//! A driver that is missing, broken or odd.

use std::process::Command;

use serde_json::{Value, json};

use crate::job::{CACHING, Job};
use crate::terminal::Terminal;
use crate::world::*;

#[test]
fn with_no_driver_every_command_names_the_cause_and_exits_3() {
    within("two-gpus", |world| {
        // A file that is no library stops the loader before it can reach a real driver.
        let broken = world.write("broken/libnvidia-ml.so.1", "");
        for command in ["", "--json", "empty-cache 1", "kill 1 --yes", "record file"] {
            Ran::of(vramscope(command).env("LD_LIBRARY_PATH", broken.parent().unwrap()))
                .fails(3, &["libnvidia-ml.so.1", "--demo"]);
        }
        assert!(!world.directory.join("file").exists());
    });
}

#[test]
fn a_version_mismatch_is_named_and_the_terminal_restored() {
    within("two-gpus", |world| {
        world.add("fault call=nvmlInit_v2 result=18");
        run("--once").fails(3, &["version mismatch", "Reboot", "--demo"]);
        let mut terminal = Terminal::open("");
        assert_eq!(terminal.exits(), 3);
        terminal.shows("version mismatch");
    });
}

#[test]
fn the_monitor_never_loads_cuda() {
    within("two-gpus", |world| {
        let mut terminal = Terminal::open("");
        terminal.shows("No GPU processes");
        assert_eq!(world.events(terminal.child.id()), ["nvml-init"]);
        assert!(
            !std::fs::read_to_string(format!("/proc/{}/maps", terminal.child.id()))
                .unwrap()
                .contains("libcuda")
        );
    });
}

#[test]
fn a_gpu_that_is_lost_just_after_its_first_list_shows_no_process_and_the_others_do() {
    within("two-gpus", |world| {
        let [healthy, lost] = [0, 1].map(|gpu| Job::plain(&format!("kept = Tensor(100 * MIB, {gpu})")));
        world.add("fault call=nvmlDeviceGetTemperature gpu=1 result=15");
        let document = look();
        says(&document.0["gpus"][1]["error"], "fallen off the bus");
        assert_eq!(document.entry(healthy.pid)["alive"], true);
        assert!(!document.0["processes"].as_array().unwrap().iter().any(|entry| entry["pid"] == lost.pid));
    });
}

#[test]
fn a_hung_driver_leaves_the_screen_working_and_shows_the_datas_age() {
    within("two-gpus", |world| {
        let hang = "fault call=nvmlDeviceGetMemoryInfo_v2 gpu=1 result=hang";
        let mut terminal = Terminal::open("--interval 0.05");
        terminal.shows("No GPU processes");
        let threads = |pid: u32| std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().count();
        let before = threads(terminal.child.id());
        world.add(hang);
        let _job = Job::plain("kept = Tensor(100 * MIB)");
        terminal.wait(|text| text.contains("has not answered for") && text.contains("618M"));
        terminal.press("?");
        terminal.shows("used = live");
        assert!(threads(terminal.child.id()) <= before + 2);
        says(&look().0["gpus"][1]["error"], "has not answered");

        terminal.press(" ");
        world.remove(hang);
        terminal.wait(|text| !text.contains("has not answered for") && !text.contains("used = live"));
        world.add("fault call=* result=hang");
        terminal.shows("has not answered for");
        terminal.press("q");
        assert_eq!(terminal.exits(), 0);
    });
}

#[test]
fn a_gpu_lost_from_the_start_costs_only_its_own_row() {
    within("eight-gpus", |world| {
        world.add("fault call=* gpu=2 result=15");
        let document = look();
        for (index, gpu) in document.0["gpus"].as_array().unwrap().iter().enumerate() {
            assert_eq!(
                (gpu["error"].is_string(), gpu["memory"]["total"].is_null()),
                (index == 2, index == 2)
            );
        }
        assert_eq!(document.finding("gpu_error")["gpus"], json!([2]));
        assert!(run("--once").ok().contains("the GPU is lost"));
    });
}

#[test]
fn a_gpu_lost_mid_run_says_so_while_the_others_keep_updating() {
    within("eight-gpus", |world| {
        let mut stream = Job::start(&mut vramscope("--json --interval 0.02"));
        assert!(stream.read()["gpus"][2]["error"].is_null());
        world.add("fault call=* gpu=2 result=15\nprocess gpu=3 pid=4000000 used=4096");
        let document = Document(wait_for(|| {
            Some(stream.read()).filter(|read| {
                read["gpus"][3]["memory"]["used"] == 4096 && read["gpus"][2]["error"].is_string()
            })
        }));
        says(&document.0["gpus"][2]["uuid"], "0002");
        assert_eq!(document.finding("gpu_error")["gpus"], json!([2]));
    });
}

#[test]
fn an_unsupported_query_or_a_missing_symbol_costs_that_field_alone() {
    within("two-gpus", |world| {
        let whole = look().0["gpus"][0].take();
        let without = |field: &str| {
            let mut gpu = whole.clone();
            assert!(!gpu[field].take().is_null());
            gpu
        };
        for (call, field) in [
            ("nvmlDeviceGetTemperature", "temperature"),
            ("nvmlDeviceGetPowerUsage", "power_mw"),
            ("nvmlDeviceGetEnforcedPowerLimit", "power_limit_mw"),
            ("nvmlDeviceGetUtilizationRates", "utilization"),
            ("nvmlDeviceGetName", "name"),
            ("nvmlDeviceGetUUID", "uuid"),
        ] {
            let fault = format!("fault call={call} result=3");
            world.add(&fault);
            assert_eq!(look().0["gpus"][0], without(field));
            run("--once").ok();
            world.remove(&fault);
        }
        let job = Job::plain("kept = Tensor(100 * MIB)");
        let older = crate::standins::libraries(&[
            "nvmlDeviceGetPowerUsage",
            "nvmlDeviceGetComputeRunningProcesses_v3",
        ]);
        let document = Document(Ran::of(vramscope("--json").env("LD_LIBRARY_PATH", older)).json());
        assert!(document.0["gpus"][0]["power_mw"].is_null() && document.0["gpus"][0]["temperature"] == 43);
        assert_eq!(document.entry(job.pid)["memory"]["used"], CONTEXT + 100 * MIB);
    });
}

#[test]
fn a_missing_memory_query_is_not_taken_for_unified_memory() {
    within("two-gpus", |_| {
        let older = crate::standins::libraries(&["nvmlDeviceGetMemoryInfo_v2", "nvmlDeviceGetMemoryInfo"]);
        let gpu = Ran::of(vramscope("--json").env("LD_LIBRARY_PATH", older)).json()["gpus"][0].take();
        assert_eq!(json!([gpu["memory"]["used"], gpu["unified"], gpu["error"]]), json!([null, false, null]));
    });
}

#[test]
fn memory_that_the_driver_cannot_tell_is_unknown_and_the_jobs_own_figures_stay() {
    within("two-gpus", |world| {
        let job = Job::attached(CACHING);
        // The stand-in lists whatever is in its ledger, with a figure.
        std::fs::remove_dir_all("ledger").unwrap();
        world.add(&format!("process gpu=0 pid={} used={}", job.pid, u64::MAX));
        let memory = entry_when(job.pid, |entry| entry["memory"]["cached"] == 300 * MIB)["memory"].take();
        assert_eq!(json!([memory["used"], memory["other"], memory["live"]]), json!([null, null, 100 * MIB]));
        assert_eq!(look().0["gpus"][0]["memory"]["used"], 0);
        assert!(!run("--once").ok().contains("TiB"));
    });
}

#[test]
fn one_shot_commands_end_although_a_call_never_returns() {
    within("two-gpus", |world| {
        let all = |commands: [&'static str; 4]| {
            std::thread::scope(|scope| {
                commands.map(|words| scope.spawn(|| run(words))).map(|ran| ran.join().unwrap())
            })
        };
        world.add("fault call=nvmlDeviceGetMemoryInfo_v2 gpu=0 result=hang");
        let [once, json, doctor, pick] = all(["--once", "--json", "doctor", "pick"]);
        assert!(once.ok().contains("has not answered") && pick.ok().ends_with("0001\n"));
        assert_eq!((doctor.code, &json.json()["gpus"][1]["error"]), (1, &Value::Null));

        world.add("fault call=nvmlInit_v2 result=hang");
        all(["--once", "--json", "doctor", "pick"]).iter().for_each(|ran| ran.fails(3, &["did not answer"]));
    });
}

#[test]
fn the_screen_paints_before_the_driver_has_started_and_starts_it_once() {
    within("two-gpus", |world| {
        let slow = "fault call=nvmlInit_v2 result=hang";
        world.add(slow);
        let mut terminal = Terminal::open("--interval 0.02");
        terminal.shows("Waiting for the NVIDIA driver");
        world.remove(slow);
        terminal.shows("No GPU processes");
        let _job = Job::plain("kept = Tensor(100 * MIB)");
        terminal.shows("618M");
        assert_eq!(world.events(terminal.child.id()), ["nvml-init"]);
    });
}

#[test]
fn mig_gives_a_row_for_each_instance_and_no_word_of_idleness() {
    within("mig", |world| {
        let process = Job::holding(0, &mut Command::new("cat"));
        let pid = process.pid;
        world.add(&format!("process gpu=0 mig=1 pid={pid} used={}", 4096 * MIB));
        let document = look();
        let gpu = &document.0["gpus"][0];
        assert_eq!(json!([gpu["error"], gpu["utilization"], gpu["unified"]]), json!([null, null, false]));
        assert_eq!(json!([gpu["mig"][0]["memory"]["used"], gpu["memory"]["used"]]), json!([0, 4096 * MIB]));
        assert_eq!(document.entry(pid)["mig_uuid"], gpu["mig"][1]["uuid"]);
        let table = run("--once").ok();
        assert!(table.contains("3g.40gb") && table.contains("1g.10gb"), "{table}");

        // The same sample, every ten seconds for an hour.
        run("record one --count 1").ok();
        let recorded = std::fs::read_to_string("one").unwrap();
        let (header, sample) = recorded.split_once('\n').unwrap();
        let mut sample: Value = serde_json::from_str(sample).unwrap();
        let lines = (0..360).map(|step| {
            sample["uptime_ms"] = json!(step * 10_000);
            format!("{sample}\n")
        });
        world.write("hour", &format!("{header}\n{}", lines.collect::<String>()));
        assert_eq!(run("replay hour --json").json()["findings"], json!([]));
    });
}

#[test]
fn an_mps_client_and_a_process_in_two_lists_each_count_once() {
    within("two-gpus", |world| {
        let [client, both] = [(); 2].map(|()| Job::holding(0, &mut Command::new("cat")));
        for (process, list) in [(&client, "mps"), (&both, "compute"), (&both, "graphics")] {
            world.add(&format!("process gpu=0 pid={} used={MIB} list={list}", process.pid));
        }
        let document = look();
        assert!([client, both].iter().all(|process| document.entry(process.pid)["memory"]["used"] == MIB));
    });
}

#[test]
fn unified_memory_is_labelled_and_is_the_sum_of_its_processes() {
    within("unified", |_| {
        let _jobs = [(); 2].map(|()| Job::plain("kept = Tensor(506 * MIB)"));
        let document = look().0;
        let memory = json!({"total": null, "used": 2048 * MIB, "free": null, "unattributed": null});
        assert_eq!((&document["gpus"][0]["memory"], &document["findings"]), (&memory, &json!([])));
        assert!(run("--once").ok().contains("2.0 GiB unified"));
    });
}

#[test]
fn a_list_that_grows_after_it_was_counted_is_fetched_again() {
    within("two-gpus", |world| {
        let job = Job::plain("kept = Tensor(100 * MIB)");
        world.add("fault call=nvmlDeviceGetComputeRunningProcesses_v3 gpu=0 result=grow");
        let document = look();
        assert_eq!(document.entry(job.pid)["memory"]["used"], CONTEXT + 100 * MIB);
        assert!(document.0["gpus"][0]["error"].is_null());
    });
}

#[test]
fn process_records_of_either_size_give_the_right_rows() {
    within("h100", |world| {
        let lists = ["Compute", "Graphics", "MPSCompute"];
        let newest = lists.map(|list| format!("nvmlDeviceGet{list}RunningProcesses_v3"));
        let without_v3 = crate::standins::libraries(&newest.each_ref().map(String::as_str));
        let mut expected = Vec::new();
        // Sizes of 0 and 4 GiB look like instance ids to a reader that is out of step. The last
        // lists outgrow the first buffer.
        for length in [1, 2, 3, 100] {
            for at in expected.len() as u64 / 3..length {
                for (place, list) in (0..).zip(["compute", "graphics", "mps"]) {
                    let (pid, used) =
                        (90_000 + 3 * at + place, [4096 * MIB, 0, MIB][((at + place) % 3) as usize]);
                    world.add(&format!("process gpu=0 pid={pid} used={used} list={list}"));
                    expected.push(json!([pid, used]));
                }
            }
            for driver in ["driver record=32", "driver record=32 scratch=1", "driver scratch=1"] {
                world.add(driver);
                let mut older = vramscope("--json");
                older.env("LD_LIBRARY_PATH", &without_v3);
                for document in [look().0, Ran::of(&mut older).json()] {
                    let rows = document["processes"].as_array().unwrap().iter();
                    let rows: Vec<_> = rows.map(|row| json!([row["pid"], row["memory"]["used"]])).collect();
                    assert_eq!(rows, expected, "{driver}");
                }
                let apps = run("--query-compute-apps=pid --format=noheader").ok();
                assert_eq!(apps.lines().filter(|pid| pid.starts_with("90")).count() as u64, 2 * length);
                world.remove(driver);
            }
        }
    });
}

#[test]
fn driver_470_gives_its_figures_through_the_older_calls() {
    within("h100", |world| {
        world.add("driver version=470.256.02\ngpu uuid=GPU-abc\nmig gpu=1 uuid=MIG-abc total=5536481280");
        world.add(&format!("process gpu=0 pid=99999 used={} list=graphics", 100 * MIB));
        let older = crate::standins::libraries(&[
            "nvmlDeviceGetMemoryInfo_v2",
            "nvmlDeviceGetComputeRunningProcesses_v3",
            "nvmlDeviceGetGraphicsRunningProcesses_v3",
            "nvmlDeviceGetMPSComputeRunningProcesses_v3",
        ]);
        let run = |words| Ran::of(vramscope(words).env("LD_LIBRARY_PATH", &older));
        let document = Document(run("--json").json());
        assert_eq!(document.0["gpus"][0]["memory"]["total"], 81_079 * MIB);
        assert_eq!(document.0["gpus"][1]["mig"][0]["memory"]["total"], 4_800 * MIB);
        assert_eq!(document.entry(99_999)["memory"]["used"], 100 * MIB);
        let query = "-i 0 --query-gpu=memory.used,memory.reserved --format=noheader";
        assert_eq!(run(query).ok(), "109 MiB, [N/A]\n");
        assert!(run("smi").ok().contains("0MiB /  4800MiB"));
        assert_eq!(run("pick --min-free 70G").ok(), "GPU-11111111-2222-3333-4444-555555555555\n");
    });
}

#[test]
fn uncorrected_ecc_errors_show_in_a_live_table_and_to_doctor() {
    within("h100", |world| {
        world.add("gpu uuid=GPU-abc ecc_uncorrected=2");
        for command in ["--once", "doctor"] {
            assert_eq!(run(command).ok().matches("2 uncorrected ECC").count(), 1, "{command}");
        }
    });
}

#[test]
fn every_throttle_bit_is_kept_known_or_not() {
    within("h100", |world| {
        world.add("gpu uuid=GPU-abc throttle=0x10000000e01");
        let reasons = ["the board's limit", "the reliability limit", "an unknown reason (0x10000000800)"];
        assert_eq!(look().0["gpus"][1]["throttled_by"], json!(reasons));
        let table = run("--once").ok();
        assert!(reasons.iter().all(|reason| table.contains(reason)), "{table}");
        let masks =
            "-i 1 --query-gpu=clocks_event_reasons.active,clocks_event_reasons.supported --format=noheader";
        assert_eq!(run(masks).ok(), "0x0000010000000E01, 0x0000010000000E01\n");
    });
}
