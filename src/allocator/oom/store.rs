//! Keeps a process's latest report in a file that only its user can read. It appears whole or not at all.
//!
//! The Python agent's `oom/store.py` follows the same rules, and the monitor's `source::local::reports` reads both.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use rustix::process::{Resource, geteuid, getrlimit};
use serde_json::Value;

use crate::channel::reports::{self, MOST_REPORTS};

pub fn save(report: &Value) -> io::Result<()> {
    let directory = reports::directory().ok_or(io::ErrorKind::NotFound)?;
    let text = format!("{report}\n");
    // A write past this limit would kill the job with SIGXFSZ.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < text.len() as u64) {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    // Under sudo, HOME may be another user's, and must not gain folders of root's.
    let is_ours = |path: &Path| fs::metadata(path).is_ok_and(|found| found.uid() == geteuid().as_raw());
    if std::env::home_dir().is_some_and(|home| directory.starts_with(&home) && !is_ours(&home)) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
    if !is_ours(&directory) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let gpu = report["gpu_uuid"].as_str().and_then(|uuid| uuid.get(4..12)).unwrap_or_default();
    let path = directory.join(format!("{}{}-{}-{gpu}.json", reports::PREFIX, report["pid"], report["start"]));
    let draft = path.with_extension("json.draft");
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft);
    let written = file.and_then(|mut file| file.write_all(text.as_bytes()));
    written.and_then(|()| fs::rename(&draft, path)).inspect_err(|_| _ = fs::remove_file(&draft))?;
    // Drafts count too, so that those of killed jobs go in their turn.
    reports::files(&directory)?.iter().skip(MOST_REPORTS).try_for_each(|(path, _)| fs::remove_file(path))
}
