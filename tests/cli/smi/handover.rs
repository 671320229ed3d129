//! The lines that go to the real nvidia-smi, and those that never may.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;

use super::{has, linked};
use crate::world::*;

/// A script under nvidia-smi's name in this directory.
fn script(world: &World, directory: &str, body: &str) {
    let path = world.write(&format!("{directory}/nvidia-smi"), &format!("#!/bin/sh\n{body}\n"));
    std::fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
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
        for arguments in ["--query-gpu=name, uuid", "dmon --bogus", "--newer-flag"] {
            has(&linked(".:real", arguments).out, &["is not recognized"]);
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
