//! The lines that public programs run, and the reports, on machines of several kinds.

use std::process::Command;

use super::{has, hide_sysfs, link, linked, listed};
use crate::world::*;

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

/// Runs each line that public programs use. A loop is ended as its users end it, once it has printed.
fn every_client_line_runs(gpus: usize) {
    for line in include_str!("../../data/nvidia-smi-lines.txt").lines().filter(|line| !line.starts_with('#'))
    {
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
