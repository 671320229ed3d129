//! nvidia-smi's interface.

use std::fs::Permissions;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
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

/// A script under nvidia-smi's name in this directory.
fn script(world: &World, directory: &str, body: &str) {
    let path = world.write(&format!("{directory}/nvidia-smi"), &format!("#!/bin/sh\n{body}\n"));
    std::fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
}

/// Hides the machine's own PCIe tree and network cards.
fn hide_sysfs() {
    Ran::of(Command::new("mount").args(["-t", "tmpfs", "sys", "/sys"])).ok();
}

/// What Python's parser finds at a path of the XML, with a line for each element.
fn in_xml(document: &str, path: &str) -> String {
    std::fs::write("log.xml", document).unwrap();
    let script = "import sys, xml.etree.ElementTree as tree\n\
                  for found in tree.parse('log.xml').findall(sys.argv[1]): print(found.text)";
    Ran::of(Command::new(python()).args(["-IS", "-Xutf8", "-c", script, path])).ok()
}

/// The log with one space before each colon, to keep what tests expect of it short.
fn squeezed(log: &str) -> String {
    let line = |line: &str| match line.split_once(": ") {
        Some((label, value)) => format!("{}: {value}\n", label.trim()),
        None => format!("{}\n", line.trim()),
    };
    log.lines().map(line).collect()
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

#[test]
fn a_line_that_only_reads_is_handed_to_the_real_program() {
    within("two-gpus", |world| {
        script(world, "real", r#"echo "real $*"; exit 7"#);
        script(world, "earlier", "echo earlier");
        let lines =
            ["topo -p2p r", "mig -lgi -i 0", "-B", "--query-gpu=kmd_version --format=csv", "-q -d NEWER"];
        for arguments in lines {
            let ran = linked("earlier:.:real", &format!("--no-peek {arguments}"));
            assert_eq!((ran.code, ran.out), (7, format!("real {arguments}\n")));
        }
        assert_eq!(linked("earlier:.", "-B").ok(), "earlier\n");
        has(&linked(".:real", "-q -u").ok(), &["Attached Units"]);
        has(&linked(".:real", "--query-gpu=live_memory,bogus").out, &["\"bogus\" is not a valid"]);
        world.add("driver units=1");
        assert_eq!(linked(".:real", "-q -u").out, "real -q -u\n");
    });
}

#[test]
fn a_line_that_may_write_is_never_handed_over() {
    within("two-gpus", |world| {
        script(world, "real", ": >ran");
        let lines = "-pm 1,-B -pl 200,--dtd --gpu-reset,-B -i -r,-t 1,mig -cgi 9 -C,mig -lgi -dgi,nvlink -re,\
                     nvlink -s -r 0,drain -p 0:6.0 -m 1,vgpu -i 0 set-scheduler-state,daemon,clocks -som 1,\
                     -B --newer-flag,newer-command,compute-policy --set-timeslice=1";
        for arguments in lines.split(',') {
            linked(".:real", arguments).fails(3, &["a GPU's settings", "/real/nvidia-smi"]);
        }
        assert!(!std::fs::exists("ran").unwrap());
    });
}

#[test]
fn a_line_is_never_handed_to_ourselves() {
    within("two-gpus", |world| {
        script(world, "wrapper", &format!(r#"exec {VRAMSCOPE} smi "$@""#));
        script(world, "real", "echo real");
        for directory in ["link", "copy"] {
            std::fs::create_dir(directory).unwrap();
        }
        std::os::unix::fs::symlink(VRAMSCOPE, "link/nvidia-smi").unwrap();
        std::fs::copy(VRAMSCOPE, "copy/nvidia-smi").unwrap();
        linked(".:link:wrapper:copy:.", "-B").fails(3, &["no real nvidia-smi"]);
        assert_eq!(linked(".:link:wrapper:copy:real", "-B").ok(), "real\n");
    });
}

/// Runs each line that public programs use. A loop is ended as its users end it, once it has printed.
fn every_client_line_runs(gpus: usize) {
    for line in include_str!("../data/nvidia-smi-lines.txt").lines().filter(|line| !line.starts_with('#')) {
        let mut command = link(".", line.strip_prefix("nvidia-smi").unwrap());
        if line.contains(" -l ") || line.contains(" -lms ") {
            let mut child = command.stdout(std::fs::File::create("loop").unwrap()).spawn().unwrap();
            wait_until(|| std::fs::read_to_string("loop").unwrap().lines().count() >= gpus);
            signal(child.id(), rustix::process::Signal::INT);
            assert!(child.wait().unwrap().success(), "{line}");
            continue;
        }
        let ran = Ran::of(&mut command);
        assert!(ran.code == 0 && ran.err.is_empty(), "{line}: {ran:?}");
        if line.contains("--query-gpu=") && line.contains("noheader") {
            let is_chosen = line.contains("-i 0") || line.contains("--id=0");
            assert_eq!(ran.out.lines().count(), if is_chosen { 1 } else { gpus }, "{line}");
        }
    }
    let document = linked(".", "-q -x").ok();
    assert_eq!(in_xml(&document, "attached_gpus"), format!("{gpus}\n"));
    assert_eq!(in_xml(&document, "gpu/uuid").lines().count(), gpus);
    assert_eq!(in_xml(&linked(".", "--query -u -x").ok(), "cuda_version"), "13.0\n");
}

#[test]
fn the_clients_lines_run_on_eight_gpus() {
    within("eight-gpus", |_| {
        every_client_line_runs(8);
        has(
            &run("-q").ok(),
            &[": 8\nGPU 00000000:00:06.0\n", ": disabled\n\nGPU 00000000:00:0D.0\n    Product Name"],
        );
        has(&run("-q -x").ok(), &["\t</gpu>\n\n\t<gpu id=\"00000000:00:07.0\">\n"]);
        assert!(run("smi").ok().lines().skip(1).all(|line| line.is_empty() || line.len() == 91));
    });
}

#[test]
fn the_clients_lines_run_with_mig() {
    within("mig", |world| {
        world.add("gpu uuid=GPU-abc field142=none");
        world.add("mig gpu=1 uuid=MIG-b gi=13 sms=60 engines=3 total=42412802048 bar1_total=25940721664");
        let job = listed(world, "./a<&>\u{ffff}", "gpu=1 mig=0 used=2407530496");
        every_client_line_runs(2);
        let rows = [
            "|   00000000:00:07.0 Off |                   On |\n",
            "|  1   13   0   0  |            2296MiB / 40448MiB    | 60      0 |  3   0    3    0    3 |\n",
            "|                  |               0MiB / 24739MiB    |           |                       |\n",
            &format!("|    1   13    0{:>17}      C   ./a", job.pid),
        ];
        has(&run("smi").ok(), &rows);
        let log = run("-q -i 1").ok();
        has(
            &log,
            &[
                "\n    MIG Device\n        Index    ",
                "\n            Shared\n                Multiprocessor count",
            ],
        );
        let parts = [
            "Pending: Enabled\nMIG Device\nIndex: 0\nGPU Instance ID: 13\nCompute Instance ID: 0\n",
            "Shared BAR1 Memory\nTotal: 24739 MiB\nUsed: 0 MiB\nFree: 24739 MiB\nAccounting Mode",
            "Remapped Rows: N/A\n",
            "Processes\nGPU instance ID: 13\n",
        ];
        has(&squeezed(&log), &parts);
        let document = run("-q -x").ok();
        assert_eq!(in_xml(&document, "gpu/mig_devices/mig_device/gpu_instance_id"), "1\n2\n13\n");
        assert_eq!(in_xml(&document, ".//process_name"), "./a<&>\u{fffd}\n");
    });
}

#[test]
fn every_listed_field_can_be_asked_for_and_none_that_is_not() {
    within("h100", |_| {
        for query in ["gpu", "remapped-rows"] {
            let help = run(&format!("--help-query-{query}")).ok();
            let lines = help.lines().filter(|line| line.starts_with('"'));
            let names: Vec<&str> = lines.flat_map(|line| line.split('"').skip(1).step_by(2)).collect();
            let row = run(&format!("--query-{query}={} --format=csv,noheader", names.join(","))).ok();
            assert_eq!(row.split(", ").count(), names.len());
        }
        let fields = "pci.baseClass,fabric.state,c2c.mode,hostname,platform.host_id,platform.gpu_fabric_guid";
        let row = run(&format!("--query-gpu={fields} --format=noheader")).ok();
        assert_eq!(row, "0x3, N/A, Disabled, [N/A], 1, 0x0000000000000000\n");
        assert_eq!(linked(".", "--query-gpu=bar1.used").code, 2);
    });
}

#[test]
fn the_log_follows_what_each_gpu_has() {
    within("h100", |world| {
        world.add("gpu uuid=GPU-a architecture=8 brand=5 ecc=0 max_sm_clock=3165 field193=none field82=none");
        world.add("gpu uuid=GPU-b architecture=5 ecc_corrected=4 accounted=77");
        world.add(
            "gpu uuid=GPU-c architecture=10 fabric=3 clique=9 fabric_health=0x1a9 field143=2 field230=4 field228=5 \
             sram_parity=6 unrepairable=1",
        );
        world.add("fault call=nvmlDeviceGetApplicationsClock gpu=1 result=26");
        let log = |arguments: &str| squeezed(&run(&format!("-q {arguments}")).ok());
        let desktop = [
            "Product Brand: GeForce\nProduct Architecture: Ada Lovelace\n",
            "SRAM Uncorrectable Parity: N/A\n",
            "GPU Shutdown Temp: 95 C\n",
            "Applications Clocks\nGraphics: Requested functionality has been deprecated\n",
        ];
        has(&log("-i 1"), &desktop);
        has(
            &log("-i 1 -d supported_clocks"),
            &["Memory: 2619 MHz\nGraphics: 3165 MHz\n", "345 MHz\nMemory: 1593"],
        );
        assert_eq!(run("-i 1 --query-gpu=temperature.memory --format=noheader").ok(), "N/A\n");
        let volta = [
            "Single Bit\nDevice Memory: 4\n",
            "Accounted Processes\nProcess ID: 77\nGPU Utilization: 70 %\n",
        ];
        has(&log("-i 2 -d ECC,ACCOUNTING"), &volta);
        let failing = [
            "Host ID: 1\nPeer Type: Direct Connected\n",
            "GPU Recovery Action: Drain and Reset\n",
            "Atomic Caps Outbound: FETCHADD_32 SWAP_32 \n",
            "Aggregate\nSRAM Correctable: 0\nSRAM Uncorrectable Parity: 6\n",
            "Unrepairable Memory: Yes\n",
            "\nUncorrectable Error: 2\n",
            "State: Completed\nStatus: Success\nCliqueId: 9\n",
            "Bandwidth: Degraded\nRoute Recovery in progress: False\n",
            "Incorrect Configuration: None\n",
        ];
        has(&log("-i 3"), &failing);
        has(&log("-d CLOCK"), &["Graphics: 1980 MHz\nSM Clock Samples\nDuration: Not Found\n"]);

        world.add("gpu uuid=GPU-d field251=1 field275=300");
        world.add("fault call=nvmlDeviceGetComputeRunningProcesses_v3 result=4");
        assert_eq!(in_xml(&run("-q -x -i 0").ok(), "gpu/processes"), "Insufficient Permissions\n");
        has(&log("-i 4 -d POWER_SMOOTHING"), &["Enabled: Yes\n", "Current Primary Power Floor: 300.00 W\n"]);
    });
}

#[test]
fn the_monitors_tell_violations_traffic_and_the_time() {
    within("h100", |world| {
        world.add("gpu uuid=GPU-a throttle=4 pcie_tx=2048 pcie_rx=10240");
        let expected = "# gpu  pviol  tviol  rxpci  txpci \n# Idx      %   bool   MB/s   MB/s \n    \
                        1    100      0     10      2 \n    1      0      0     10      2 \n";
        assert_eq!(run("dmon -c 2 -s vtv -i 1,9").ok(), expected);
        let expected = "#Date        Time         gpu   mclk   pclk \n#YYYYMMDD    HH:MM:SS     Idx    MHz    MHz \n \
                        00000000    00:00:00       0   0000   0000 \n";
        assert_eq!(run("dmon -c 1 -s c -o TD -i 0").ok().replace(char::is_numeric, "0"), expected);
        has(
            &run("pmon -c 1 -o T").ok(),
            &["#Time         gpu         pid   type ", "       1          -     - "],
        );
    });
}

#[test]
fn links_and_paths_are_shown_between_gpus_and_network_cards() {
    within("h100", |world| {
        world.add("gpu uuid=GPU-a links=3 down=2 field163=5 cpus=0x305\ngpu uuid=GPU-b links=3");
        world.add("gpu uuid=GPU-c links=2 peer=4 virtualization=0\ngpu uuid=GPU-d links=2 peer=3");
        world.add("gpu uuid=GPU-e links=2 down=3");
        let heading = "GPU 1: NVIDIA H100 80GB HBM3 (UUID: GPU-a)\n";
        let status = "\t Link 0: 26.562 GB/s\n\t Link 1: <inactive>\n\t Link 2: 26.562 GB/s\n";
        assert_eq!(run("nvlink -s -i 0,1").ok(), [heading, status].concat());
        let errors = "\t Link 0: Replay Errors: 0\n\t Link 0: Recovery Errors: 0\n\t Link 0: CRC Errors: 5\n\n\t Link 2:";
        has(
            &run("nvlink -e").ok(),
            &[&[heading, errors].concat(), "GPU-e)\nNVML: Unable to retrieve NVLink errors"],
        );
        world.add("gpu uuid=GPU-f links=1 field201=1 field202=9007199254740993 field220=0xFFF");
        let packets = ["Tx bytes: 9007199254740993\n", "Effective BER: 15e-255\n", "FEC Errors - 15: N/A\n"];
        has(&run("nvlink -e -i 6").ok(), &packets);

        hide_sysfs();
        let tree = "set -e; cd /sys; mkdir -p bus/pci/devices
            add() { mkdir -p devices/$2 $(dirname $1); ln -s /sys/devices/$2 $1; echo $3 >devices/$2/numa_node; }
            gpu() { add bus/pci/devices/0000:00:$1.0 $2/gpu$1 $3; }
            gpu 06 pci0/port1/up/down1 0; gpu 07 pci0/port1/up/down2/up/down 0; gpu 08 pci0/port2 0
            gpu 09 pci1/port 0; gpu 0a pci2/port 1; echo 16.0 GT/s PCIe >devices/pci1/port/max_link_speed
            add class/infiniband/mlx5_2/device pci0/port1/up/down3/card 0
            add class/infiniband/mlx5_10/device pci2/port2/card 1";
        Ran::of(Command::new("sh").args(["-c", tree])).ok();
        let rows = [
            "\tGPU6\tNIC0\tNIC1\tCPU Affinity\t",
            "\nGPU1\tPIX\t X \tNV2\tNODE\tSYS\tSYS\tNV1\tPXB\tSYS\t0,2,8-9\t0\t\tN/A\n",
            "\nGPU4\tSYS\tSYS\tSYS\tNV2\t X \tPIX\tNODE\tSYS\tPHB\t16-31\t1\t\tN/A\n",
            "\nNIC0\tPIX\tPXB\tPHB\tNODE\tSYS\tN/A\tN/A\t X \tSYS\t\t\t\t\n",
            "NVLinks\n\nNIC Legend:\n\n  NIC0: mlx5_2\n  NIC1: mlx5_10\n",
        ];
        has(&run("topo -m").ok(), &rows);
        assert!(!run("topo -mp").ok().contains("NV"));
        assert_eq!(run("-i 0,3 --query-gpu=pcie.link.gen.hostmax --format=noheader").ok(), "[N/A]\n4\n");
    });
}
