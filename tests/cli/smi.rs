//! nvidia-smi's interface.

mod handover;
mod reports;

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use crate::job::{CACHING, Job};
use crate::world::*;

/// A process with this name, which the driver lists as the rest of the scenario line says.
fn listed(world: &World, name: &str, line: &str) -> Job {
    let mut job = Job::start(Command::new("sh").arg0(name).args(["-c", "echo 0; read line"]));
    job.read();
    world.add(&format!("process pid={} {line}", job.pid));
    job
}

/// Keeps the shape of the times in a text, and drops their value.
fn timeless(text: &str) -> String {
    let word = |word: &str| match word.matches([':', '/']).count() {
        2 if word.starts_with(char::is_numeric) && !word.starts_with("00000000") => {
            word.replace(char::is_numeric, "0")
        }
        _ => word.into(),
    };
    let line = |line: &str| match line.find(':') {
        Some(colon) if line.starts_with("Timestamp") => format!("{} {}", &line[..colon], line.len()),
        Some(13) if line.ends_with("       ") => line.len().to_string(),
        _ => line.split(' ').map(word).collect::<Vec<_>>().join(" "),
    };
    text.split('\n').map(line).collect::<Vec<_>>().join("\n")
}

/// Drops the values that move between two captures, and the two that only the driver's private interface has.
fn steady(text: &str) -> String {
    let moving = ["Power Draw", "power_draw>", "x Throughput", "x_util>"];
    let private =
        ["GPU Part Number", "<gpu_part_number>", "Sparse Operation Mode", "<sparse_operation_mode>"];
    let line = |line: &str| match line {
        _ if line.contains("<timestamp>") => line.len().to_string(),
        _ if moving.iter().any(|label| line.contains(label)) => line.replace(char::is_numeric, ""),
        _ if private.iter().any(|label| line.contains(label)) => {
            line[..line.find([':', '>']).unwrap()].into()
        }
        _ => line.into(),
    };
    timeless(&text.split('\n').map(line).collect::<Vec<_>>().join("\n"))
}

/// Runs a line through a link in the world's directory, with only these directories on PATH.
fn linked(path: &str, arguments: &str) -> Ran {
    Ran::of(&mut link(path, arguments))
}

fn link(path: &str, arguments: &str) -> Command {
    if !std::fs::exists("nvidia-smi").unwrap() {
        std::os::unix::fs::symlink(VRAMSCOPE, "nvidia-smi").unwrap();
    }
    let here = std::env::current_dir().unwrap();
    let mut command = Command::new(here.join("nvidia-smi"));
    command.env("PATH", std::env::join_paths(path.split(':').map(|name| here.join(name))).unwrap());
    command.args(arguments.split_whitespace());
    command
}

/// Hides the machine's own PCIe tree and network cards.
fn hide_sysfs() {
    Ran::of(Command::new("mount").args(["-t", "tmpfs", "sys", "/sys"])).ok();
}

#[track_caller]
fn has(text: &str, lines: &[&str]) {
    for line in lines {
        assert!(text.contains(line), "{line:?} is not in\n{text}");
    }
}

#[test]
fn a_link_repeats_what_nvidia_smi_said_on_an_h100() {
    within("h100", |world| {
        std::fs::write("/proc/sys/kernel/ns_last_pid", "675").unwrap();
        let job = listed(world, "/home/user/.venv/bin/python3", &format!("gpu=0 used={}", 4_822 * MIB));
        assert_eq!(job.pid, 676);
        hide_sysfs();
        for case in include_str!("../data/nvidia-smi.txt").split("$ nvidia-smi").skip(1) {
            let (arguments, said) = case.trim_end().split_once('\n').unwrap();
            let ran = linked(".", arguments);
            let (ours, said) = (steady(&format!("{}[exit {}]", ran.out, ran.code)), steady(said));
            ours.split('\n')
                .zip(said.split('\n'))
                .for_each(|(ours, said)| assert_eq!(ours, said, "{arguments}"));
            assert_eq!(ours, said, "{arguments}");
        }
        world.add("process gpu=0 pid=99999 used=1048576");
        has(&run("--query-compute-apps=pid,name --format=csv").ok(), &["\n99999, [Not Found]\n"]);
        assert!(!run("smi").ok().contains("99999"));
    });
}

#[test]
fn the_log_and_pmon_keep_their_columns() {
    within("h100", |world| {
        let job = listed(world, "/bin/python3", &format!("gpu=0 sm=7 used={}", 4_822 * MIB));
        let log = run("-q -d PIDS,UTILIZATION,TEMPERATURE,POWER").ok();
        let lines = [
            "GPU 00000000:00:06.0\n    Utilization\n",
            "        Duration                                       : 2.00 sec\n",
            "        GPU Shutdown T.Limit Temp                      : -8 C\n",
            "        Avg                                            : 110.25 W\n",
            "Readings \n        Average Power Draw                             : 41.69 W\n",
            "            Used GPU Memory               : 4822 MiB\n\n",
        ];
        has(&log, &lines);
        let expected = format!(
            "# gpu         pid   type     sm    mem    enc    dec    jpg    ofa     fb   ccpm    command \n\
             # Idx           #    C/G      %      %      %      %      %      %     MB     MB    name \n    \
             0 {:>10}     C      7      0      -      -      -      -   4822      0    python3        \n",
            job.pid
        );
        assert_eq!(run("pmon -c 1 -s um").ok(), expected);
    });
}

#[test]
fn gpus_are_chosen_by_any_name() {
    within("two-gpus", |world| {
        world.add("gpu uuid=GPU-abc serial=777");
        for (ids, indices) in [("GPU-abc", "2\n"), ("777,0", "2\n0\n"), ("0000:00:07.0,0:8", "1\n2\n")] {
            assert_eq!(run(&format!("-i {ids} --query-gpu=index --format=noheader")).ok(), indices);
        }
        assert_eq!(run("-L -i 0,GPU-none").code, 6);
    });
}

#[test]
fn the_table_says_that_unified_memory_is_not_supported() {
    within("unified", |_| {
        has(&run("smi").ok(), &["| Not Supported          |"]);
        has(&run("--query-gpu=memory.used").ok(), &["\n[N/A]\n"]);
    });
}

#[test]
fn the_table_shows_graphics_and_mig_and_names_stay_plain() {
    within("mig", |world| {
        world.add("gpu uuid=GPU-abc name=NVIDIA_GeForce_RTX_4060_Laptop_GPU fan=30 ecc=0");
        let _inside = listed(world, "/a/very/long/path/to/an/environment/日本/python", "gpu=0 mig=1 used=0");
        let _drawing = listed(world, "X\x1b[2J\n", "gpu=1 list=graphics used=4194304");
        let table = run("smi").ok();
        has(&table, &["RTX 4060 ...    On ", "| 30%", "|  0    2   0   1  |", "|    0    2    0   "]);
        has(&table, &["G   X\\u{1b}[2J\\n ", "C   ...", "/日本/python "]);
        let width = |line: &str| line.replace("日本", "1234").len();
        assert!(table.lines().skip(1).all(|line| line.is_empty() || width(line) == 91), "{table}");
        has(&run("-L").ok(), &["\n  MIG 1g.10gb     Device  1: (UUID: MIG-"]);
        has(&run("--query-gpu=memory.used").ok(), &["\n[Insufficient Permissions]\n4 MiB\n"]);
    });
}

#[test]
fn a_desktops_rows_keep_their_columns() {
    within("h100", |world| {
        world.add("gpu uuid=GPU-a name=NVIDIA_GeForce_RTX_4070_Ti_SUPER fan=0 persistence=0 display=1");
        let both = listed(world, "/usr/bin/a-compositor-of-windows", "gpu=1 used=26214400");
        world.add(&format!("process gpu=1 pid={} list=graphics used=26214400", both.pid));
        let rows = [
            "|   1  NVIDIA GeForce RTX 4070 ...    Off |   00000000:00:07.0  On |",
            "\n|  0%   43C    P0            125W /  700W |",
            &format!(
                "|    1   N/A  N/A{:>16}    C+G   /usr/bin/a-compositor-of-windows         25MiB |",
                both.pid
            ),
        ];
        has(&run("smi").ok(), &rows);
        has(
            &run("pmon -c 1").ok(),
            &["   C+G      -      -      -      -      -      -    a-compositor-of\n"],
        );
    });
}

#[test]
fn the_split_is_exact_or_unknown() {
    within("two-gpus", |world| {
        let _job = Job::attached(CACHING);
        let query = |of| run(&format!("--query-{of}=live_memory,releasable_memory --format=noheader")).ok();
        wait_until(|| query("gpu") == "100 MiB, 300 MiB\n0 MiB, 0 MiB\n");
        let _other = listed(world, "other", "gpu=0 used=4194304");
        assert_eq!(query("gpu"), "[N/A], [N/A]\n0 MiB, 0 MiB\n");
        has(&query("compute-apps"), &["100 MiB, 300 MiB\n", "[N/A], [N/A]\n"]);
    });
}

#[test]
fn a_bound_is_marked_with_or_without_units() {
    within("h100", |_| {
        let _job = Job::plain(
            "c10 = ctypes.CDLL('libc10_cuda.so'); c10.c10_init(1); kept = Tensor(400 * MIB)\n\
             c10.c10_set(0, ctypes.c_int64(100 * MIB), ctypes.c_int64(300 * MIB))",
        );
        let fields = "cached_memory,releasable_memory --format=noheader";
        assert_eq!(run(&format!("--query-compute-apps={fields}")).ok(), "300 MiB, <=300 MiB\n");
        assert_eq!(run(&format!("--query-gpu={fields},nounits")).ok(), "300, <=300\n");
    });
}

#[test]
fn settings_and_what_we_lack_are_refused_and_our_own_flags_stay_ours() {
    within("two-gpus", |_| {
        for arguments in ["-pm 1", "-i 0 -pl 200", "smi -p 0", "--gpu-reset"] {
            Ran::of(vramscope(arguments).env("PATH", "")).fails(3, &["never", "real nvidia-smi"]);
        }
        for arguments in ["topo -p2p r", "mig -lgi", "-B", "-q -x --dtd", "dmon --gpm-metrics 2", "nvlink -c"]
        {
            linked(".", arguments).fails(3, &["not supported here", "no real nvidia-smi"]);
        }
        assert!(run("--version").ok().starts_with("vramscope "));
        assert_eq!(run("run echo -L").ok(), "-L\n");
    });
}

#[test]
fn only_the_needed_calls_are_made_and_a_hung_one_is_given_up() {
    within("two-gpus", |world| {
        world.add("fault call=nvmlDeviceGetName result=hang");
        run("--query-gpu=memory.used").ok();
        run("-L").fails(255, &["did not answer"]);
        world.add("fault call=nvmlInit_v2 result=9");
        run("smi").fails(9, &["no usable driver"]);
    });
}

#[test]
fn a_loop_outlasts_a_lost_gpu_when_its_first_round_is_empty() {
    within("two-gpus", |world| {
        world.add("fault call=* gpu=0 result=15");
        let query = "--query-compute-apps=used_memory --format=noheader";
        let mut looping = Job::start(&mut vramscope(&format!("{query},nounits -lms 10")));
        wait_until(|| !world.events(looping.pid).is_empty());
        run(query).fails(15, &["GPU 0"]);
        world.add(&format!("process gpu=1 pid=99999 used={}", 4 * MIB));
        assert_eq!(looping.read(), 4);
    });
}

#[test]
fn a_loop_has_one_header_and_ends_quietly() {
    within("h100", |_| {
        let mut looping = vramscope("--query-gpu=index -lms 10");
        let mut child = looping.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines().take(3);
        assert_eq!(lines.map(Result::unwrap).collect::<Vec<_>>(), ["index", "0", "0"]);
        let ended = child.wait_with_output().unwrap();
        assert!(ended.status.success() && ended.stderr.is_empty(), "{ended:?}");

        let mut child = vramscope("--query-gpu=index -l -f log").spawn().unwrap();
        wait_until(|| std::fs::read_to_string("log").is_ok_and(|log| log.starts_with("index\n0\n")));
        signal(child.id(), rustix::process::Signal::INT);
        assert!(child.wait().unwrap().success());
    });
}
