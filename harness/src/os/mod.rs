//! Every system call that the standard library does not make portable.

pub mod memory;
pub mod process;

#[cfg_attr(target_os = "macos", path = "macos.rs")]
#[cfg_attr(not(target_os = "macos"), path = "linux.rs")]
mod system;

pub use std::os::unix::fs::{FileExt, PermissionsExt};
pub use std::os::unix::net::{UnixListener, UnixStream};

pub use system::*;

pub fn host_name() -> Vec<u8> {
    rustix::system::uname().nodename().to_bytes().into()
}

pub fn name_and_release() -> String {
    let system = rustix::system::uname();
    format!("{} {}", system.sysname().to_string_lossy(), system.release().to_string_lossy())
}
