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

pub struct Grid<const N: usize> {
    /// The gap before each column, and its width.
    columns: [(usize, Width); N],
    rows: Vec<[String; N]>,
}

impl<const N: usize> Grid<N> {
    pub fn new(columns: [(usize, Width); N], titles: [&str; N]) -> Self {
        Self { columns, rows: vec![titles.map(String::from)] }
    }

    pub fn add(&mut self, cells: [&dyn ToString; N]) {
        self.rows.push(cells.map(ToString::to_string));
    }

    /// The titles, and then a line for each row.
    pub fn lines(&self) -> Vec<String> {
        let mut lines = vec![String::new(); self.rows.len()];
        for (place, (gap, width)) in self.columns.into_iter().enumerate() {
            let widest = self.rows.iter().map(|row| row[place].width()).fold(0, usize::max);
            for (line, row) in lines.iter_mut().zip(&self.rows) {
                *line += &" ".repeat(gap);
                *line += &match width {
                    Width::Fit => flush_left(&row[place], widest),
                    Width::Left(width) => flush_left(&row[place], width),
                    Width::Right(width) => flush_right(&row[place], width),
                };
            }
        }
        lines.iter().map(|line| line.trim_end().to_owned()).collect()
    }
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
        let mut grid =
            Grid::new([(0, Width::Fit), (2, Width::Left(4)), (1, Width::Right(3))], ["A", "B", "C"]);
        grid.add([&"日本", &"abcdef", &12_345]);
        assert_eq!(grid.lines(), ["A     B      C", "日本  abc… 12345"]);
    }
}
