//! Finds programs as a shell does.

use std::path::{Path, PathBuf};

/// The file that a command's first word stands for: a path from `dir`, or a name on the `PATH`.
pub fn locate(word: &str, dir: &Path) -> Option<PathBuf> {
    let search = std::env::var_os("PATH").filter(|_| !word.contains('/')).unwrap_or_default();
    let folders = std::env::split_paths(&search).chain([dir.into()]);
    folders.map(|folder| dir.join(folder).join(word)).find(|path| path.is_file())
}
