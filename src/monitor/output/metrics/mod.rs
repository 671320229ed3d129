//! The page that Prometheus scrapes. Its names and labels are a contract: add to them, and rename none.
//!
//! A figure that is unknown or no longer fresh has no series. No command line or free text from a
//! finding goes on the page, since anyone who can reach the port may read it.

mod findings;
mod gpus;
mod page;
mod processes;
#[cfg(test)]
mod tests;

use self::page::{Labels, Page};
use crate::monitor::model::Look;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// `look` is `None` when there is no recent sample.
pub fn page(look: Option<&Look>) -> String {
    let (mut page, none) = (Page::default(), Labels::default());
    let version = none.with("version", env!("CARGO_PKG_VERSION"));
    page.add("build_info", "The exporter's version.", &version, 1);
    page.add("up", "1 if there is a recent sample.", &none, look.is_some());
    if let Some(look) = look {
        let sample = &look.model.sample;
        let time = sample.time_ms as f64 / 1e3;
        page.add("sample_timestamp_seconds", "When the sample was taken.", &none, time);
        let versions =
            none.maybe("driver", sample.host.driver.as_ref()).maybe("cuda", sample.host.cuda.as_ref());
        page.add("driver_info", "The driver's version, and the newest CUDA that it runs.", &versions, 1);
        gpus::add(&mut page, &look.model);
        processes::add(&mut page, &look.model);
        findings::add(&mut page, look);
    }
    page.text()
}
