//! The exporter: samples the machine at a steady pace, and answers scrapes from the latest sample.
//!
//! Sampling and answering share nothing else, so neither a hung driver nor a slow client holds up the other.

mod http;

use std::io;
use std::net::TcpListener;
use std::sync::OnceLock;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use hyper::body::Bytes;
use tokio::sync::watch;

use crate::monitor::model::Look;
use crate::monitor::output::metrics;
use crate::monitor::source::{sleep, ticks};

/// Nobody is watching a screen, so a driver that is only slow is waited for, and not called hung.
pub const READING_TIMEOUT: Duration = Duration::from_secs(5);
/// A sample that is this much overdue is no longer served. A hung driver delays one by less.
const OVERDUE: Duration = Duration::from_secs(10);
/// How long the first scrapes are kept waiting for the first sample.
const FIRST_SAMPLE: Duration = Duration::from_secs(4);

struct Latest {
    look: Look,
    taken: Instant,
    /// Written for the first scrape that wants it, and shared with the rest.
    page: OnceLock<Bytes>,
}

pub struct Exporter {
    pace: Duration,
    latest: watch::Sender<Option<Latest>>,
    server: JoinHandle<io::Result<()>>,
}

impl Exporter {
    /// Calls `ready` as it begins to answer. `pace` is the time that will pass between samples.
    pub fn start(
        listener: TcpListener,
        pace: Duration,
        ready: impl FnOnce() + Send + 'static,
    ) -> io::Result<Self> {
        let (latest, mut seen) = watch::channel(None);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let serve = async move {
            if let Ok(Err(_no_driver)) = tokio::time::timeout(FIRST_SAMPLE, seen.changed()).await {
                return Ok(());
            }
            ready();
            http::serve(listener, move || page(seen.borrow().as_ref(), pace + OVERDUE)).await
        };
        let server =
            std::thread::Builder::new().name("http".into()).spawn(move || runtime.block_on(serve))?;
        Ok(Self { pace, latest, server })
    }

    /// Serves what `look` gives, again and again. Returns only if the server fails.
    pub fn feed(self, look: impl Fn() -> Look) -> io::Error {
        for () in ticks(self.pace, sleep).take_while(|()| !self.server.is_finished()) {
            let latest = Latest { look: look(), taken: Instant::now(), page: OnceLock::new() };
            self.latest.send_replace(Some(latest));
        }
        self.server.join().ok().and_then(Result::err).unwrap_or(io::Error::other("its thread ended"))
    }
}

fn page(latest: Option<&Latest>, oldest: Duration) -> Bytes {
    match latest.filter(|latest| latest.taken.elapsed() < oldest) {
        Some(latest) => latest.page.get_or_init(|| metrics::page(Some(&latest.look)).into()).clone(),
        None => metrics::page(None).into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::monitor::scene::Scene;

    #[test]
    fn an_overdue_sample_is_not_served() {
        let latest = Latest { look: Scene::new(1).look(), taken: Instant::now(), page: OnceLock::new() };
        let has_figures =
            |oldest| str::from_utf8(&page(Some(&latest), oldest)).unwrap().contains("used_bytes");
        assert_eq!([Duration::MAX, Duration::ZERO].map(has_figures), [true, false]);
    }
}
