//! Starts the native part as it is loaded: by the driver under `vramscope run`, by the Python agent, or by `attach`.
//!
//! The loader runs one library's start at a time, so however many copies a job is given, only the first does anything.
#![allow(unsafe_code)]

use core::ffi::c_int;

use crate::layout::{self, Field};
use crate::ledger::Ledger;
use crate::python::Python;
use crate::slot::Slot;
use crate::sys::{self, number, variable};
use crate::{book, failure, helper, maps};

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

extern "C" fn on_load() {
    let errno = sys::errno();
    start();
    sys::set_errno(errno);
}

/// The driver calls this in the library that `CUDA_INJECTION64_PATH` names, before its first request.
#[unsafe(no_mangle)]
extern "C" fn InitializeInjection() -> c_int {
    if let Some(ledger) = Ledger::own() {
        ledger.set(Field::IsFromStart, 1);
    }
    1
}

fn start() -> Option<()> {
    [c"VRAMSCOPE_ATTACH", c"VRAMSCOPE_NATIVE"].iter().all(|switch| variable(switch) != b"0").then_some(())?;
    // `run` has tried our calls under the filters that it had itself, and not under any that the job has added.
    let (filters, tried) = (sys::filter_state(), variable(c"VRAMSCOPE_FILTERS"));
    (filters == 0 || tried.is_empty() || number(tried, 10).0 == filters).then_some(())?;
    let buffer = &mut [0; 4608];
    (!maps::has_memfd(buffer, layout::NAME.to_bytes())).then_some(())?;
    let slot = Slot::find(buffer)?;
    Ledger::create(|ledger| {
        ledger.set_program(variable(c"VRAMSCOPE_PROGRAM"));
        let wait = variable(c"VRAMSCOPE_SHARE_MS");
        ledger.set(Field::LongestWaitMs, number(wait, 10).0);
        ledger.set(Field::IsSharing, (!wait.is_empty()).into());
    })?;
    if let Some(python) = Python::find() {
        book::with(Ledger::own()?, |book| {
            book.python.write(python);
            book.has_python = true;
        });
    }
    helper::allow_under(filters);
    failure::follow_exit();
    slot.take()
}
