//! The hook's files in one `site-packages` directory.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use rustix::fs::Access;

use crate::monitor::agent::bundle::{self, File};

/// The package that `IMPORT_LINE` imports. The copy of the agent is inside it, apart from any of pip's.
const COPY: &str = "_vramscope_hook";
const LOADER: &str = concat!(
    include_str!("../../../../assets/python/vramscope/frameworks/__init__.py"),
    include_str!("../../../../assets/python/hook.py")
);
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
    pub fn packages(self) -> [PathBuf; 2] {
        [self.0.join(STARTER), self.0.join(COPY)]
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
        files(self.created()).iter().all(|(name, text)| bundle::holds(&self.0.join(name), text))
    }

    pub fn install(self) -> io::Result<()> {
        let missing = self.0.ancestors().take_while(|path| !path.exists()).count();
        let files = files(missing.max(self.created()));
        bundle::unpack(self.0, &files)?;
        let wanted: Vec<PathBuf> = files.iter().map(|(name, _)| self.0.join(name)).collect();
        self.packages().iter().try_for_each(|package| prune(package, &wanted))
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

/// The hook's files, in the order in which they must be written.
fn files(created: usize) -> Vec<File> {
    // This comes first, so that `remove` can undo an installation that stops half way.
    let mut files = vec![(PTH.into(), pth(created).into())];
    files.extend(bundle::package().map(|(name, text)| (format!("{COPY}/{name}"), text)));
    files.push((format!("{COPY}/__init__.py"), LOADER.into()));
    files.push((format!("{STARTER}/__init__.py"), STARTER_SOURCE.into()));
    // This comes last, so that a Python starting at any moment never finds it without its module.
    files.push((START.into(), ENTRY_POINT.into()));
    files
}

/// Deletes everything else under a directory, such as an earlier version's modules and their bytecode.
fn prune(directory: &Path, wanted: &[PathBuf]) -> io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let path = entry.path();
        match (entry.file_type()?.is_dir(), wanted.iter().any(|file| file.starts_with(&path))) {
            (true, true) => prune(&path, wanted)?,
            (true, false) => fs::remove_dir_all(path)?,
            (false, true) => {}
            (false, false) => fs::remove_file(path)?,
        }
    }
    Ok(())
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
