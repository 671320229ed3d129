//! The monitor's side of a job's channel, whose byte layout is in `crate::channel`.
//!
//! The collector reads a job's state through `descriptor`. Actions put requests through `mailbox`, and get
//! `replies`. `ledger` reads what the native part has counted. Nothing that a job writes is trusted.

pub mod descriptor;
pub mod ledger;
pub mod mailbox;
pub mod replies;
pub mod view;
