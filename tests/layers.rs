//! Holds the source to the layout that `docs/development.md` describes.
//!
//! Each file is parsed, and every path in it is resolved through imports, aliases and re-exports to the module or
//! the crate that defines it. Test code is left out. Each rule is also shown a source that breaks it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};

/// The parts of the crate. Each may use only those before it.
const ORDER: &[&str] = &[
    "channel",
    "allocator",
    "capi",
    "monitor::text",
    "monitor::advice",
    "monitor::units",
    "monitor::debug_log",
    "monitor::parallel",
    "monitor::profile",
    "monitor::sample",
    "monitor::model",
    "monitor::findings",
    "monitor::nvml",
    "monitor::proc",
    "monitor::channel",
    "monitor::agent",
    "monitor::source",
    "monitor::smi",
    "monitor::action",
    "monitor::output",
    "monitor::tui",
    "monitor::cli",
];

/// What only some modules may use, and those modules. Paths in other crates start with `::`.
#[rustfmt::skip]
const RESTRICTED: &[(&[&str], &[&str])] = &[
    // The monitor reaches the driver only through `nvml`. A job reaches it only through the allocator.
    (&["::nvml_wrapper", "::nvml_wrapper_sys"], &["monitor::nvml"]),
    (&["monitor::nvml"], &["monitor::nvml", "monitor::source::local", "monitor::smi"]),
    (&["::cudarc", "allocator", "capi"], &["allocator", "capi"]),
    (&["::libloading", "::libc::dlopen", "::libc::dlmopen", "::libc::dlsym"], &["allocator::loader", "monitor::nvml::pages"]),
    // Above the source, a PID may be another host's. nvidia-smi's interface is about this host by definition.
    (&["monitor::proc", "::procfs_core", "::sysinfo"],
        &["monitor::proc", "monitor::channel", "monitor::agent", "monitor::source::local", "monitor::smi"]),
    // `proc` gives out the paths in /proc. A job reads only its own entries and `meminfo`, and has no `proc`.
    (&[PROC_PATH], &["monitor::proc", "channel::server", "allocator::loader", "allocator::oom::system"]),
    (&["::libc::ptrace"], &["monitor::agent::attach"]),
];

/// These do no I/O and read no clock.
const PURE: &[&str] = &[
    "monitor::text",
    "monitor::advice",
    "monitor::units",
    "monitor::sample",
    "monitor::model",
    "monitor::findings",
];
#[rustfmt::skip]
const IMPURE: &[&str] = &[
    "::std::env", "::std::fs", "::std::io", "::std::net", "::std::os", "::std::path", "::std::process", "::std::thread",
    "::std::time::Instant", "::std::time::SystemTime", "::libc", "::rustix", "::uzers", "channel::unix_ms",
];

/// A string literal that is a path in /proc counts as a use of this.
const PROC_PATH: &str = "::/proc";

/// The text of each module, by its path in the crate.
type Sources = BTreeMap<String, String>;

fn sources() -> Sources {
    fn read(file: &Path, module: &str, found: &mut Sources) {
        let text = std::fs::read_to_string(file).unwrap();
        let is_root = file.ends_with("mod.rs") || file.ends_with("lib.rs");
        let folder = if is_root { file.parent().unwrap().to_owned() } else { file.with_extension("") };
        for child in Names::of(&text).children {
            let mut files =
                [folder.join(format!("{child}.rs")), folder.join(&child).join("mod.rs")].into_iter();
            read(&files.find(|file| file.exists()).unwrap(), &join(module, &child), found);
        }
        found.insert(module.into(), text);
    }
    let mut found = Sources::new();
    read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src/lib.rs"), "", &mut found);
    found
}

fn join(module: &str, name: &str) -> String {
    if module.is_empty() { name.into() } else { format!("{module}::{name}") }
}

fn parent(module: &str) -> &str {
    module.rsplit_once("::").map_or("", |(parent, _)| parent)
}

fn is_within(path: &str, part: &str) -> bool {
    path.strip_prefix(part).is_some_and(|rest| rest.is_empty() || rest.starts_with("::"))
}

fn is_among(path: &str, parts: &[&str]) -> bool {
    parts.iter().any(|part| is_within(path, part))
}

/// What one file declares and mentions, as it is written there.
#[derive(Default)]
struct Names {
    /// The modules that it declares, and that have files of their own.
    children: Vec<String>,
    /// The path behind each name that `use` brings in.
    imports: BTreeMap<String, String>,
    /// The modules from which it imports `*`.
    globs: Vec<String>,
    mentions: BTreeSet<String>,
    /// How many inline modules the visit is inside.
    depth: usize,
}

impl Names {
    fn of(text: &str) -> Self {
        let mut names = Self::default();
        names.visit_file(&syn::parse_file(text).unwrap());
        names
    }

    /// Makes a path in an inline module relative to the file.
    fn of_file(&self, path: &str) -> String {
        let outside = (0..self.depth).fold(path, |path, _| path.strip_prefix("super::").unwrap_or(path));
        outside.into()
    }

    fn import(&mut self, stem: &str, tree: &syn::UseTree) {
        let (name, alias) = match tree {
            syn::UseTree::Path(step) => return self.import(&join(stem, &step.ident.to_string()), &step.tree),
            syn::UseTree::Group(group) => return group.items.iter().for_each(|tree| self.import(stem, tree)),
            syn::UseTree::Glob(_) => {
                self.mentions.insert(self.of_file(stem));
                return self.globs.push(self.of_file(stem));
            }
            syn::UseTree::Name(plain) => (&plain.ident, None),
            syn::UseTree::Rename(renamed) => (&renamed.ident, Some(renamed.rename.to_string())),
        };
        let path = self.of_file(&if name == "self" { stem.into() } else { join(stem, &name.to_string()) });
        let name = alias.unwrap_or_else(|| path.rsplit("::").next().unwrap().into());
        self.mentions.insert(path.clone());
        self.imports.insert(name, path);
    }

    /// A macro's arguments have no syntax tree, so their paths are picked out of the tokens.
    fn scan(&mut self, tokens: TokenStream) {
        let mut path = String::new();
        for token in tokens {
            match &token {
                TokenTree::Punct(mark) if mark.as_char() == ':' => path.push(':'),
                TokenTree::Ident(name) if path.ends_with("::") => path += &name.to_string(),
                TokenTree::Ident(name) => path = name.to_string(),
                TokenTree::Group(group) => self.scan(group.stream()),
                TokenTree::Literal(literal) => self.visit_lit(&syn::Lit::new(literal.clone())),
                TokenTree::Punct(_) => path.clear(),
            }
            if matches!(token, TokenTree::Ident(_)) && path.contains("::") {
                self.mentions.insert(self.of_file(&path));
            }
        }
    }

    fn note_text(&mut self, text: &[u8]) {
        if text == b"/proc" || text.starts_with(b"/proc/") {
            self.mentions.insert(PROC_PATH.into());
        }
    }
}

fn is_for_tests(attributes: &[syn::Attribute]) -> bool {
    attributes.iter().filter_map(|attribute| attribute.meta.require_list().ok()).any(|list| {
        let condition = list.tokens.to_string().replace(' ', "");
        list.path.is_ident("cfg") && (condition == "test" || condition.starts_with("all(test,"))
    })
}

impl Visit<'_> for Names {
    fn visit_item_mod(&mut self, module: &syn::ItemMod) {
        match module.content {
            _ if is_for_tests(&module.attrs) => {}
            None => self.children.push(module.ident.to_string()),
            Some(_) => {
                self.depth += 1;
                visit::visit_item_mod(self, module);
                self.depth -= 1;
            }
        }
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.import("", &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let steps: Vec<String> = path.segments.iter().map(|step| step.ident.to_string()).collect();
        // A lone name is a local, or has been counted with its import.
        if steps.len() > 1 {
            self.mentions.insert(self.of_file(&steps.join("::")));
        }
        visit::visit_path(self, path);
    }

    /// To declare a C function by hand is to use it.
    fn visit_foreign_item_fn(&mut self, function: &syn::ForeignItemFn) {
        self.mentions.insert(format!("libc::{}", function.sig.ident));
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        self.scan(call.tokens.clone());
    }

    fn visit_lit(&mut self, literal: &syn::Lit) {
        match literal {
            syn::Lit::Str(text) => self.note_text(text.value().as_bytes()),
            syn::Lit::ByteStr(text) => self.note_text(&text.value()),
            syn::Lit::CStr(text) => self.note_text(text.value().to_bytes()),
            _ => {}
        }
    }

    fn visit_attribute(&mut self, _: &syn::Attribute) {}

    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}

struct Crate(BTreeMap<String, Names>);

impl Crate {
    /// The absolute path that `written` stands for in `module`.
    fn absolute(&self, module: &str, written: &str) -> String {
        let names = &self.0[module];
        let (first, rest) = written.split_once("::").unwrap_or((written, ""));
        let below = |stem: &str| if rest.is_empty() { stem.into() } else { join(stem, rest) };
        match first {
            "" => written.into(),
            "crate" => rest.into(),
            "self" => below(module),
            "super" if is_within(rest, "super") => self.absolute(parent(module), rest),
            "super" => below(parent(module)),
            _ if names.children.iter().any(|child| child == first) => join(module, written),
            _ => match names.imports.get(first).filter(|path| !is_within(path, first)) {
                Some(path) => below(&self.absolute(module, path)),
                None => format!("::{written}"),
            },
        }
    }

    /// The module that an absolute path leads into, unless it is in another crate.
    fn module_of<'a>(&self, path: &'a str) -> Option<&'a str> {
        let outwards = std::iter::successors(Some(path), |path| Some(parent(path)));
        outwards.take_while(|path| !path.is_empty()).find(|&path| self.0.contains_key(path))
    }

    /// Follows re-exports to the module that defines an item. What a module passes on from another crate counts as
    /// its own.
    fn definition(&self, path: String) -> String {
        let Some(module) = self.module_of(&path) else { return path };
        let item = path[module.len()..].trim_start_matches(':');
        if !self.0[module].imports.contains_key(item.split("::").next().unwrap()) {
            return path;
        }
        let origin = self.absolute(module, item);
        if origin.starts_with("::") { path } else { self.definition(origin) }
    }

    /// Every path that a module uses.
    fn uses(&self, module: &str) -> BTreeSet<String> {
        let names = &self.0[module];
        let globs: Vec<String> = names.globs.iter().map(|glob| self.absolute(module, glob)).collect();
        let mut uses = BTreeSet::new();
        for written in &names.mentions {
            let path = self.absolute(module, written);
            // A first name that nothing here explains is another crate's, or came in with a `*`.
            if path.starts_with("::") {
                uses.extend(globs.iter().map(|glob| join(glob, written)));
            }
            uses.insert(self.definition(path));
        }
        uses
    }

    fn of(sources: &Sources) -> Self {
        Self(sources.iter().map(|(module, text)| (module.clone(), Names::of(text))).collect())
    }
}

fn place(path: &str) -> Option<usize> {
    ORDER.iter().position(|part| is_within(path, part))
}

fn is_out_of_order(module: &str, path: &str) -> bool {
    // These two only declare the parts, and start the program.
    let is_root = matches!(module, "" | "monitor");
    !is_root
        && place(path) > Some(place(module).unwrap_or_else(|| panic!("{module} has no place in the order")))
}

fn is_restricted(module: &str, path: &str) -> bool {
    RESTRICTED.iter().any(|(used, users)| is_among(path, used) && !is_among(module, users))
}

fn is_impure(module: &str, path: &str) -> bool {
    is_among(module, PURE) && is_among(path, IMPURE)
}

/// The folders that are on a circle of sibling folders. Files may use each other, and the folders above and below.
fn circles(code: &Crate) -> Vec<String> {
    let is_folder = |module: &&str| !module.is_empty() && !code.0[*module].children.is_empty();
    let folders: Vec<&str> = code.0.keys().map(String::as_str).filter(is_folder).collect();
    let around =
        |path: &str| Vec::from_iter(folders.iter().copied().filter(|folder| is_within(path, folder)));
    let mut edges = BTreeSet::new();
    for module in code.0.keys() {
        let apart =
            |path: &String| around(module).into_iter().zip(around(path)).find(|(from, to)| from != to);
        edges.extend(code.uses(module).iter().filter_map(apart));
    }
    let reaches_itself = |start: &&str| {
        let (mut reached, mut waiting) = (BTreeSet::new(), vec![*start]);
        while let Some(folder) = waiting.pop() {
            let next = edges.iter().filter(|(from, _)| *from == folder).map(|&(_, to)| to);
            waiting.extend(next.filter(|&to| reached.insert(to)));
        }
        reached.contains(start)
    };
    folders.iter().copied().filter(reaches_itself).map(|folder| format!("{folder} is on a circle")).collect()
}

/// No module has a use that `is_wrong` picks, and each of these lines would give its module one.
fn check(is_wrong: fn(&str, &str) -> bool, violations: &[(&str, &str)]) {
    let faults = |code: &Crate, module: &str| -> Vec<String> {
        code.uses(module).into_iter().filter(|path| is_wrong(module, path)).collect()
    };
    let sources = sources();
    let mut code = Crate::of(&sources);
    for module in sources.keys() {
        assert_eq!(faults(&code, module), [""; 0], "{module} may not use these");
    }
    for &(module, line) in violations {
        code.0.insert(module.into(), Names::of(&format!("{}\n{line}", sources[module])));
        assert_ne!(faults(&code, module), [""; 0], "`{line}` in {module} went unnoticed");
    }
}

#[test]
fn no_part_uses_one_that_comes_after_it() {
    check(
        is_out_of_order,
        &[
            ("monitor::model::build", "use crate::monitor::{text, findings::{self as later}};"),
            ("monitor::model::build", "fn f() { super::super::cli::main(); }"),
            (
                "monitor::model::build",
                "use crate::monitor as root; fn f() { format!(\"{}\", root::cli::X); }",
            ),
            ("channel::floors", "mod inner { use super::super::super::allocator::Stats; }"),
        ],
    );
}

#[test]
fn the_driver_proc_and_ptrace_are_reached_only_from_their_own_layers() {
    check(
        is_restricted,
        &[
            ("monitor::source::local", "use nvml_wrapper_sys::bindings::*;"),
            ("monitor::source::local", "fn f() { unsafe { libc::dlopen(NAME, 0) }; }"),
            ("monitor::source::local", "unsafe extern \"C\" { fn dlsym(); }"),
            ("monitor::source::local", "fn f() { crate::allocator::loader::symbol(); }"),
            ("monitor::smi", "use cudarc::driver as cuda;"),
            ("monitor::output", "use crate::monitor::nvml::NvmlError;"),
            ("monitor::cli", "fn f() { crate::monitor::proc::PROC.path(1, \"stat\"); }"),
            ("monitor::source::recording", "use sysinfo::System;"),
            ("monitor::source::local", "fn f() { std::fs::read(format!(\"/proc/{pid}/stat\")); }"),
            ("monitor::agent::seccomp", "use libc as c; fn f() { c::ptrace(); }"),
        ],
    );
}

#[test]
fn the_model_and_the_findings_do_no_io_and_read_no_clock() {
    check(
        is_impure,
        &[
            ("monitor::model", "use std::time; fn f() { time::Instant::now(); }"),
            ("monitor::model", "use std::time::*; fn f() { SystemTime::now(); }"),
            ("monitor::findings", "fn f() { crate::channel::unix_ms(); }"),
            ("monitor::sample", "use std::{collections::HashMap, fs::File};"),
        ],
    );
}

#[test]
fn no_folders_use_each_other_in_a_circle() {
    let mut sources = sources();
    assert_eq!(circles(&Crate::of(&sources)), [""; 0]);
    for (module, other) in [("monitor::source::local", "remote"), ("monitor::source::remote", "local")] {
        *sources.get_mut(module).unwrap() += &format!("fn f() {{ super::{other}::f(); }}");
    }
    let expected = ["monitor::source::local is on a circle", "monitor::source::remote is on a circle"];
    assert_eq!(circles(&Crate::of(&sources)), expected);
}
