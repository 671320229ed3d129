//! `--query-gpu` and the other queries: the chosen `fields`, with a line for each GPU or process.

use super::exit::{Exit, USAGE};
use super::field::{self, Field, OfApp, OfGpu, Table};
use super::fields;
use super::gpu::Gpu;
use super::processes;
use super::value::{Cell, Gap};

pub struct Query<R: 'static> {
    fields: Vec<&'static Field<R>>,
    header: bool,
    units: bool,
}

impl<R> Query<R> {
    pub fn new(known: &'static Table<R>, names: &str, format: Option<&str>) -> Result<Self, Exit> {
        let mut query = Self { fields: Vec::new(), header: true, units: true };
        for modifier in format.unwrap_or("csv").split(',') {
            match modifier {
                "csv" => {}
                "noheader" => query.header = false,
                "nounits" => query.units = false,
                _ => return Err(Exit::theirs(USAGE, "Format modifier is not recognized.\n")),
            }
        }
        for name in names.strip_suffix(',').unwrap_or(names).split(',') {
            let found = field::listed(known).find(|field| field.names().any(|known| known == name));
            query.fields.push(found.ok_or_else(|| unknown(name, names))?);
        }
        Ok(query)
    }

    pub fn header(&self) -> String {
        let title = |field: &Field<R>| match field.unit {
            "" => field.name().into(),
            unit => format!("{} [{unit}]", field.name()),
        };
        if self.header { self.join(title) } else { String::new() }
    }

    fn row(&self, read: impl Fn(&R) -> Cell) -> String {
        self.join(|field| match read(&field.read) {
            Ok(value) if self.units && !field.unit.is_empty() => format!("{value} {}", field.unit),
            Ok(value) => value.to_string(),
            Err(gap @ Gap::Absent) => gap.to_string(),
            Err(gap) => format!("[{gap}]"),
        })
    }

    fn join(&self, cell: impl Fn(&Field<R>) -> String) -> String {
        self.fields.iter().map(|field| cell(field)).collect::<Vec<_>>().join(", ") + "\n"
    }
}

/// A newer driver may have the field, but its program cannot answer a query that also has one of ours.
fn unknown(name: &str, names: &str) -> Exit {
    let exit = Exit::theirs(USAGE, format!("Field \"{name}\" is not a valid field to query.\n\n"));
    if names.split(',').any(|name| fields::OURS.contains(&name)) { exit } else { exit.unless_real() }
}

pub fn gpus(query: &Query<OfGpu>, gpus: &[Gpu]) -> String {
    gpus.iter().map(|gpu| query.row(|read| read(gpu))).collect()
}

pub fn apps(query: &Query<OfApp>, gpus: &[Gpu]) -> String {
    let mut text = String::new();
    for gpu in gpus {
        for process in processes::or_fail(gpu, processes::computing(gpu)) {
            text += &query.row(|read| read(gpu, &process));
        }
    }
    text
}
