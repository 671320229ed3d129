//! Asks a Python interpreter where its packages go.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde::Deserialize;

use crate::monitor::text::Text;

/// Any Python parses this. It imports nothing from the working directory.
const PROBE: &str = r#"
import sys
sys.path = [entry for entry in sys.path if entry]
import json, os, site, sysconfig
is_venv = sys.prefix != getattr(sys, "base_prefix", sys.prefix) or hasattr(sys, "real_prefix")
print("\nvramscope " + json.dumps({
    "executable": sys.executable,
    "version": sys.version_info[:2],
    "site": sysconfig.get_path("purelib"),
    "user_site": site.getusersitepackages() if site.ENABLE_USER_SITE else None,
    "is_system": not is_venv and not os.path.isdir(os.path.join(sys.prefix, "conda-meta")),
}))
"#;

#[derive(Debug, Deserialize)]
pub struct Python {
    pub executable: PathBuf,
    pub version: (u32, u32),
    pub site: PathBuf,
    /// `None` if this Python ignores the user site.
    pub user_site: Option<PathBuf>,
    /// Neither a venv nor a conda environment.
    pub is_system: bool,
}

impl Python {
    pub fn find(named: Option<&Path>) -> Result<Self, String> {
        const REMEDY: &str = "name an interpreter with --python PATH";
        let candidates = named.map_or(vec![Path::new("python3"), Path::new("python")], |path| vec![path]);
        for program in candidates {
            let name = Text::from_os(program);
            let output = match command(program).args(["-c", PROBE]).output() {
                Ok(output) => output,
                Err(error) if error.kind() == ErrorKind::NotFound && named.is_none() => continue,
                Err(error) => return Err(format!("cannot run {name}: {error}; {REMEDY}")),
            };
            // The environment's own start-up code may print too.
            let printed = String::from_utf8_lossy(&output.stdout);
            let answer =
                printed.lines().find_map(|line| serde_json::from_str(line.strip_prefix("vramscope ")?).ok());
            return answer.ok_or(format!("{name} did not answer as a Python ({}); {REMEDY}", output.status));
        }
        Err(format!("there is no python3 or python on PATH; {REMEDY}"))
    }

    /// Without this, jobs that cannot write there would compile the agent at every start.
    pub fn compile(&self, directories: &[PathBuf]) -> bool {
        let compiled =
            command(&self.executable).args(["-I", "-m", "compileall", "-qf"]).args(directories).output();
        compiled.is_ok_and(|output| output.status.success())
    }
}

fn command(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.arg("-B").env("VRAMSCOPE_ATTACH", "0").stdin(Stdio::null());
    command
}
