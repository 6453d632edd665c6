//! Every system call that the standard library does not make portable, so that a port touches one folder.

pub mod disk;
pub mod io;
pub mod machine;
pub mod mapped;
pub mod stamp;
pub mod threads;
pub mod turns;
pub mod warden;

pub use std::os::unix::ffi::OsStrExt;
pub use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
