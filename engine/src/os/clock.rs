//! Dates in the machine's time zone.

use std::ffi::CStr;

/// As C's `strftime` writes it.
pub fn local_time(format: &CStr, unix_seconds: u64) -> String {
    let mut text = [0u8; 256];
    // SAFETY: all zeros is a valid `tm`, the pointers are to live locals, and `strftime` is told the buffer's size.
    let length = unsafe {
        let mut local = std::mem::zeroed();
        libc::localtime_r(&(unix_seconds as _), &mut local);
        libc::strftime(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), &local)
    };
    String::from_utf8_lossy(&text[..length]).into_owned()
}
