//! Keeps a hung driver from hanging the monitor.
//!
//! Each GPU has one thread. A GPU whose thread is stuck keeps its last reading, with its age, and
//! is not asked again until it answers, so the others go on and no threads pile up.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use super::nvml::{self, Library, Reader};
use super::{Setup, procfs};
use crate::sample::Gpu;
use crate::text::Text;
use crate::units::span;

/// With nothing to show yet it is worth waiting longer.
const FIRST_PATIENCE: Duration = Duration::from_secs(3);

/// There is no usable driver. The message names the cause and the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}. To see vramscope without a GPU, run `vramscope --demo`")]
pub struct NoDriver(String);

pub struct Driver {
    pub version: Option<Text>,
    pub cuda: Option<Text>,
    reading_patience: Duration,
    gpus: Vec<Slot>,
    readings: Receiver<Gpu>,
}

struct Slot {
    ask: Sender<()>,
    busy: bool,
    last: Gpu,
    answered: Option<Instant>,
    asked: Instant,
}

impl Driver {
    /// Waits for the driver to start, for as long as it shows progress at least every `patience`.
    pub fn start(Setup { patience, reading_patience, sensors, .. }: Setup) -> Result<Self, NoDriver> {
        let library = load(patience).map_err(NoDriver)?;
        let (report, readings) = mpsc::channel();
        let mut gpus = Vec::new();
        for index in 0..library.count {
            let (ask, asked) = mpsc::channel();
            let (nvml, report) = (library.nvml, report.clone());
            spawn(move || {
                let mut reader = Reader::new(nvml, index, sensors);
                while asked.recv().is_ok() && report.send(reader.read()).is_ok() {
                    reader.between_readings();
                }
            })
            .map_err(NoDriver)?;
            let last = Gpu { index, ..Gpu::default() };
            gpus.push(Slot { ask, busy: false, last, answered: None, asked: Instant::now() });
        }
        Ok(Self { version: library.driver, cuda: library.cuda, reading_patience, gpus, readings })
    }

    pub fn read(&mut self) -> Vec<Gpu> {
        // A late answer is as old as its question, so it is set aside and the GPU asked again.
        while let Ok(gpu) = self.readings.try_recv() {
            self.store(gpu);
        }
        let now = Instant::now();
        let mut deadline = now + self.reading_patience;
        for slot in self.gpus.iter_mut().filter(|slot| !slot.busy) {
            (slot.busy, slot.asked) = (slot.ask.send(()).is_ok(), now);
            if slot.answered.is_none() {
                deadline = deadline.max(now + FIRST_PATIENCE);
            }
        }
        while self.gpus.iter().any(|slot| slot.busy && slot.asked == now) {
            let Ok(gpu) = self.readings.recv_timeout(deadline.saturating_duration_since(Instant::now()))
            else {
                break;
            };
            self.store(gpu);
        }
        self.gpus.iter().map(|slot| slot.reading(now)).collect()
    }

    fn store(&mut self, gpu: Gpu) {
        let slot = &mut self.gpus[gpu.index as usize];
        (slot.busy, slot.answered, slot.last) = (false, Some(slot.asked), gpu);
    }
}

impl Slot {
    fn reading(&self, asked: Instant) -> Gpu {
        if self.answered == Some(asked) {
            return self.last.clone();
        }
        let age = self.answered.unwrap_or(self.asked).elapsed().as_millis() as u64;
        crate::debug_log::once(
            module_path!(),
            format_args!("GPU {} did not answer in time", self.last.index),
        );
        let error = format!("the driver has not answered for {}", span(age));
        Gpu { stale_ms: Some(age), error: Some(error.into()), is_forbidden: false, ..self.last.clone() }
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<(), String> {
    let thread = std::thread::Builder::new().name("nvml".into()).spawn(work);
    thread.map(drop).map_err(|error| format!("no thread could be started for the driver ({error})"))
}

fn load(patience: Duration) -> Result<Library, String> {
    let (report, loaded) = mpsc::channel();
    spawn(move || drop(report.send(nvml::load())))?;
    // Without persistence mode each GPU takes seconds. The driver opens them one by one, which
    // tells a slow start from a hung one.
    let mut opened = 0;
    loop {
        match loaded.recv_timeout(patience) {
            Ok(library) => return library,
            Err(RecvTimeoutError::Disconnected) => return Err("the NVIDIA driver failed to start".into()),
            Err(RecvTimeoutError::Timeout) => {}
        }
        let now_open = procfs::own_devices();
        if now_open <= opened {
            let waited = span(patience.as_millis() as u64);
            return Err(format!(
                "the NVIDIA driver did not answer for {waited}. Look for NVRM in `dmesg`, or wait longer with --timeout"
            ));
        }
        opened = now_open;
    }
}
