//! Hands a command line that we do not implement to the real nvidia-smi, if every word of it is known only to read.
//!
//! That is decided by a list of what reads, and not of what writes, so a flag of a newer driver is never passed on.

use std::ffi::{OsStr, OsString};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::monitor::text::Text;

/// The programs that this line has been handed to. A script or a copy of ours may stand on PATH under the real
/// program's name, and then the line comes back, and must go further.
const TRIED: &str = "VRAMSCOPE_SMI_TRIED";

/// The flags that only read, for the program itself and for each subcommand. Those that end in `=` take a value.
#[rustfmt::skip]
const READING: [(&str, &str); 23] = [
    ("", "-f= --filename= -l= --loop= -lms= --loop-ms= -L --list-gpus -B --list-excluded-gpus -col --columns \
        -q --query -a -u --unit -x --xml-format --dtd -d= --display= --format= --version --debug= --get-hostname \
        --query-gpu= --query-compute-apps= --query-supported-clocks= --query-accounted-apps= \
        --query-retired-pages= --query-remapped-rows= --help-query-gpu --help-query-compute-apps \
        --help-query-supported-clocks --help-query-accounted-apps --help-query-retired-pages \
        --help-query-remapped-rows"),
    ("dmon", "-d= --delay= -c= --count= -s= --select= -o= --options= -f= --filename= --format= --gpm-metrics= \
        --gpm-options="),
    ("pmon", "-d= --delay= -c= --count= -s= --select= -o= --options= -f= --filename="),
    ("replay", "-f= --filename= -s= --select= -b= --begin-time= -e= --end-time="),
    ("topo", "-m --matrix -mp --matrix_pci -c= --cpu= -n= --nearest_gpus= -p --gpu_path -p2p= --p2pstatus= \
        -C --get-numa-id-of-nearby-cpu -M --get-numa-id-of-nearby-mem -gnid --gpu-numa-id -nvme --matrix_nvme"),
    ("nvlink", "-l= --link= -s --status -c --capabilities -p --pcibusid -R --remotelinkinfo -e --errorcounters \
        -ec --crcerrorcounters -gt= --getthroughput= -g= --getcounters= -gc= --getcontrol= -gLowPwrInfo \
        --getLowPowerInfo -gBwMode= --getBandwidthMode= -cBridge --checkBridge -gLWidth= --getLinkWidth= \
        -info --info"),
    ("mig", "-gi= --gpu-instance-id= -ci= --compute-instance-id= -lgip --list-gpu-instance-profiles \
        -lgipp --list-gpu-instance-possible-placements -lgi --list-gpu-instances -lcip \
        --list-compute-instance-profiles -lcipp --list-compute-instance-possible-placements -lci \
        --list-compute-instances"),
    ("c2c", "-l= --link= -s --status -e --errorCounters -gLowPwrInfo"),
    ("drain", "-p= --pciid= -q --query"),
    ("vgpu", "-gi= --gpu-instance-id= -q --query -u --utilization -p --pmon -s --supported -c --creatable \
        -es --encodersessions -m --migrationcap -ss --schedulerstate -sc --schedulercaps -sl --schedulerlogs \
        -v --verbose -l= --loop= -fs --fbcsessions -ghm --get-heterogeneous-mode --query-accounted-apps= --format="),
    ("conf-compute", "-gc --get-cpu-caps -gg --get-gpus-caps -d --get-devtools-mode -e --get-environment \
        -f --get-cc-feature -gm --get-mem-size-info -grs --get-gpus-ready-state -gkr \
        --get-key-rotation-threshold-info -mgm --get-multigpu-mode -q --query-conf-compute"),
    ("power-hint", "-l --list-info -gc= --graphics-clock= -mc= --memory-clock= -t= --temperature= -p= --profile="),
    ("power-profiles", "-l --list -ld --list-detailed -gr --get-requested -ge --get-enforced"),
    ("power-smoothing", "-ppd --print-profile-definitions"),
    ("pci", "-gErrCnt --getErrorCounters -gCnt --getCounters"),
    ("gpm", "-g --get-stream-state"),
    ("compute-policy", "-l --list"),
    ("boost-slider", "-l --list"),
    ("encodersessions", "-l= --loop="),
    ("fbcsessions", "-l= --loop="),
    ("base-clocks", ""),
    ("clocks", ""),
    ("prm", "-l --list"),
];
const EVERYWHERE: &str = "-h --help -i= --id=";

/// The first word that is not known only to read.
pub fn doubtful(arguments: &[OsString]) -> Option<Text> {
    let subcommand =
        READING[1..].iter().find(|(name, _)| arguments.first().is_some_and(|first| first == name));
    let flags = subcommand.unwrap_or(&READING[0]).1;
    let is_known = |flag: &str| flags.split(' ').chain(EVERYWHERE.split(' ')).any(|known| known == flag);
    let mut may_be_value = false;
    arguments.iter().skip(subcommand.iter().count()).map(Text::from_os).find(|word| {
        // A value never begins with a dash here, so no flag can pass as one.
        if std::mem::take(&mut may_be_value) && !word.starts_with('-') {
            return false;
        }
        match word.find('=') {
            Some(end) => !is_known(&word[..=end]),
            None => {
                may_be_value = is_known(&format!("{word}="));
                !may_be_value && (word.is_empty() || !is_known(word))
            }
        }
    })
}

/// The first nvidia-smi on PATH that is not vramscope, looking after our own link before looking before it.
pub fn find() -> Option<PathBuf> {
    let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    let own = env::current_exe().ok().and_then(|path| identity(&path));
    let is_ours = |path: &PathBuf| {
        identity(path) == own || path.canonicalize().is_ok_and(|target| target.ends_with("vramscope"))
    };
    let mut programs: Vec<PathBuf> = which::which_all("nvidia-smi").ok()?.collect();
    let link = programs.iter().position(is_ours).unwrap_or(0);
    programs.rotate_left(link);
    let tried = tried();
    programs.into_iter().find(|path| !is_ours(path) && !tried.contains(path))
}

fn tried() -> Vec<PathBuf> {
    env::var_os(TRIED).iter().flat_map(env::split_paths).collect()
}

/// Becomes the real program, so that its output, its signals and its exit code are the caller's.
pub fn exec(program: &Path, arguments: &[impl AsRef<OsStr>]) -> std::io::Error {
    match env::join_paths(tried().iter().map(PathBuf::as_path).chain([program])) {
        Ok(tried) => Command::new(program).args(arguments).env(TRIED, tried).exec(),
        Err(error) => std::io::Error::other(error),
    }
}
