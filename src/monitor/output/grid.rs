//! Lines text up in columns, by its width on a terminal.

use unicode_width::UnicodeWidthStr;

use crate::monitor::text::clip;

#[derive(Clone, Copy)]
pub enum Width {
    /// That of the column's widest cell.
    Fit,
    /// A longer cell is cut.
    Left(usize),
    /// For figures, which are never cut.
    Right(usize),
}

/// A line for each row. Each column is given as the gap before it and its width.
pub fn lines<const N: usize>(columns: [(usize, Width); N], rows: &[[String; N]]) -> Vec<String> {
    let widest: [usize; N] =
        std::array::from_fn(|place| rows.iter().map(|row| row[place].width()).fold(0, usize::max));
    let cell = |place: usize, text: &str| match columns[place] {
        (gap, Width::Fit) => " ".repeat(gap) + &flush_left(text, widest[place]),
        (gap, Width::Left(width)) => " ".repeat(gap) + &flush_left(text, width),
        (gap, Width::Right(width)) => " ".repeat(gap) + &flush_right(text, width),
    };
    let line = |row: &[String; N]| (0..N).map(|place| cell(place, &row[place])).collect::<String>();
    rows.iter().map(|row| line(row).trim_end().to_owned()).collect()
}

/// Cuts or pads `text` to exactly `width` cells.
pub fn flush_left(text: &str, width: usize) -> String {
    let text = clip(text, width);
    format!("{text}{}", " ".repeat(width.saturating_sub(text.width())))
}

/// Pads `text` to at least `width` cells.
pub fn flush_right(text: &str, width: usize) -> String {
    " ".repeat(width.saturating_sub(text.width())) + text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wide_letters_line_up_and_only_words_are_cut() {
        let rows = [["日本", "abcdef", "12345"], ["x", "y", "7"]].map(|row| row.map(String::from));
        let columns = [(0, Width::Fit), (2, Width::Left(4)), (1, Width::Right(3))];
        assert_eq!(lines(columns, &rows), ["日本  abc… 12345", "x     y      7"]);
    }
}
