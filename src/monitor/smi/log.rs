//! `-q`: which parts of the `layout` a command line asks for, and the heading above them.

use itertools::Itertools;

use super::exit::{Exit, USAGE};
use super::gpu::Gpu;
use super::layout::{PARTS, Shown};
use super::outline::{self, Form};
use super::session::Session;
use super::time::local_time;
use super::tree::{self, Content, Node};
use super::value::{Gap, count, shown, text};
use crate::channel::unix_ms;

const TITLE: &str = "\n==============NVSMI LOG==============\n\n";

pub struct Log {
    form: Form,
    /// The sections that `-d` named.
    sections: Option<Vec<String>>,
}

impl Log {
    pub fn new(form: Form, display: Option<&str>) -> Result<Self, Exit> {
        let sections: Option<Vec<String>> =
            display.map(|names| names.split_terminator(',').map(str::to_uppercase).collect());
        let is_known = |name: &String| !name.is_empty() && PARTS.iter().any(|(section, ..)| section == name);
        if sections.as_ref().is_some_and(|names| names.is_empty() || !names.iter().all(is_known)) {
            return Err(Exit::theirs(USAGE, "Failed to parse --display/-d flags\n").unless_real());
        }
        Ok(Self { form, sections })
    }

    pub fn of_gpus(&self, gpus: &[Gpu]) -> String {
        if self.sections.is_none() {
            gpus.iter().for_each(Gpu::start_traffic);
        }
        let session = gpus[0].session;
        let attached = Node::value("Attached GPUs", "attached_gpus", count(session.library.count), "");
        let trees: Vec<_> =
            gpus.iter().map(|gpu| (shown(gpu.read("pci.bus_id"), ""), self.tree(gpu))).collect();
        self.print("device", session, vec![attached], &trees)
    }

    /// `-q -u`, on a machine with no S-class enclosure.
    pub fn of_units(&self, session: &Session) -> String {
        let summary = vec![
            Node::value("HIC Info", "", Err(Gap::Unavailable), ""),
            Node::new("", "hic_info", Content::List(Vec::new())),
            Node::value("Attached Units", "attached_units", count(0_u32), ""),
        ];
        self.print("unit", session, summary, &[])
    }

    fn tree(&self, gpu: &Gpu) -> Vec<Node> {
        let parts = PARTS.iter().filter(|(section, shown, _)| match &self.sections {
            Some(sections) => sections.iter().any(|name| name == section),
            None => *shown == Shown::Always || self.form == Form::Xml,
        });
        // The PCIe rates come early and take 20 ms to measure, so the parts after them are read meanwhile.
        let built: Vec<_> =
            parts.rev().map(|(.., entries)| outline::build(entries, gpu, self.form)).collect();
        built.into_iter().rev().flatten().collect()
    }

    fn print(
        &self,
        kind: &str,
        session: &Session,
        summary: Vec<Node>,
        gpus: &[(String, Vec<Node>)],
    ) -> String {
        let mut head = vec![
            Node::value("Timestamp", "timestamp", text(local_time(unix_ms(), c"%c")), ""),
            Node::value("Driver Version", "driver_version", session.driver(), ""),
            Node::value("CUDA Version", "cuda_version", session.cuda(), ""),
        ];
        if self.form == Form::Xml {
            head.extend(summary);
            return tree::xml(kind, &head, gpus);
        }
        let gpus = gpus.iter().map(|(id, nodes)| format!("GPU {id}\n{}", tree::text(nodes, 1))).join("\n");
        format!("{TITLE}{}\n{}{gpus}\n", tree::text(&head, 0), tree::text(&summary, 0))
    }
}
