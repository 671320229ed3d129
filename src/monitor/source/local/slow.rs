//! Runs look-ups that may never return on a bounded set of threads.
//!
//! Reading a command line or a job's memory blocks while that process is stuck in the driver. A sample then
//! goes ahead without the answer, which is delivered with a later one.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

const MOST_THREADS: usize = 16;
/// After this long with no answer, the threads are taken to be stuck and another is started.
const STALL: Duration = Duration::from_millis(20);
/// After this long with no answer, a sample goes ahead without the rest.
const TIMEOUT: Duration = Duration::from_millis(250);

/// A look-up, and later its answer, goes with the number of the batch that asked for it.
type Task<T> = (u64, Box<dyn FnOnce() -> T + Send>);

pub struct Lookups<T> {
    tasks: Sender<Task<T>>,
    queue: Arc<Mutex<Receiver<Task<T>>>>,
    answer: Sender<(u64, T)>,
    answers: Receiver<(u64, T)>,
    threads: usize,
    batch: u64,
    in_batch: usize,
    unanswered: usize,
}

impl<T> Default for Lookups<T> {
    fn default() -> Self {
        let (tasks, queue) = mpsc::channel();
        let (answer, answers) = mpsc::channel();
        let queue = Arc::new(Mutex::new(queue));
        Self { tasks, queue, answer, answers, threads: 0, batch: 0, in_batch: 0, unanswered: 0 }
    }
}

impl<T: Send + 'static> Lookups<T> {
    pub fn start(&mut self, task: impl FnOnce() -> T + Send + 'static) {
        if self.threads == 0 {
            self.add_thread();
        }
        self.in_batch += 1;
        self.unanswered += 1;
        // The queue's other end lives in `self`.
        let _ = self.tasks.send((self.batch, Box::new(task)));
    }

    /// For a batch that is slow by its nature, and not because it is stuck.
    pub fn widen(&mut self, threads: usize) {
        for _ in self.threads..threads.min(MOST_THREADS) {
            self.add_thread();
        }
    }

    /// Waits for what was started since the last call, while answers keep coming. Older look-ups
    /// are not waited for again, and their answers are included when they come.
    pub fn finish(&mut self) -> Vec<T> {
        let mut done = Vec::new();
        let mut last_answer = Instant::now();
        loop {
            let waiting = self.in_batch > 0 && last_answer.elapsed() < TIMEOUT;
            match self.answers.recv_timeout(if waiting { STALL } else { Duration::ZERO }) {
                Ok((batch, answer)) => {
                    self.in_batch -= usize::from(batch == self.batch);
                    self.unanswered -= 1;
                    last_answer = Instant::now();
                    done.push(answer);
                }
                Err(RecvTimeoutError::Timeout) if waiting => {
                    if self.threads < self.unanswered.min(MOST_THREADS) {
                        self.add_thread();
                    }
                }
                Err(_) => break,
            }
        }
        (self.batch, self.in_batch) = (self.batch + 1, 0);
        done
    }

    fn add_thread(&mut self) {
        let (queue, answer) = (Arc::clone(&self.queue), self.answer.clone());
        let next = move || queue.lock().ok()?.recv().ok();
        let work = move || {
            while let Some((batch, task)) = next() {
                let _ = answer.send((batch, task()));
            }
        };
        self.threads += usize::from(std::thread::Builder::new().name("lookup".into()).spawn(work).is_ok());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stuck_lookup_delays_no_other_and_is_delivered_late() {
        let (release, stuck) = mpsc::channel::<()>();
        let mut lookups = Lookups::default();
        lookups.start(move || stuck.recv().map_or("late", |()| "late"));
        lookups.start(|| "prompt");
        let mut next = || std::iter::repeat_with(|| lookups.finish()).find(|done| !done.is_empty());
        assert_eq!(next().unwrap(), ["prompt"]);
        drop(release);
        assert_eq!(next().unwrap(), ["late"]);
    }
}
