//! The language in which `layout` describes `-q`, and how an outline becomes a `tree` for one GPU.
//!
//! An entry that the chosen form would not print is not read.

use super::fields;
use super::gpu::Gpu;
use super::tree::{Content, Node};
use super::value::Gap;

type Test = fn(&Gpu) -> bool;

pub enum Entry {
    /// A label, a tag and a field, and what follows the value if that is not the field's unit.
    Item(&'static str, &'static str, &'static str, Option<&'static str>),
    Group(&'static str, &'static str, &'static [Entry]),
    /// A label and a tag for a part whose shape depends on what the driver says.
    Made(&'static str, &'static str, fn(&Gpu) -> Content),
    /// The first entries if the test holds, and else the second.
    Either(Test, &'static [Entry], &'static [Entry]),
    /// Entries whose values are all N/A unless the test holds.
    Blank(Test, &'static [Entry]),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Text,
    Xml,
}

pub const fn item(label: &'static str, tag: &'static str, field: &'static str) -> Entry {
    Entry::Item(label, tag, field, None)
}

pub const fn suffixed(
    label: &'static str,
    tag: &'static str,
    field: &'static str,
    suffix: &'static str,
) -> Entry {
    Entry::Item(label, tag, field, Some(suffix))
}

pub fn build(entries: &[Entry], gpu: &Gpu, form: Form) -> Vec<Node> {
    nodes(entries, gpu, form, false)
}

fn nodes(entries: &[Entry], gpu: &Gpu, form: Form, is_blank: bool) -> Vec<Node> {
    let within = |entries| nodes(entries, gpu, form, is_blank);
    let entry = |entry: &Entry| match *entry {
        Entry::Item("", ..) if form == Form::Text => Vec::new(),
        Entry::Item(_, "", ..) | Entry::Made(_, "", _) if form == Form::Xml => Vec::new(),
        Entry::Item(label, tag, name, suffix) => {
            let field = fields::named(name);
            let unit = if field.unit.is_empty() { String::new() } else { format!(" {}", field.unit) };
            let cell = if is_blank { Err(Gap::Unavailable) } else { (field.read)(gpu) };
            vec![Node::value(label, tag, cell, suffix.unwrap_or(&unit))]
        }
        Entry::Group(label, tag, entries) => vec![Node::group(label, tag, within(entries))],
        Entry::Made(label, tag, make) => vec![Node::new(label, tag, make(gpu))],
        Entry::Either(test, first, second) => within(if test(gpu) { first } else { second }),
        Entry::Blank(test, entries) => nodes(entries, gpu, form, is_blank || !test(gpu)),
    };
    entries.iter().flat_map(entry).collect()
}
