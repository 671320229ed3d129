//! Keeps a process's latest report in a file that only its user can read. It appears whole or not at all.
//!
//! The Python agent's `oom/store.py` follows the same rules, and the monitor's `source::local::reports` reads both.
//! `tests/data/oom-retention.json` holds the two writers to the same answers.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use rustix::process::{Resource, geteuid, getrlimit};
use serde_json::Value;

use super::reports::{self, MOST_FILES};

const MOST_JOBS: usize = 100;
/// In a file's name, this comes before the tag that the processes of one job share.
const JOB_MARK: &str = "-job";
/// Tags come round again, as with a launcher's default port. Reports that are further apart are of different jobs.
const SAME_JOB: Duration = Duration::from_secs(600);
/// The first of these that is set tells which job a process is part of.
const JOB_VARIABLES: [&str; 3] = ["SLURM_JOB_ID", "PMIX_NAMESPACE", "MASTER_ADDR"];

static JOB_TAG: LazyLock<u32> = LazyLock::new(|| {
    let named = JOB_VARIABLES.iter().filter_map(|name| std::env::var(name).ok()).find(|job| !job.is_empty());
    let job = named.unwrap_or_else(|| {
        let host = rustix::system::uname();
        format!("{}:{}", host.nodename().to_string_lossy(), std::os::unix::process::parent_id())
    });
    crc32fast::hash(job.as_bytes())
});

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
    let process = format!("{}{}-{}-{gpu}", reports::PREFIX, report["pid"], report["start"]);
    let path = directory.join(format!("{process}{JOB_MARK}{:08x}.json", *JOB_TAG));
    let is_new = !path.exists();
    let draft = path.with_extension("json.draft");
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft);
    let written = file.and_then(|mut file| file.write_all(text.as_bytes()));
    written.and_then(|()| fs::rename(&draft, path)).inspect_err(|_| _ = fs::remove_file(&draft))?;
    if is_new {
        // Drafts count too, so that those of killed jobs go in their turn. Another rank may remove the same files.
        expired(&reports::files(&directory)?).into_iter().for_each(|path| _ = fs::remove_file(path));
    }
    Ok(())
}

/// The files to delete, out of these, which come newest first. A job's reports stay or go together.
fn expired(files: &[(PathBuf, SystemTime)]) -> Vec<&Path> {
    let mut jobs: Vec<Vec<&Path>> = Vec::new();
    // For each tag, the place of its job, and the time of that job's oldest file so far.
    let mut latest: BTreeMap<&str, (usize, SystemTime)> = BTreeMap::new();
    for (path, written) in files {
        let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        let tag = name.split_once(JOB_MARK).and_then(|(_, rest)| rest.split('.').next()).unwrap_or(name);
        let is_near = |then: &SystemTime| then.duration_since(*written).unwrap_or_default() <= SAME_JOB;
        let place = latest.get(tag).filter(|(_, then)| is_near(then)).map_or(jobs.len(), |(place, _)| *place);
        jobs.resize_with(jobs.len().max(place + 1), Vec::new);
        jobs[place].push(path);
        latest.insert(tag, (place, *written));
    }
    let mut kept: BTreeSet<&Path> = BTreeSet::new();
    for job in jobs.into_iter().take(MOST_JOBS) {
        if !kept.is_empty() && kept.len() + job.len() > MOST_FILES {
            break;
        }
        kept.extend(job.into_iter().take(MOST_FILES));
    }
    files.iter().map(|(path, _)| path.as_path()).filter(|path| !kept.contains(path)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reports_expire_as_they_do_in_the_agent() {
        let cases: Vec<Value> =
            serde_json::from_str(include_str!("../../tests/data/oom-retention.json")).unwrap();
        assert!(!cases.is_empty());
        for case in cases {
            let (groups, now) = (case["files"].as_array().unwrap(), SystemTime::now());
            let mut files = Vec::new();
            for (place, group) in groups.iter().enumerate() {
                let tag = group["tag"].as_str().map(|tag| format!("{JOB_MARK}{tag}")).unwrap_or_default();
                let written = now - Duration::from_secs(group["age_s"].as_u64().unwrap());
                let names =
                    (0..group["count"].as_u64().unwrap()).map(|n| format!("oom-{place}-{n}-x{tag}.json"));
                files.extend(names.map(|name| (PathBuf::from(name), written)));
            }
            let expired = expired(&files);
            for (place, group) in groups.iter().enumerate() {
                let is_in_group =
                    |path: &&&Path| path.to_str().unwrap().starts_with(&format!("oom-{place}-"));
                let kept =
                    group["count"].as_u64().unwrap() - expired.iter().filter(is_in_group).count() as u64;
                assert_eq!(kept, group["kept"], "{}", case["name"]);
            }
        }
    }
}
