//! The bodies of a job's replies, as `docs/channel.md` defines them.
//!
//! `mailbox` reads them, and `action` and `output` give them meaning and words. A job may be of any
//! release, so a new field needs a default.

use serde::{Deserialize, Serialize};

use crate::monitor::text::Text;
use crate::monitor::units::Bytes;

/// The reply to a request to predict or to empty the cache.
#[derive(Deserialize)]
pub struct Emptied {
    pub predicted: Bytes,
    pub exact: Option<bool>,
    pub returned: Option<Bytes>,
}

/// The reply to a request for holders. Its serialised form is part of the JSON contract.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub live: Bytes,
    pub named: Bytes,
    /// Largest first. They never overlap.
    pub holders: Vec<Holder>,
    /// What no name reaches, if that was looked for.
    pub garbage: Option<Bytes>,
    /// Unnamed blocks with the sizes of libraries' workspaces.
    pub workspaces: Bytes,
    /// Why the answer is incomplete, if it is.
    pub partial: Option<Text>,
    /// The job's PyTorch is too old to show what autograd graphs hold.
    pub opaque_graphs: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Holder {
    /// Every one of these must go before the bytes are freed.
    pub paths: Vec<Text>,
    pub more_paths: u32,
    pub bytes: Bytes,
    pub storages: u64,
    /// The part that is held only through autograd graphs.
    pub autograd: Bytes,
    /// The part that is in storages of which the job's tensors show under a quarter.
    pub pinned_by_views: Bytes,
    pub parts: Vec<Part>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Part {
    pub path: Text,
    pub bytes: Bytes,
}
