//! Outputs other than the screen, and the columns that they share with it.

pub mod ascii;
pub mod bar;
pub mod columns;
pub mod gpu;
pub mod holders;
pub mod json;
pub mod metrics;
pub mod selection;
pub mod serve;
pub mod smi;
pub mod table;
