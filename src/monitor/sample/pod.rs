//! The Kubernetes pod that a process runs in. Its serialised form is also part of the JSON contract.

use serde::{Deserialize, Serialize};

use crate::monitor::text::Text;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub uid: Text,
    /// These two are unknown where the kubelet's logs cannot be listed.
    pub namespace: Option<Text>,
    pub name: Option<Text>,
}

impl Pod {
    /// `pod research/train-0`, or the start of its UID.
    pub fn title(&self) -> String {
        match self.namespace.as_ref().zip(self.name.as_ref()) {
            Some((namespace, name)) => format!("pod {namespace}/{name}"),
            None => format!("pod {:.8}", self.uid),
        }
    }
}
