//! Text that came from another process or a file, made safe to print; and small pieces of prose.

use std::ffi::OsStr;
use std::fmt::{self, Display};
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// A string with nothing in it that a terminal would obey. Every way to make one cleans it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "String")]
pub struct Text(Arc<str>);

impl Text {
    pub fn from_bytes(bytes: &[u8]) -> Self {
        Self::from(&*String::from_utf8_lossy(bytes))
    }

    /// From a path, an argument or a user's name.
    pub fn from_os(raw: impl AsRef<OsStr>) -> Self {
        Self::from(&*raw.as_ref().to_string_lossy())
    }
}

impl From<&str> for Text {
    fn from(raw: &str) -> Self {
        let mut clean = String::with_capacity(raw.len());
        for character in raw.chars() {
            // Line separators and the marks that reorder text, besides the controls.
            let steers = matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
            if character.is_control() || steers {
                clean.extend(character.escape_default());
            } else {
                clean.push(character);
            }
        }
        Self(clean.into())
    }
}

impl From<String> for Text {
    fn from(raw: String) -> Self {
        Self::from(raw.as_str())
    }
}

impl Deref for Text {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl Display for Text {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(&self.0)
    }
}

/// Cuts `text` to at most `width` terminal cells, and marks the cut.
pub fn clip(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.to_owned();
    }
    let mut used = 0;
    let fits = |character: &char| {
        used += character.width().unwrap_or(0);
        used < width
    };
    let mut kept: String = text.chars().take_while(fits).collect();
    // Some sequences, such as emoji with a selector, are wider than their characters' sum.
    while !kept.is_empty() && kept.width() >= width {
        kept.pop();
    }
    if width > 0 {
        kept.push('…');
    }
    kept
}

/// `1, 2, 3`, naming at most eight.
pub fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    const MOST: usize = 8;
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    match items.len().saturating_sub(MOST) {
        0 => items.join(", "),
        more => format!("{} and {more} more", items[..MOST].join(", ")),
    }
}

/// `0-7,12`, from numbers in rising order.
pub fn ranges(numbers: impl IntoIterator<Item = usize>) -> String {
    let run = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    Vec::from_iter(numbers).chunk_by(|a, b| a + 1 == *b).map(run).collect::<Vec<_>>().join(",")
}

/// The subject of a sentence: `7`, or with `each` before it, `Each of 7, 8`.
pub fn each_of(pids: &[u32], each: &str) -> String {
    if pids.len() == 1 { list(pids) } else { format!("{each} of {}", list(pids)) }
}

/// `1 worker`, `2 workers`, `2 processes`.
pub fn count(number: usize, noun: &str) -> String {
    let ending = if noun.ends_with('s') { "es" } else { "s" };
    format!("{number} {noun}{}", agree(number, "", ending))
}

pub fn agree<'a>(number: usize, singular: &'a str, plural: &'a str) -> &'a str {
    if number == 1 { singular } else { plural }
}

/// `GPU 0`, `GPUs 0, 1`.
pub fn gpus(indices: &[u32]) -> String {
    format!("{} {}", agree(indices.len(), "GPU", "GPUs"), list(indices))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn controls_become_visible() {
        let text = Text::from_bytes(b"a\x1b[2J\n\xff\xc2\x9b\xe2\x80\xae\xe6\x97\xa5");
        assert_eq!(&*text, "a\\u{1b}[2J\\n\u{fffd}\\u{9b}\\u{202e}日");
    }

    #[test]
    fn a_recording_cannot_smuggle_controls() {
        assert_eq!(&*serde_json::from_str::<Text>(r#""\u001b""#).unwrap(), "\\u{1b}");
    }

    #[test]
    fn clipping_counts_cells() {
        assert_eq!([0, 1, 4, 5, 6].map(|width| clip("日本語", width)), ["", "…", "日…", "日本…", "日本語"]);
    }
}
