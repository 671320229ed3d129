//! Imports run one way.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// Each part of `src`, with the parts that it may use besides `text`, `units` and `debug_log`.
const LAYERS: [(&str, &str); 18] = [
    ("text", ""),
    ("units", ""),
    ("channel", ""),
    ("allocator", "channel"),
    ("capi", "allocator"),
    ("agent", ""),
    ("hook", "agent"),
    ("sample", ""),
    ("nvml", "sample"),
    ("collect", "channel sample nvml"),
    ("model", "channel sample"),
    ("diagnose", "sample model"),
    ("monitor", "sample collect model diagnose"),
    ("report", "sample model diagnose"),
    ("action", "channel sample collect model diagnose monitor report"),
    ("serve", "diagnose report"),
    ("smi", "channel sample nvml collect model monitor"),
    ("tui", "sample collect model diagnose monitor report action"),
];

/// The source under a path, without its tests.
fn source(path: &Path) -> String {
    match path.read_dir() {
        _ if path.file_stem().unwrap() == "tests" => String::new(),
        Ok(entries) => entries.map(|entry| source(&entry.unwrap().path())).collect(),
        Err(_) => std::fs::read_to_string(path).unwrap().split("mod tests {").next().unwrap().into(),
    }
}

#[test]
fn no_part_uses_one_that_comes_after_it() {
    for (part, allowed) in LAYERS {
        let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(part);
        let source = source(&if directory.is_dir() { directory } else { directory.with_extension("rs") });
        for path in source.split("crate::").skip(1) {
            let used = path.split(|letter: char| !letter.is_alphabetic() && letter != '_').next().unwrap();
            let mut usable = allowed.split_whitespace().chain([part, "text", "units", "debug_log"]);
            assert!(usable.any(|name| name == used), "{part} uses {used}");
        }
    }
}

#[test]
fn only_the_nvml_layer_calls_the_driver() {
    for entry in Path::new(env!("CARGO_MANIFEST_DIR")).join("src").read_dir().unwrap() {
        let path = entry.unwrap().path();
        assert_eq!(source(&path).contains("nvml_wrapper"), path.ends_with("nvml"), "{path:?}");
    }
}

#[test]
fn no_files_of_these_parts_import_each_other_in_a_circle() {
    for part in ["nvml", "smi"] {
        let mut imports: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
        for entry in Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(part).read_dir().unwrap() {
            let (path, mut used) = (entry.unwrap().path(), BTreeSet::new());
            // `super::a::b` uses `a`, and `super::{a, b}` uses both.
            for rest in source(&path).split("super::").skip(1) {
                let names = rest.split(if rest.starts_with('{') { &['}'][..] } else { &[':', ';'] }).next();
                used.extend(names.unwrap().split(['{', ',', ':']).map(|name| name.trim().to_owned()));
            }
            imports.insert(path.file_stem().unwrap().to_str().unwrap().into(), used);
        }
        // Take away each file that needs none of the others, until only circles are left.
        let is_leaf = |imports: &BTreeMap<_, BTreeSet<_>>, file: &String| {
            imports[file].iter().all(|used| !imports.contains_key(used))
        };
        while let Some(leaf) = imports.keys().find(|file| is_leaf(&imports, file)).cloned() {
            imports.remove(&leaf);
        }
        assert!(imports.is_empty(), "{part} has a circle among {imports:?}");
    }
}
