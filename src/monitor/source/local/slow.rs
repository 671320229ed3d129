//! Runs look-ups that may never return on a bounded set of threads.
//!
//! Reading a command line or a job's memory blocks while that process is stuck in the driver. A sample then
//! goes ahead without the answer, which is delivered with a later one.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

const MOST_THREADS: usize = 16;
/// After this long with no answer, the threads are taken to be stuck and another is started.
const STALL: Duration = Duration::from_millis(20);
/// After this long with no answer, a sample goes ahead without the rest.
const TIMEOUT: Duration = Duration::from_millis(250);

pub struct Lookups<T>(Arc<Shared<T>>);

struct Shared<T> {
    queue: Mutex<Queue<T>>,
    has_task: Condvar,
    /// Rung once for a whole batch.
    is_answered: Condvar,
}

type Task<T> = Box<dyn FnOnce() -> T + Send>;

struct Queue<T> {
    /// Each with the number of the batch that asked for it.
    tasks: VecDeque<(u64, Task<T>)>,
    answers: Vec<T>,
    batch: u64,
    /// How many of the present batch have no answer yet.
    awaited: usize,
    threads: usize,
    /// One thread stays between batches, until the owner has gone.
    has_idle_thread: bool,
    is_closed: bool,
}

impl<T> Default for Lookups<T> {
    fn default() -> Self {
        let (tasks, answers, batch, awaited, threads, has_idle_thread, is_closed) = Default::default();
        let queue = Queue { tasks, answers, batch, awaited, threads, has_idle_thread, is_closed };
        Self(Arc::new(Shared { queue: queue.into(), has_task: Condvar::new(), is_answered: Condvar::new() }))
    }
}

impl<T> Drop for Lookups<T> {
    fn drop(&mut self) {
        self.0.queue.lock().is_closed = true;
        self.0.has_task.notify_one();
    }
}

impl<T: Send + 'static> Lookups<T> {
    /// It waits for `start` or `finish`, since waking a thread for each would cost more than most look-ups.
    pub fn add(&mut self, task: impl FnOnce() -> T + Send + 'static) {
        let mut queue = self.0.queue.lock();
        let batch = queue.batch;
        queue.tasks.push_back((batch, Box::new(task)));
        queue.awaited += 1;
    }

    /// Sets to work on what has been added. Several threads are for a batch that is slow by its nature.
    pub fn start(&mut self, threads: usize) {
        let mut queue = self.0.queue.lock();
        for _ in queue.threads.min(1)..threads {
            self.add_thread(&mut queue);
        }
        let must_wake = queue.has_idle_thread && !queue.tasks.is_empty();
        drop(queue);
        if must_wake {
            self.0.has_task.notify_one();
        }
    }

    /// Waits for what was added since the last call, while answers keep coming. Older look-ups
    /// are not waited for again, and their answers are included when they come.
    pub fn finish(&mut self) -> Vec<T> {
        self.start(1);
        let mut queue = self.0.queue.lock();
        let mut last_answer = Instant::now();
        while queue.awaited > 0 && last_answer.elapsed() < TIMEOUT {
            let before = queue.answers.len();
            self.0.is_answered.wait_for(&mut queue, STALL);
            if queue.answers.len() > before {
                last_answer = Instant::now();
            } else {
                self.add_thread(&mut queue);
            }
        }
        (queue.batch, queue.awaited) = (queue.batch + 1, 0);
        std::mem::take(&mut queue.answers)
    }

    fn add_thread(&self, queue: &mut Queue<T>) {
        if queue.threads < MOST_THREADS && !queue.tasks.is_empty() {
            let shared = Arc::clone(&self.0);
            let started = std::thread::Builder::new().name("lookup".into()).spawn(move || shared.serve());
            queue.threads += usize::from(started.is_ok());
        }
    }
}

impl<T> Shared<T> {
    fn serve(&self) {
        let mut queue = self.queue.lock();
        loop {
            if let Some((batch, task)) = queue.tasks.pop_front() {
                drop(queue);
                let answer = task();
                queue = self.queue.lock();
                queue.answers.push(answer);
                queue.awaited -= usize::from(batch == queue.batch);
                if queue.awaited == 0 {
                    self.is_answered.notify_one();
                }
            } else if queue.has_idle_thread || queue.is_closed {
                queue.threads -= 1;
                return;
            } else {
                queue.has_idle_thread = true;
                self.has_task.wait(&mut queue);
                queue.has_idle_thread = false;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_stuck_lookup_delays_no_other_and_is_delivered_late() {
        let (release, stuck) = mpsc::channel::<()>();
        let mut lookups = Lookups::default();
        lookups.add(move || stuck.recv().map_or("late", |()| "late"));
        lookups.add(|| "prompt");
        let mut next = || std::iter::repeat_with(|| lookups.finish()).find(|done| !done.is_empty());
        assert_eq!(next().unwrap(), ["prompt"]);
        drop(release);
        assert_eq!(next().unwrap(), ["late"]);
    }
}
