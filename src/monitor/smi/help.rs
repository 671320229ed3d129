//! The help texts. The lists of fields are made from the tables in `fields`.

use super::field::{self, Table};

pub const USAGE: &str = "\
vramscope's stand-in for nvidia-smi. It reads GPUs, and never changes their settings.

Usage: vramscope smi [REPORT] [OPTIONS]     or nvidia-smi, through a link of that name

Reports:
  (none)                        The table of GPUs and processes
  -L, --list-gpus               One line for each GPU and MIG instance
  --query-gpu=FIELDS            Values for each GPU; --help-query-gpu lists the fields
  --query-compute-apps=FIELDS   Values for each process; --help-query-compute-apps lists the fields
  --query-remapped-rows=FIELDS  The same for memory repairs; --help-query-remapped-rows lists the fields
  -q [-x]                       All that is known of each GPU, as text or as XML
  -q -d SECTIONS                Any of MEMORY,UTILIZATION,ECC,TEMPERATURE,POWER,CLOCK,COMPUTE,PIDS,PERFORMANCE,
                                SUPPORTED_CLOCKS,PAGE_RETIREMENT,ACCOUNTING,ENCODER_STATS,FBC_STATS,ROW_REMAPPER,
                                SUPPORTED_GPU_TARGET_TEMP,GSP_FIRMWARE_VERSION,POWER_SMOOTHING,POWER_PROFILES
  -q -u [-x]                    The versions, and the S-class units
  dmon [-s pucvmet] [-o DT]     A line for each GPU, every second
  pmon [-s um] [-o DT]          A line for each process, every second
  topo -m, topo -mp             The paths between GPUs and network cards, with or without NVLink
  nvlink -s, nvlink -e          The speed or the errors of each NVLink
  --version                     The versions of the driver and of CUDA

Options:
  -i, --id=GPUS                 Indices, UUIDs, bus ids or serial numbers, with commas between
  --format=csv[,noheader][,nounits]
  -l, --loop[=SECONDS]          Repeat until Ctrl-C [default: 5]
  -lms, --loop-ms=MILLISECONDS  The same, in milliseconds
  -f, --filename=FILE           Write to this file
  -c COUNT, -d SECONDS          For dmon and pmon: how many rounds, and how far apart
  --no-peek                     Do not read the memory of jobs that are not attached

Any other line that only reads is handed to the real nvidia-smi, if there is one on PATH.
";

/// Scripts find the names on the lines that begin with a quote, as they do in nvidia-smi's list.
pub fn of<R>(fields: &'static Table<R>) -> String {
    let mut text = String::from("The fields, to be given with commas between and no spaces:\n\n");
    for field in field::listed(fields) {
        let names: Vec<String> = field.names().map(|name| format!("\"{name}\"")).collect();
        text += &format!("{}\n{}\n\n", names.join(" or "), field.help);
    }
    text
}
