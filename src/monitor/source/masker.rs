//! Masks the secrets in a sample that is to be recorded, since recordings are sent to other people.

use std::collections::HashMap;
use std::sync::Arc;

use crate::channel::secrets::{mask, mask_command};
use crate::monitor::sample::Sample;
use crate::monitor::text::Text;

/// Remembers the last sample's commands, since masking a long one takes milliseconds.
#[derive(Default)]
pub struct Masker(HashMap<Arc<str>, Text>);

impl Masker {
    pub fn apply(&mut self, sample: &mut Sample) {
        let mut before = std::mem::take(&mut self.0);
        for process in sample.processes.values_mut() {
            process.command = process.arguments.take().map(|arguments| {
                let masked = self.0.entry(arguments).or_insert_with_key(|arguments| {
                    before.remove(arguments).unwrap_or_else(|| mask_command(arguments).into())
                });
                masked.clone()
            });
            let contexts = process.channels.iter_mut().flat_map(|channel| &mut channel.contexts);
            contexts.flat_map(|context| &mut context.made_at.call).for_each(|call| *call = mask(call).into());
        }
        // A job wrote these, and is not trusted to have masked them.
        for oom in &mut sample.ooms {
            (oom.command, oom.advice) = (mask(&oom.command).into(), mask(&oom.advice).into());
        }
    }
}
