//! A recording, which may come from anyone, through the model and the findings to the outputs.

use std::collections::BTreeSet;
use std::io::{Cursor, Read, Write};
use std::sync::LazyLock;

use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use super::{config, damaged, is_plain, number, tokens};
use crate::monitor::findings::diagnose;
use crate::monitor::model::Watch;
use crate::monitor::output::{json, table};
use crate::monitor::sample::{MigInstance, Peek, Sample};
use crate::monitor::source::recording::{Origin, Reader, RecordingError};
use crate::monitor::source::{Scan, Source};

/// Panics unless every output is plain text.
pub fn show(watch: &mut Watch, sample: Sample) {
    let look = diagnose(watch.observe(sample));
    let document = serde_json::to_string(&json::document(&look, &Default::default())).unwrap();
    for output in [
        table::render(&look, &Default::default(), 80),
        table::diagnosis(&look, &Default::default()),
        document,
    ] {
        assert!(is_plain(&output), "{output:?}");
    }
}

/// Shows every sample up to the first fault, and returns them as JSON.
fn play(bytes: Vec<u8>) -> (Vec<Value>, Option<RecordingError>) {
    let (samples, fault) = match Reader::new(Cursor::new(bytes)) {
        Ok(reader) => read(reader),
        Err(fault) => (Vec::new(), Some(fault)),
    };
    let mut watch = Watch::default();
    samples.iter().for_each(|sample| show(&mut watch, sample.clone()));
    (samples.iter().map(|sample| json!(sample)).collect(), fault)
}

fn read(mut reader: Reader) -> (Vec<Sample>, Option<RecordingError>) {
    let mut samples = Vec::new();
    loop {
        match reader.sample(Scan::Routine) {
            Ok(sample) => samples.push(sample),
            Err(fault) => return (samples, fault),
        }
    }
}

/// How many samples `bytes` has whole and unchanged before its first difference from `original`.
fn intact(original: &[u8], bytes: &[u8]) -> usize {
    let mut same: Vec<u8> = original.iter().zip(bytes).take_while(|(a, b)| a == b).map(|(&a, _)| a).collect();
    if original.starts_with(b"\x1f\x8b") {
        let mut decoder = GzDecoder::new(Cursor::new(std::mem::take(&mut same)));
        // What was decoded before the stream broke off is kept.
        let _ = decoder.read_to_end(&mut same);
    }
    same.iter().filter(|&&byte| byte == b'\n').count().saturating_sub(1)
}

/// The demo's end, with what it lacks: a second GPU, MIG, a peeked job and a listed thread.
fn samples() -> Value {
    static DEMO: LazyLock<Vec<Sample>> = LazyLock::new(|| read(Origin::Demo.open().unwrap()).0);
    let mut samples = DEMO[DEMO.len() - 3..].to_vec();
    for sample in &mut samples {
        let mut second = sample.gpus[0].clone();
        second.mig.push(MigInstance { memory: second.memory, ..MigInstance::default() });
        (second.index, second.uuid) = (1, Some("GPU-1".into()));
        sample.gpus.push(second);
        let job = sample.processes.values_mut().find(|process| !process.channels.is_empty()).unwrap();
        let pools = std::mem::take(&mut job.channels).remove(0).pools;
        let variables = Some([("CUDA_VISIBLE_DEVICES".into(), "1,0".into())].into());
        job.peek = Some(Peek::Counters { pools: [pools.clone(), pools].concat(), variables });
        sample.threads.insert(1, job.pid);
    }
    json!(samples)
}

fn file(samples: &Value) -> Vec<u8> {
    let lines = samples.as_array().into_iter().flatten().map(|sample| format!("{sample}\n"));
    format!("{{\"vramscope_recording\":1}}\n{}", lines.collect::<String>()).into_bytes()
}

fn gzipped(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Visits every value with its field's name. An array's items go by the array's name.
fn walk(name: &str, value: &mut Value, visit: &mut impl FnMut(&str, &mut Value)) {
    match value {
        Value::Object(fields) => fields.iter_mut().for_each(|(name, value)| walk(name, value, visit)),
        Value::Array(items) => items.iter_mut().for_each(|item| walk(name, item, visit)),
        _ => {}
    }
    visit(name, value);
}

/// Keeps to the value's type, so that most of the damage gets past the parser.
fn change(name: &str, value: &mut Value, number: u64, text: &str) {
    let is_wide = name.ends_with("_ms") && name != "period_ms"
        || ["start", "used", "free", "total", "live", "cached", "releasable", "bytes"].contains(&name);
    match value {
        Value::Null | Value::Number(_) => *value = json!(if is_wide { number } else { number & 0xffff_ffff }),
        Value::Bool(flag) => *flag = !*flag,
        Value::String(_) => *value = json!(text),
        Value::Array(items) if number.is_multiple_of(2) => items.clear(),
        Value::Array(items) => items.extend(items.clone()),
        Value::Object(fields) if number.is_multiple_of(2) => fields.clear(),
        Value::Object(_) => *value = Value::Null,
    }
}

/// `value` with a few of its fields changed, in all the places where they occur or in some.
pub fn damaged_json(mut value: Value) -> impl Strategy<Value = Value> {
    let mut names = BTreeSet::new();
    walk("", &mut value, &mut |name, _| names.extend([name.to_owned()]));
    let texts = select(vec!["", "Z", "T", "\u{1b}", "日本語\u{fe0f}\n", "9,-1,GPU-", "python", "slurmstepd"]);
    let edit = (select(Vec::from_iter(names)), prop_oneof![Just(u64::MAX), any::<u64>()], number(), texts);
    prop::collection::vec(edit, 1..8).prop_map(move |edits| {
        let mut value = value.clone();
        for (field, mut places, number, text) in edits {
            walk("", &mut value, &mut |name, value| {
                if name == field {
                    places = places.rotate_right(1);
                    if places & 1 == 1 {
                        change(name, value, number, text);
                    }
                }
            });
        }
        value
    })
}

proptest! {
    #![proptest_config(config(150))]

    #[test]
    fn any_figures_can_be_shown(bytes in damaged_json(samples()).prop_map(|samples| String::from_utf8(file(&samples)).unwrap())) {
        play(bytes.into_bytes());
    }

    #[test]
    fn a_damaged_file_plays_up_to_the_damage(
        (original, bytes) in select(vec![file(&samples()), gzipped(&file(&samples()))])
            .prop_flat_map(|original| (Just(original.clone()), damaged(original, tokens()))),
    ) {
        let (intact, is_cut) = (intact(&original, &bytes), original.starts_with(&bytes));
        let ((whole, _), (played, fault)) = (play(original), play(bytes.clone()));
        prop_assert_eq!(whole.len(), 3);
        prop_assert!(played.get(..intact) == Some(&whole[..intact]), "{} of {} played", played.len(), intact);
        // Only a file that was cut at the end of a line may lose samples in silence.
        let is_whole_lines = is_cut && matches!(bytes.trim_ascii_end().last(), Some(b'}'));
        prop_assert!(played.len() == whole.len() || fault.is_some() || is_whole_lines);
    }
}

#[test]
fn a_sample_with_repeated_or_countless_gpus_is_refused() {
    for (indices, words) in [(vec![0, 1, 0], "GPU 0 is there twice"), ((0..257).collect(), "more than 256")] {
        let gpus: Vec<Value> = indices.into_iter().map(|index| json!({"index": index})).collect();
        let sample = json!([{"time_ms": 0, "uptime_ms": 0, "host": {}, "gpus": gpus, "processes": {}}]);
        let fault = play(file(&sample)).1.unwrap();
        assert!(fault.to_string().contains(words), "{fault}");
    }
}
