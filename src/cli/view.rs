//! The arguments that choose what is shown, and how.

use clap::Args;

#[derive(Clone, Debug, Args)]
pub struct View {
    /// Print one sample as a table; the default when output is not a terminal
    #[arg(long, short = '1')]
    pub once: bool,
}

impl View {
    /// Its flags count both before and after a command's name.
    pub fn or(self, other: Self) -> Self {
        Self { once: self.once || other.once }
    }
}
