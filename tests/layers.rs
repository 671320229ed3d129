//! Holds the source to the layout that `docs/architecture.md` describes.
//!
//! Imports are read from the text: `use` declarations, and paths that start with `crate::` or `super::`.
//! A name that a `mod.rs` only passes on counts as coming from the file that defines it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// The parts of the crate. Each may use only those before it.
const ORDER: [&str; 20] = [
    "channel",
    "allocator",
    "capi",
    "monitor::text",
    "monitor::units",
    "monitor::debug_log",
    "monitor::parallel",
    "monitor::sample",
    "monitor::model",
    "monitor::findings",
    "monitor::nvml",
    "monitor::proc",
    "monitor::channel",
    "monitor::agent",
    "monitor::source",
    "monitor::smi",
    "monitor::output",
    "monitor::action",
    "monitor::tui",
    "monitor::cli",
];

/// nvidia-smi's interface is about this host by definition, and reads only what it was asked for.
const SMI: &str = "monitor::smi";

/// The code of each module, by its path, without tests and comments.
fn modules() -> BTreeMap<String, String> {
    fn visit(path: &Path, module: &str, found: &mut BTreeMap<String, String>) {
        for entry in path.read_dir().unwrap() {
            let path = entry.unwrap().path();
            let name = match path.file_stem().unwrap().to_str().unwrap() {
                "tests" | "fuzz" | "scene" | "snapshots" | "lib" | "main" => continue,
                "mod" => module.to_owned(),
                stem => format!("{module}::{stem}").trim_start_matches(':').to_owned(),
            };
            if path.is_dir() {
                visit(&path, &name, found);
            } else if path.extension().is_some_and(|extension| extension == "rs") {
                let text = std::fs::read_to_string(path).unwrap();
                let code = text.split("mod tests {").next().unwrap().lines();
                let code: Vec<&str> = code.filter(|line| !line.trim_start().starts_with("//")).collect();
                found.insert(name, code.join("\n"));
            }
        }
    }
    let mut found = BTreeMap::new();
    visit(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), "", &mut found);
    found
}

fn is_within(module: &str, part: &str) -> bool {
    module.strip_prefix(part).is_some_and(|rest| rest.is_empty() || rest.starts_with("::"))
}

/// The paths at the start of `text`, with any list in braces spelt out.
fn paths(text: &str) -> Vec<&str> {
    let is_path = |letter: char| letter.is_alphanumeric() || "_:".contains(letter);
    let (stem, rest) = text.split_at(text.find(|letter| !is_path(letter)).unwrap_or(text.len()));
    let list = rest.strip_prefix('{').filter(|_| stem.ends_with("::"));
    let items = list.into_iter().flat_map(|list| list.split('}').next().unwrap().split(','));
    std::iter::once(stem).chain(items.filter_map(|item| item.split_whitespace().next())).collect()
}

/// Every absolute path that `code` names after one of `openings`.
fn named(module: &str, code: &str, openings: &[&str]) -> Vec<String> {
    let starts = openings.iter().flat_map(|opening| code.match_indices(opening));
    let mut found = Vec::new();
    for (place, _) in starts.filter(|(place, _)| !code[..*place].ends_with(':')) {
        let text = code[place..].trim_start_matches("use ");
        let paths = paths(text);
        let (stem, items) = if paths.len() > 1 { (paths[0], &paths[1..]) } else { ("", &paths[..]) };
        for item in items {
            let mut path: Vec<String> = module.split("::").map(Into::into).collect();
            for step in format!("{stem}{item}").split("::") {
                match step {
                    "crate" => path.clear(),
                    "super" => _ = path.pop(),
                    "self" | "" => {}
                    name => path.push(name.into()),
                }
            }
            found.push(path.join("::"));
        }
    }
    found
}

/// The module that defines what `path` names.
fn home(modules: &BTreeMap<String, String>, path: &str) -> Option<String> {
    let module = modules.keys().filter(|module| is_within(path, module)).max_by_key(|module| module.len())?;
    let item = path[module.len()..].split("::").nth(1).map(|item| format!("::{item}"));
    let imports = named(module, &modules[module], &["use self::", "use super::", "use crate::"]);
    match imports.iter().find(|import| item.as_ref().is_some_and(|item| import.ends_with(item))) {
        Some(import) if import != path => home(modules, import),
        _ => Some(module.clone()),
    }
}

/// The other modules that each one uses. To pass a name on with `pub use` is not to use it.
fn imports() -> BTreeMap<String, BTreeSet<String>> {
    let modules = modules();
    let used = |module: &String, code: &String| {
        let statements = code.split_inclusive(';');
        let own: String =
            statements.filter(|statement| !statement.trim_start().starts_with("pub use")).collect();
        let mut paths = named(module, &own, &["crate::", "super::", "self::"]);
        for child in modules.keys().filter_map(|other| other.strip_prefix(&format!("{module}::"))) {
            paths.extend(named(module, &own, &[&format!("{child}::")]));
        }
        paths.iter().filter_map(|path| home(&modules, path)).filter(|home| home != module).collect()
    };
    modules.iter().map(|(module, code)| (module.clone(), used(module, code))).collect()
}

#[test]
fn no_part_uses_one_that_comes_after_it() {
    let place = |module: &str| {
        let place = ORDER.iter().position(|part| is_within(module, part));
        place.unwrap_or_else(|| panic!("{module} has no place in the order"))
    };
    let imports = imports();
    assert!(imports["monitor::findings"].contains("monitor::model::look"), "imports are not being found");
    for (module, used) in imports.iter().filter(|(module, _)| *module != "monitor") {
        used.iter().for_each(|used| assert!(place(used) <= place(module), "{module} uses {used}"));
    }
}

#[test]
fn only_the_nvml_layer_calls_the_driver() {
    for (module, code) in modules() {
        assert!(is_within(&module, "monitor::nvml") || !code.contains("nvml_wrapper"), "{module}");
    }
}

#[test]
fn only_the_proc_layer_reads_proc() {
    for (module, code) in modules().iter().filter(|(module, _)| is_within(module, "monitor")) {
        assert!(is_within(module, "monitor::proc") || !code.contains("\"/proc"), "{module}");
    }
}

#[test]
fn nothing_above_the_source_touches_this_host() {
    let above = &ORDER[ORDER.iter().position(|part| *part == "monitor::source").unwrap() + 1..];
    for (module, used) in imports() {
        if above.iter().any(|part| is_within(&module, part)) && !is_within(&module, SMI) {
            let local =
                used.iter().find(|used| is_within(used, "monitor::proc") || is_within(used, "monitor::nvml"));
            assert_eq!(local, None, "{module}");
        }
    }
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let mut imports = imports();
    // Take away each file that needs none of the others. Any walk through what is left comes to a circle.
    let is_leaf = |imports: &BTreeMap<String, BTreeSet<String>>, file: &String| imports[file].is_empty();
    while let Some(leaf) = imports.keys().find(|file| is_leaf(&imports, file)).cloned() {
        imports.remove(&leaf);
        imports.values_mut().for_each(|used| _ = used.remove(&leaf));
    }
    let walk = std::iter::successors(imports.keys().next(), |file| imports[*file].first());
    assert!(imports.is_empty(), "this walk ends in a circle: {:#?}", Vec::from_iter(walk.take(12)));
}
