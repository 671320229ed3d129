//! The help texts. The lists of fields are made from the tables in `fields`.

use super::fields::Table;

pub const USAGE: &str = "\
vramscope's stand-in for nvidia-smi. It reads GPUs, and never changes their settings.

Usage: vramscope smi [REPORT] [OPTIONS]     or nvidia-smi, through a link of that name

Reports:
  (none)                        The table of GPUs and processes
  -L, --list-gpus               One line for each GPU and MIG instance
  --query-gpu=FIELDS            Values for each GPU; --help-query-gpu lists the fields
  --query-compute-apps=FIELDS   Values for each process; --help-query-compute-apps lists the fields
  -q -d SECTIONS                Any of MEMORY,UTILIZATION,TEMPERATURE,POWER,PIDS
  dmon [-s pucmet]              A line for each GPU, every second
  pmon [-s um]                  A line for each process, every second
  --version                     The versions of the driver and of CUDA

Options:
  -i, --id=GPUS                 Indices, UUIDs, bus ids or serial numbers, with commas between
  --format=csv[,noheader][,nounits]
  -l, --loop[=SECONDS]          Repeat until Ctrl-C [default: 5]
  -lms, --loop-ms=MILLISECONDS  The same, in milliseconds
  -f, --filename=FILE           Write to this file
  -c COUNT, -d SECONDS          For dmon and pmon: how many rounds, and how far apart
  --no-peek                     Do not read the memory of jobs that are not attached

For anything else, use the real nvidia-smi.
";

/// Scripts find the names on the lines that begin with a quote, as they do in nvidia-smi's list.
pub fn of<R>(fields: &Table<R>) -> String {
    let mut text = String::from("The fields, to be given with commas between and no spaces:\n\n");
    for field in fields.iter().copied().flatten() {
        let names: Vec<String> = field.names().map(|name| format!("\"{name}\"")).collect();
        text += &format!("{}\n{}\n\n", names.join(" or "), field.help);
    }
    text
}
