//! The native part: a small library in a job, which counts the GPU memory that the CUDA driver asks of the kernel.
//!
//! `slot` points libcuda's import of `ioctl` at `hook`. That passes each request on, reads the answer through
//! `requests`, finds out who asked through `origin`, and has `book` count it in the `ledger`, which monitors read.
//! `failure` and `sharing` deal with a request that is refused.
//!
//! It runs inside the driver, under locks that it cannot see. So once it has started it takes no lock of the loader,
//! the C library or Python, never calls `malloc`, and cannot panic. `build.rs` compiles it without the standard library,
//! so that it loads on any glibc.
#![no_std]
#![deny(unsafe_code, clippy::undocumented_unsafe_blocks, clippy::indexing_slicing)]

mod blocks;
mod book;
mod elf;
mod failure;
mod helper;
mod hook;
#[allow(dead_code)]
#[path = "../src/channel/ledger.rs"]
mod layout;
mod ledger;
mod line_tables;
mod maps;
mod memory;
mod names;
mod origin;
mod python;
mod requests;
mod sharing;
mod slot;
mod stack;
mod start;
mod sys;
mod unwind;
