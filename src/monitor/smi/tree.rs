//! The tree that `-q` prints, and its two forms: the indented text, and XML.
//!
//! `log` builds it. A node with no label is not in the text, and one with no tag is not in the XML. The children
//! of a group with no label stand in its place.

use std::io;

use quick_xml::Writer;
use quick_xml::events::BytesText;

use super::value::{Cell, Value, shown};

/// Where the colon stands in most lines, and in those of a process.
const COLUMN: usize = 55;
const NARROW_COLUMN: usize = 42;

pub struct Node {
    pub label: &'static str,
    pub tag: &'static str,
    pub content: Content,
}

pub enum Content {
    /// A reading, and what follows it if it has a value.
    Value(Cell, String),
    Group(Vec<Node>),
    /// A group whose text says "None" when it is empty.
    List(Vec<Node>),
    /// A group whose text has its colons further left.
    Narrow(Vec<Node>),
    /// The word "None" on a line of its own, which only the XML has.
    Nothing,
}

impl Node {
    pub fn new(label: &'static str, tag: &'static str, content: Content) -> Self {
        Self { label, tag, content }
    }

    pub fn value(label: &'static str, tag: &'static str, cell: Cell, suffix: &str) -> Self {
        Self::new(label, tag, Content::Value(cell, suffix.into()))
    }

    pub fn group(label: &'static str, tag: &'static str, children: Vec<Self>) -> Self {
        Self::new(label, tag, Content::Group(children))
    }
}

pub fn text(nodes: &[Node], depth: usize) -> String {
    lines(nodes, depth, COLUMN)
}

fn lines(nodes: &[Node], depth: usize, column: usize) -> String {
    let node = |node: &Node| {
        let label = format!("{}{}", "    ".repeat(depth), node.label);
        match &node.content {
            Content::Narrow(children) => lines(children, depth, NARROW_COLUMN),
            Content::Group(children) if node.label.is_empty() => lines(children, depth, column),
            Content::Nothing => String::new(),
            _ if node.label.is_empty() => String::new(),
            Content::Value(cell, suffix) => format!("{label:<column$}: {}\n", shown(cell.clone(), suffix)),
            Content::List(children) if children.is_empty() => format!("{label:<column$}: None\n"),
            Content::Group(children) | Content::List(children) => {
                format!("{label}\n{}", lines(children, depth + 1, column))
            }
        }
    };
    nodes.iter().map(node).collect()
}

/// The document of one `kind`, with each GPU under its bus id.
pub fn xml(kind: &str, head: &[Node], gpus: &[(String, Vec<Node>)]) -> String {
    let prologue =
        format!("<?xml version=\"1.0\" ?>\n<!DOCTYPE nvidia_smi_log SYSTEM \"nvsmi_{kind}_v13.dtd\">\n");
    let mut writer = Writer::new_with_indent(prologue.into_bytes(), '\t', 1);
    let written = writer.create_element("nvidia_smi_log").write_inner_content(|writer| {
        elements(writer, head)?;
        for (id, nodes) in gpus {
            let gpu = writer.create_element("gpu").with_attribute(("id", id.as_str()));
            gpu.write_inner_content(|writer| elements(writer, nodes))?.get_mut().push(b'\n');
        }
        Ok(())
    });
    written.expect("writing to memory cannot fail");
    // XML has no way to write these two characters, which a process may have in its name.
    String::from_utf8_lossy(writer.get_ref()).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}") + "\n"
}

fn elements(writer: &mut Writer<Vec<u8>>, nodes: &[Node]) -> io::Result<()> {
    for node in nodes.iter().filter(|node| !node.tag.is_empty()) {
        let element = writer.create_element(node.tag);
        match &node.content {
            Content::Value(Ok(Value::Hex(bits, digits)), _) => {
                element.write_text_content(BytesText::new(&format!("{bits:0digits$X}")))
            }
            Content::Value(cell, suffix) => {
                element.write_text_content(BytesText::new(&shown(cell.clone(), suffix)))
            }
            Content::Nothing => element.write_text_content(BytesText::new("\n\t\t\tNone\n\t\t")),
            Content::Group(children) | Content::List(children) | Content::Narrow(children) => {
                element.write_inner_content(|writer| elements(writer, children))
            }
        }?;
    }
    Ok(())
}
