//! Starts the driver for the collector, and has a `GpuReader` read each GPU, all at once.
//!
//! Each GPU has one `nvml::Worker`. A GPU whose worker is stuck keeps its last reading, with its age, and
//! is not asked again until it answers, so the others go on and no threads pile up.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::Setup;
use super::reader::GpuReader;
use crate::monitor::nvml::{LIBRARY, Library, NvmlError, Worker};
use crate::monitor::proc;
use crate::monitor::sample::Gpu;
use crate::monitor::text::Text;
use crate::monitor::units::span;

/// With nothing to show yet it is worth waiting longer.
const FIRST_TIMEOUT: Duration = Duration::from_secs(3);

/// There is no usable driver. The message names the cause and the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}. To see vramscope without a GPU, run `vramscope --demo`")]
pub struct NoDriver(pub String);

pub struct GpuPoller {
    pub version: Option<Text>,
    pub cuda: Option<Text>,
    reading_timeout: Duration,
    gpus: Vec<Slot>,
    first_lists: Option<Receiver<Gpu>>,
}

#[derive(Clone, Copy)]
pub struct Round {
    asked: Instant,
    deadline: Instant,
}

struct Slot {
    worker: Worker<Gpu>,
    busy: bool,
    last: Gpu,
    answered: Option<Instant>,
    asked: Instant,
}

impl GpuPoller {
    /// Waits for the driver to start, for as long as it shows progress within the setup's timeout.
    pub fn start(setup: Setup) -> Result<Self, NoDriver> {
        let (library, [version, cuda]) = load(setup.start_timeout).map_err(NoDriver)?;
        let (mut gpus, (listed, first_lists)) = (Vec::new(), mpsc::channel());
        for index in 0..library.count {
            let mut reader = GpuReader::new(library, index, setup.sensors, listed.clone());
            let worker = Worker::spawn(move |answer| {
                answer(reader.read());
                reader.between_readings();
            });
            let (worker, last) =
                (worker.map_err(no_thread).map_err(NoDriver)?, Gpu { index, ..Gpu::default() });
            gpus.push(Slot { worker, busy: false, last, answered: None, asked: Instant::now() });
        }
        Ok(Self {
            version,
            cuda,
            reading_timeout: setup.reading_timeout,
            gpus,
            first_lists: Some(first_lists),
        })
    }

    pub fn ask(&mut self) -> Round {
        let now = Instant::now();
        // A late answer is as old as its request, so it is set aside and the GPU asked again.
        self.gpus.iter_mut().for_each(|slot| slot.receive(now));
        let mut deadline = now + self.reading_timeout;
        for slot in self.gpus.iter_mut().filter(|slot| !slot.busy) {
            (slot.busy, slot.asked) = (slot.worker.ask(), now);
            if slot.answered.is_none() {
                deadline = deadline.max(now + FIRST_TIMEOUT);
            }
        }
        Round { asked: now, deadline }
    }

    /// For the first round only: every GPU with its memory and processes, ahead of its sensors. Unless one
    /// then fails, the `answers` list the same processes.
    pub fn first_lists(&mut self, round: Round) -> Option<Vec<Gpu>> {
        let lists = self.first_lists.take()?;
        let next = |_| lists.recv_timeout(round.deadline.saturating_duration_since(Instant::now())).ok();
        let mut gpus: Vec<Gpu> = self.gpus.iter().map(next).collect::<Option<_>>()?;
        gpus.sort_by_key(|gpu| gpu.index);
        Some(gpus)
    }

    pub fn answers(&mut self, Round { asked, deadline }: Round) -> Vec<Gpu> {
        self.gpus.iter_mut().filter(|slot| slot.asked == asked).for_each(|slot| slot.receive(deadline));
        self.gpus.iter().map(|slot| slot.reading(asked)).collect()
    }
}

impl Slot {
    fn receive(&mut self, deadline: Instant) {
        if let Ok(gpu) = self.worker.answer(deadline.saturating_duration_since(Instant::now())) {
            (self.busy, self.answered, self.last) = (false, Some(self.asked), gpu);
        }
    }

    fn reading(&self, asked: Instant) -> Gpu {
        if self.answered == Some(asked) {
            return self.last.clone();
        }
        let age = self.answered.unwrap_or(self.asked).elapsed().as_millis() as u64;
        log_once!("GPU {} did not answer in time", self.last.index);
        let error = format!("the driver has not answered for {}", span(age));
        Gpu { stale_ms: Some(age), error: Some(error.into()), is_forbidden: false, ..self.last.clone() }
    }
}

fn no_thread(error: std::io::Error) -> String {
    format!("no thread could be started for the driver ({error})")
}

/// The library, with the versions of the driver and of CUDA. The error names the cause and the remedy.
fn load(timeout: Duration) -> Result<(Library, [Option<Text>; 2]), String> {
    let versions =
        |it: Library| [it.driver_version(), it.cuda_version()].map(|text| text.ok().map(Into::into));
    let worker = Worker::spawn(move |answer| answer(Library::start().map(|it| (it, versions(it)))));
    match worker.map_err(no_thread)?.call(timeout, proc::own_devices) {
        Ok(loaded) => loaded.map_err(|error| explain(&error)),
        Err(RecvTimeoutError::Disconnected) => Err("the NVIDIA driver failed to start".into()),
        Err(RecvTimeoutError::Timeout) => Err(format!(
            "the NVIDIA driver did not answer for {}. Look for NVRM in `dmesg`, or wait longer with --timeout",
            span(timeout.as_millis() as u64)
        )),
    }
}

fn explain(error: &NvmlError) -> String {
    match error {
        NvmlError::LibloadingError(_) | NvmlError::LibraryNotFound => format!(
            "the NVIDIA driver's library, {LIBRARY}, cannot be loaded. Install the driver, start the \
             container with --gpus all, or add the library's directory to LD_LIBRARY_PATH"
        ),
        NvmlError::LibRmVersionMismatch => "the NVIDIA driver's library and kernel module have a version \
             mismatch, as they do after an upgrade. Reboot, or reload the nvidia module"
            .into(),
        NvmlError::DriverNotLoaded => {
            "the NVIDIA kernel module is not loaded. Run `sudo modprobe nvidia`, or reinstall the driver".into()
        }
        NvmlError::NoPermission => {
            "this user may not open the GPUs. Check the permissions of /dev/nvidiactl, or ask your scheduler for a GPU".into()
        }
        other => format!("the NVIDIA driver did not start ({other}). Look for NVRM in `dmesg`"),
    }
}
