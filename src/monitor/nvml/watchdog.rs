//! Keeps a hung driver from hanging its caller: the calls run on a thread, and the caller waits with a timeout.
//!
//! A stuck thread cannot be stopped, so it is left to answer late or to end with the process. `source::local` keeps
//! one worker for each GPU, and `smi` one for its whole report.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

pub struct Worker<T> {
    questions: Sender<()>,
    answers: Receiver<T>,
}

impl<T: Send + 'static> Worker<T> {
    /// Runs `work` for each question. It is given the function to answer with, so that it can go on
    /// afterwards with what nobody should wait for.
    pub fn spawn(mut work: impl FnMut(&dyn Fn(T)) + Send + 'static) -> std::io::Result<Self> {
        let ((questions, asked), (answer, answers)) = (mpsc::channel(), mpsc::channel());
        let serve = move || asked.iter().for_each(|()| work(&|value| drop(answer.send(value))));
        std::thread::Builder::new().name("nvml".into()).spawn(serve).map(|_| Self { questions, answers })
    }

    /// Returns false if the thread has died.
    pub fn ask(&self) -> bool {
        self.questions.send(()).is_ok()
    }

    pub fn answer(&self, timeout: Duration) -> Result<T, RecvTimeoutError> {
        self.answers.recv_timeout(timeout)
    }

    /// Asks, and waits for as long as `progress` rises at least once in each `timeout`. Without persistence
    /// mode each GPU takes seconds to open, which is slow and not hung.
    pub fn call(&self, timeout: Duration, progress: fn() -> usize) -> Result<T, RecvTimeoutError> {
        self.ask();
        let (mut reached, mut progressed) = (0, Instant::now());
        while progressed.elapsed() < timeout {
            match self.answer(Duration::from_millis(200)) {
                Err(RecvTimeoutError::Timeout) => {}
                outcome => return outcome,
            }
            if let Some(further) = Some(progress()).filter(|&now| now > reached) {
                (reached, progressed) = (further, Instant::now());
            }
        }
        Err(RecvTimeoutError::Timeout)
    }
}
