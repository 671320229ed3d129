//! The allocator's public API, over the stand-in CUDA driver.

// These tests launch kernels, fork, and call the stand-in's hooks.
#![allow(unsafe_code)]

mod buffers;
mod capture;
mod channel;
mod driver_pool;
mod examples;
mod monitor;
mod paging;
mod standin;
#[path = "../support/standins.rs"]
mod standins;
mod streams;
mod threads;
mod views;
