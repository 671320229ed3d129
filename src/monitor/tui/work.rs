//! Runs each step of an action on a thread of its own, so that the screen never waits for a job or a host.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::monitor::action::pipeline::Pipeline;
use crate::monitor::action::{Call, Reply};

#[derive(Default)]
pub struct Worker {
    started: u64,
    /// The number of the step that the screen is waiting for, or 0.
    awaited: Arc<AtomicU64>,
}

impl Worker {
    pub fn start(
        &mut self,
        pipeline: &Arc<Pipeline>,
        call: Call,
        finish: impl FnOnce(Reply) + Send + 'static,
    ) {
        self.started += 1;
        let (number, pipeline, awaited) = (self.started, Arc::clone(pipeline), Arc::clone(&self.awaited));
        awaited.store(number, Ordering::Relaxed);
        std::thread::spawn(move || {
            finish(pipeline.call(call, &|| awaited.load(Ordering::Relaxed) == number))
        });
    }

    /// Tells the step under way, if there is one, that nobody is waiting for it.
    pub fn cancel(&self) {
        self.awaited.store(0, Ordering::Relaxed);
    }
}
