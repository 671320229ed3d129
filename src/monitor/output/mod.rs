//! Outputs other than the screen, and the columns that they share with it.
//!
//! Each reads a `Look` or a step of an action, and returns text, which `cli` prints.

pub mod actions;
pub mod ascii;
pub mod bar;
pub mod columns;
mod commands;
pub mod flame;
pub mod gpu;
pub mod grid;
pub mod holders;
pub mod hosts;
pub mod json;
pub mod metrics;
pub mod oom;
pub mod other;
pub mod peak;
pub mod peaks;
pub mod selection;
pub mod serve;
pub mod table;
