//! The real executable, with real processes, over the stand-in drivers.

mod exporter;
mod job;
mod namespaces;
#[path = "../support/standins.rs"]
mod standins;
mod terminal;
mod world;

mod advice;
mod agent;
mod attach;
mod attach_harm;
mod attach_survival;
mod channel;
mod clean;
mod driver;
mod empty_cache;
mod endurance;
mod filters;
mod findings;
mod fleet;
mod holders;
mod host;
mod hosts;
mod kill;
mod look_alikes;
mod manuals;
mod oom;
mod orphans;
mod peek;
mod peek_wheels;
mod pick;
mod plugged;
mod python;
mod real_libraries;
mod recordings;
mod screen;
mod serve;
mod smi;
mod ssh;
mod strays;
mod unknown;
mod users;
mod wheel;
mod working_orphans;
mod writers;
