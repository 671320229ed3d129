//! The sentences that the Python agent also prints. They are written once, in its `oom/wording.py`.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::LazyLock;

const SOURCE: &str = include_str!("../../../../assets/python/vramscope/oom/wording.py");

static SENTENCES: LazyLock<BTreeMap<String, String>> = LazyLock::new(|| {
    let table = SOURCE.split("_TABLE = \"\"\"").nth(1).and_then(|rest| rest.split("\"\"\"").next());
    let table = table.unwrap_or_default().replace(&format!("\n{:20}", ""), " ");
    let entries = table.lines().filter_map(|line| line.split_once(' '));
    entries.map(|(key, sentence)| (key.into(), sentence.trim_start().into())).collect()
});

/// The sentence with each `{name}` filled in. It is empty for a key that the table lacks.
pub fn say(key: &str, figures: &[(&str, &dyn Display)]) -> String {
    let mut pieces = SENTENCES.get(key).map_or("", String::as_str).split('{');
    let opening = pieces.next().unwrap_or_default().to_owned();
    pieces.filter_map(|piece| piece.split_once('}')).fold(opening, |text, (name, rest)| {
        let figure = figures.iter().find(|(key, _)| *key == name).map(|(_, figure)| figure.to_string());
        text + &figure.unwrap_or_default() + rest
    })
}
