//! Imports run one way.

use std::path::Path;

/// Each part of `src`, with the parts that it may use besides `text`, `units` and `debug_log`.
const LAYERS: [(&str, &str); 17] = [
    ("text", ""),
    ("units", ""),
    ("channel", ""),
    ("allocator", "channel"),
    ("capi", "allocator"),
    ("agent", ""),
    ("hook", "agent"),
    ("sample", ""),
    ("collect", "channel sample"),
    ("model", "channel sample"),
    ("diagnose", "sample model"),
    ("monitor", "sample collect model diagnose"),
    ("report", "sample model diagnose"),
    ("action", "channel sample collect model diagnose monitor report"),
    ("serve", "diagnose report"),
    ("smi", "channel sample collect model monitor"),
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
