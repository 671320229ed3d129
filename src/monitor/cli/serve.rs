//! `vramscope serve`.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use signal_hook::consts::{SIGINT, SIGTERM};

use super::args::Options;
use super::{Done, Failure, complain};
use crate::monitor::output::serve::{self, Exporter};
use crate::monitor::source::Scan;
use crate::monitor::source::local::Setup;
use crate::monitor::source::monitor::Monitor;

pub fn serve(options: &Options, address: SocketAddr) -> Done {
    let failed = |error| Failure::Failed(format!("the server failed: {error}"));
    let listener = TcpListener::bind(address).map_err(|error| {
        Failure::Failed(format!("cannot listen on {address}: {error}; choose another address with --listen"))
    })?;
    // There is nothing to save. A container's first process would otherwise ignore these.
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_shutdown(signal, 0, Arc::new(true.into())).map_err(failed)?;
    }
    let address = listener.local_addr().map_err(failed)?;
    let ready = move || complain(&format!("serving http://{address}/metrics"));
    let exporter = Exporter::start(listener, options.pace(), ready).map_err(failed)?;

    // A driver that hangs as it starts is news for Prometheus, and no reason to stop answering.
    let monitor =
        Monitor::start(Setup { reading_timeout: serve::READING_TIMEOUT, ..options.long_running_setup() })?;
    Err(failed(exporter.feed(|| monitor.look(Scan::Routine))))
}
