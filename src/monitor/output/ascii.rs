//! Stand-ins for every glyph that the outputs use, for terminals and logs that have only ASCII.

use std::sync::atomic::{AtomicBool, Ordering};

use unicode_width::UnicodeWidthChar;

const GLYPHS: &str = "█▓▒░▚▞·─│╭╮╰╯├└▸…≤≥×°→←↑↓▁▂▃▄▅▆▇▲▼●≡";
const PLAIN: &str = "#=+:x?.-|..``|`>~<>x ><^v__..::#^v*%";

static IS_ASKED_FOR: AtomicBool = AtomicBool::new(false);

/// Like the locale, `--ascii` holds for all that this process prints.
pub fn ask_for() {
    IS_ASKED_FOR.store(true, Ordering::Relaxed);
}

pub fn is_needed() -> bool {
    IS_ASKED_FOR.load(Ordering::Relaxed) || locale_lacks_utf8()
}

/// As with `LC_ALL=C`. Containers often set no locale at all, and their terminals show UTF-8.
fn locale_lacks_utf8() -> bool {
    let mut settings = ["LC_ALL", "LC_CTYPE", "LANG"].into_iter().filter_map(|name| std::env::var(name).ok());
    let locale = settings.find(|locale| !locale.is_empty());
    locale.is_some_and(|locale| !locale.to_ascii_lowercase().replace('-', "").contains("utf8"))
}

/// The same text in the same number of cells.
pub fn plain(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    for character in text.chars() {
        match GLYPHS.chars().position(|glyph| glyph == character) {
            _ if character.is_ascii() => plain.push(character),
            Some(place) => plain.push(PLAIN.as_bytes()[place].into()),
            None => plain.extend(std::iter::repeat_n('?', character.width().unwrap_or(0))),
        }
    }
    plain
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_glyph_has_a_stand_in_of_its_width() {
        assert_eq!(plain(GLYPHS), PLAIN);
        assert_eq!(plain("≤3G 日本"), "<3G ????");
    }
}
