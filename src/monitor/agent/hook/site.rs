//! The hook's files in one `site-packages` directory.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use rustix::fs::Access;

use crate::monitor::agent::bundle::{self, PACKAGE};

/// The package that `IMPORT_LINE` imports. The copy of the agent is inside it, apart from any of pip's.
const COPY: &str = "_vramscope_hook";
const LOADER: &str = include_str!("../../../../assets/python/hook.py");
const PTH: &str = "vramscope-hook.pth";
const CREATED: &str = "# Directories created for it: ";
/// Python prints a traceback for a line that raises, and a line cannot hold a `try` of its own.
/// A venv runs the line twice.
const IMPORT_LINE: &str = r#"import sys; "_vramscope_hook" in sys.modules or exec("try: import _vramscope_hook\nexcept Exception: pass")"#;
/// Python 3.15 and later call the entry point in this file, and then skip the import line of the
/// `.pth` file that has the same name. Earlier versions ignore it.
const START: &str = "vramscope-hook.start";
const ENTRY_POINT: &str = "_vramscope_start:start\n";
const STARTER: &str = "_vramscope_start";
const STARTER_SOURCE: &str = include_str!("../../../../assets/python/start.py");

#[derive(Clone, Copy)]
pub struct Site<'a>(pub &'a Path);

impl Site<'_> {
    fn copy(self) -> PathBuf {
        self.0.join(COPY)
    }

    pub fn packages(self) -> [PathBuf; 2] {
        [self.0.join(STARTER), self.copy()]
    }

    pub fn is_writable(self) -> bool {
        let nearest = self.0.ancestors().find(|path| path.exists());
        nearest.is_some_and(|path| rustix::fs::access(path, Access::WRITE_OK | Access::EXEC_OK).is_ok())
    }

    /// Whether any part of the hook is here.
    pub fn has_hook(self) -> bool {
        [PTH, START, STARTER, COPY].iter().any(|name| self.0.join(name).exists())
    }

    /// Whether all of the hook is here, as this executable would write it.
    pub fn is_current(self) -> bool {
        let package = self.copy().join("vramscope");
        bundle::holds(&self.0.join(PTH), &pth(self.created()))
            && bundle::holds(&self.copy().join("__init__.py"), LOADER)
            && bundle::holds(&self.0.join(START), ENTRY_POINT)
            && bundle::holds(&self.0.join(STARTER).join("__init__.py"), STARTER_SOURCE)
            && PACKAGE.iter().all(|(name, text)| bundle::holds(&package.join(name), text))
    }

    pub fn install(self) -> io::Result<()> {
        let missing = self.0.ancestors().take_while(|path| !path.exists()).count();
        let package = self.copy().join("vramscope");
        fs::create_dir_all(self.0)?;
        // First, so that `remove` can undo an installation that stops half way.
        bundle::put(&self.0.join(PTH), &pth(missing.max(self.created())))?;
        fs::create_dir_all(&package)?;
        PACKAGE.iter().try_for_each(|(name, text)| bundle::put(&package.join(name), text))?;
        bundle::put(&self.copy().join("__init__.py"), LOADER)?;
        fs::create_dir_all(self.0.join(STARTER))?;
        bundle::put(&self.0.join(STARTER).join("__init__.py"), STARTER_SOURCE)?;
        // A Python that starts at any moment must never find the entry point without its module.
        bundle::put(&self.0.join(START), ENTRY_POINT)?;
        for entry in fs::read_dir(&package)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                fs::remove_dir_all(entry.path())?;
            } else if !PACKAGE.iter().any(|(name, _)| entry.file_name() == *name) {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }

    pub fn remove(self) -> io::Result<()> {
        let created = self.created();
        unless_absent(fs::remove_file(self.0.join(START)))?;
        self.packages().iter().try_for_each(|package| unless_absent(fs::remove_dir_all(package)))?;
        unless_absent(fs::remove_file(self.0.join(PTH)))?;
        // One that has since gained other files is refused, and stays.
        let _ = self.0.ancestors().take(created).try_for_each(fs::remove_dir);
        Ok(())
    }

    /// How many directories, from this one upwards, were made for the hook.
    fn created(self) -> usize {
        let text = fs::read_to_string(self.0.join(PTH)).unwrap_or_default();
        text.lines().find_map(|line| line.strip_prefix(CREATED)?.parse().ok()).unwrap_or(0)
    }
}

fn pth(created: usize) -> String {
    format!(
        "# Attaches this environment's jobs to vramscope. `vramscope hook remove` undoes it.\n\
         {CREATED}{created}\n{IMPORT_LINE}\n"
    )
}

fn unless_absent(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
