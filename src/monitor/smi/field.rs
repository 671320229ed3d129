//! What a field is: its names, its unit, its help and how to read it.
//!
//! `fields` puts the tables together from its own rows and those of `board`, `health` and `power`.

use super::gpu::Gpu;
use super::value::Cell;
use crate::monitor::nvml::Process;

pub type OfGpu = fn(&Gpu) -> Cell;
pub type OfApp = fn(&Gpu, &Process) -> Cell;

/// Fields in groups, so that a macro or another file can write a group. Only their order matters.
pub type Table<R> = [&'static [Field<R>]];

pub struct Field<R> {
    /// The name in the header, then its aliases, with spaces between.
    names: &'static str,
    pub unit: &'static str,
    /// It is empty for a field that only `-q` shows.
    pub help: &'static str,
    pub read: R,
}

impl<R> Field<R> {
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.names.split(' ')
    }

    pub fn name(&self) -> &'static str {
        self.names().next().unwrap_or_default()
    }
}

/// The fields that a query may name.
pub fn listed<R>(fields: &'static Table<R>) -> impl Iterator<Item = &'static Field<R>> {
    fields.iter().copied().flatten().filter(|field| !field.help.is_empty())
}

pub const fn field<R>(names: &'static str, unit: &'static str, help: &'static str, read: R) -> Field<R> {
    Field { names, unit, help, read }
}

/// A field that `-q` shows, and that nvidia-smi's queries have no name for.
pub const fn unlisted(name: &'static str, unit: &'static str, read: OfGpu) -> Field<OfGpu> {
    field(name, unit, "", read)
}
