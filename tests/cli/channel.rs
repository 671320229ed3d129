//! Channels as `docs/channel.md` specifies them, from both of our writers and from a stranger.

use serde_json::{Value, json};

use crate::job::Job;
use crate::world::*;

/// The example in the document, which must work as printed.
fn third_party_writer() -> String {
    let manual = std::fs::read_to_string(format!("{ROOT}/docs/channel.md")).unwrap();
    manual.split("```python\n").nth(1).unwrap().split("```").next().unwrap().to_owned()
}

fn stranger() -> Job {
    let mut job = Job::plain("kept = Tensor(64 * MIB)");
    job.run(&third_party_writer());
    job
}

#[test]
fn a_writer_made_from_the_document_alone_is_shown() {
    within("two-gpus", |_| {
        let job = stranger();
        let document = look();
        let memory = &document.entry(job.pid)["memory"];
        assert_eq!(
            json!([memory["live"], memory["cached"], memory["releasable"]]),
            json!([40 * MIB, 24 * MIB, 20 * MIB])
        );
    });
}

#[test]
fn an_agent_of_the_first_release_is_shown_and_is_never_asked_to_scan() {
    within("two-gpus", |_| {
        let mut job = Job::plain("kept = Tensor(64 * MIB)");
        job.run(&third_party_writer().replace(r#"b"VRAMSCOP", 1, 1,"#, r#"b"VRAMSCOP", 1, 2,"#));
        let entry = look().entry(job.pid).clone();
        assert_eq!(json!([entry["source"], entry["memory"]["live"]]), json!(["agent", 40 * MIB]));
        for command in ["holders", "holders --growth 1", "tidy --dry-run", "tidy --yes"] {
            run(&format!("{command} {} --timeout 9999", job.pid)).fails(1, &["0.1.0", "restart the job"]);
        }
    });
}

/// Reads a channel by the document's offsets, with none of the product's code.
fn parsed(inspector: &mut Job, pid: u32) -> Value {
    inspector.run(&format!(
        r#"
import glob, struct, zlib
path = next(path for path in glob.glob("/proc/{pid}/fd/*") if "memfd:vramscope " in os.readlink(path))
while True:
    data = open(path, "rb").read()
    length, checksum = struct.unpack_from("<II", data, 4096)
    payload, sections = data[4104 : 4104 + length], []
    if zlib.crc32(payload) == checksum:
        break
while payload:
    tag, length = struct.unpack_from("<II", payload)
    sections.append((tag, payload[8 : 8 + length]))
    payload = payload[8 + length :]
magic, version, _, pid, _, start, _ = struct.unpack_from("<8sIIIiQQ", data)
pool = next(body for tag, body in sections if tag == 3)
dict(
    file=[len(data), oct(os.stat(path).st_mode)],
    header=[magic.decode(), version, pid == {pid}, str(start) == open("/proc/{pid}/stat").read().split()[21]],
    checksum=struct.unpack_from("<I", data, 60)[0] == zlib.crc32(data[:60]),
    heartbeat=len(dict(sections)[1]),
    rank=dict(sections)[2][:4].hex(),
    pool=[len(pool), pool[:16].hex(), struct.unpack_from("<II3Q", pool, 32)],
)"#
    ))
}

#[test]
fn the_rust_and_python_writers_keep_to_one_layout() {
    within("two-gpus", |_| {
        let (rust, own) = Job::example(&[]);
        let (live, cached, releasable) = (&own["live"], &own["cached"], &own["releasable"]);
        let python = Job::attached(&format!(
            "kept = Tensor({live}); Tensor({releasable})\n\
             graph = torch.cuda.CUDAGraph(); graph.capture_begin(); Tensor({cached} - {releasable}); graph.capture_end()"
        ));
        for pid in [rust.pid, python.pid] {
            entry_when(pid, |entry| {
                entry["memory"]["cached"] == *cached && entry["memory"]["releasable_exact"] == true
            });
        }
        let mut inspector = Job::plain("");
        // The Python job's stuck cache is a graph's pool, which has the flag 8.
        for (pid, flags) in [(rust.pid, 3), (python.pid, 3 + 8)] {
            let pool = json!([112, "11111111222233334444000000000000", [flags, 0, live, cached, releasable]]);
            let expected = json!({
                "file": [1 << 20, "0o100600"], "header": ["VRAMSCOP", 1, true, true], "checksum": true,
                "heartbeat": 16, "rank": "ffffffff", "pool": pool,
            });
            assert_eq!(parsed(&mut inspector, pid), expected);
        }
    });
}

#[test]
fn a_damaged_channel_is_unknown_with_the_reason() {
    within("two-gpus", |_| {
        for (damage, reason) in [
            ("channel()[:] = bytes(range(256)) * 4096", "corrupt"),
            ("channel()[8] = 9", "version 9"),
            ("channel()[20] ^= 1", "checksum"),
            ("channel()[4150] ^= 1", "middle of a write"),
            ("channel()[4096:4100] = b'\\xff' * 4", "middle of a write"),
        ] {
            let mut job = stranger();
            job.run(damage);
            let document = look();
            assert!(document.entry(job.pid)["memory"]["live"].is_null());
            says(&document.entry(job.pid)["unknown_reason"], reason);
            run(&format!("empty-cache {}", job.pid)).fails(1, &[reason, "restart the job"]);
        }
    });
}

#[test]
fn the_pools_of_several_channels_add_up() {
    within("two-gpus", |_| {
        let mut job = Job::attached(
            "kept = Tensor(8 * MIB); torch.cuda._call('cuMemAlloc_v2', ctypes.byref(ctypes.c_uint64()), 64 * MIB)",
        );
        job.run(&third_party_writer());
        assert_eq!(
            entry_when(job.pid, |entry| entry["memory"]["live"] == 48 * MIB)["memory"]["other"],
            CONTEXT
        );
    });
}

#[test]
fn a_file_swapped_in_for_the_channel_is_never_written() {
    within("two-gpus", |world| {
        let victim = world.write("victim", &"\0".repeat(1 << 20));
        let mut job = stranger();
        job.run(
            "genuine, other = os.dup(descriptor), os.open('victim', os.O_RDWR)\n\
             def swap():\n  while True: os.dup2(other, descriptor); os.dup2(genuine, descriptor)\n\
             threading.Thread(target=swap, daemon=True).start()",
        );
        for _ in 0..10 {
            assert_eq!(run(&format!("empty-cache {} --timeout 0.2", job.pid)).code, 1);
        }
        assert!(std::fs::read(victim).unwrap().iter().all(|&byte| byte == 0));
    });
}
