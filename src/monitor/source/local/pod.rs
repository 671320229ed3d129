//! Names a process's Kubernetes pod, from the host, with no call to the API server or the kubelet.
//!
//! The control group has the pod's UID. The kubelet names its log files after the pod, so listing two
//! directories gives the name. No file in them is opened. Where neither can be listed, only the UID is known.

use std::path::Path;

use crate::monitor::sample::Pod;

pub const LOGS: &str = "/var/log";

/// Blocking.
pub fn of(cgroups: &str, logs: &str) -> Option<Pod> {
    let (line, uid) = cgroups.lines().find_map(|line| Some((line, uid(line)?)))?;
    let names = |directory: &str| {
        let entries = Path::new(logs).join(directory).read_dir().into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok())
    };
    // No name in Kubernetes holds an underscore.
    let by_pod = names("pods").find_map(|entry| match entry.split('_').collect::<Vec<_>>()[..] {
        [namespace, name, id] if id == uid => Some((namespace.into(), name.into())),
        _ => None,
    });
    // Newer kubelets keep that directory to themselves.
    let by_container = || {
        names("containers").find_map(|entry| {
            let (rest, id) = entry.strip_suffix(".log")?.rsplit_once('-')?;
            let mut parts = rest.split('_').filter(|_| id.len() == 64 && line.contains(id));
            let name = parts.next()?.into();
            Some((parts.next()?.into(), name))
        })
    };
    let (namespace, name) = by_pod.or_else(by_container).unzip();
    Some(Pod { uid: uid.into(), namespace, name })
}

/// From `kubepods/burstable/pod<UID>/…`, or systemd's `kubepods-burstable-pod<UID>.slice` with underscores.
/// The last one counts, as a cluster may run inside a pod. Seen from another pod, the path starts with `/..` instead.
fn uid(line: &str) -> Option<String> {
    let may_be_pod = line.contains("kubepods") || line.contains(":/../");
    line.rsplit(['/', ':']).filter(|_| may_be_pod).find_map(|part| {
        let uid = part.trim_end_matches(".slice").rsplit_once("pod")?.1.replace('_', "-");
        let is_uid = (32..=36).contains(&uid.len())
            && uid.chars().all(|digit| digit.is_ascii_hexdigit() || digit == '-');
        is_uid.then_some(uid)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_is_named_under_each_cgroup_driver_from_either_directory() {
        let (uid, id) = ("8c1f0a2b-1111-4222-8333-444455556666", "3f2a1b9c".repeat(8));
        let slice = format!("kubepods-burstable-pod{}.slice", uid.replace('-', "_"));
        for (entry, expected) in [
            (format!("pods/research_train-0_{uid}"), "pod research/train-0"),
            (format!("containers/train-0_research_main-app-{id}.log"), "pod research/train-0"),
            (format!("pods/research_other_{}", uid.replace('8', "9")), "pod 8c1f0a2b"),
        ] {
            let logs = tempfile::tempdir().unwrap();
            std::fs::create_dir_all(logs.path().join(entry)).unwrap();
            for cgroups in [
                format!("0::/kubepods.slice/kubepods-burstable.slice/{slice}/cri-containerd-{id}.scope"),
                format!("3:cpu:/\n4:memory:/kubepods/besteffort/pod{uid}/{id}"),
                format!("0::/../../../burstable/pod{uid}/{id}"),
                format!("0::/../../pod{uid}/{id}"),
                format!("0::/system.slice/containerd.service/{slice}:cri-containerd:{id}"),
            ] {
                let pod = of(&cgroups, logs.path().to_str().unwrap()).unwrap();
                assert_eq!((&*pod.uid, &*pod.title()), (uid, expected));
            }
        }
        assert!(of(&format!("0::/user.slice/libpod-{id}.scope"), LOGS).is_none());
        assert!(of(&format!("0::/../libpod-{id}.scope"), LOGS).is_none());
        assert!(of(&format!("0::/../user-libpod_pod_{id}.slice/libpod-{id}.scope"), LOGS).is_none());
    }
}
