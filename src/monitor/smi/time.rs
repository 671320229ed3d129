//! The local time, for the reports' headings and the `timestamp` field.

#![allow(unsafe_code)]

use std::ffi::CStr;

/// The standard library knows no time zones.
pub fn local_time(unix_ms: u64, format: &CStr) -> String {
    let (seconds, mut text) = ((unix_ms / 1_000) as _, [0_u8; 64]);
    // SAFETY: zeros are a valid `tm`, the format ends in a null, and the buffer's true length is given.
    let length = unsafe {
        let mut parts: libc::tm = std::mem::zeroed();
        libc::localtime_r(&seconds, &mut parts);
        libc::strftime(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), &parts)
    };
    String::from_utf8_lossy(&text[..length]).into()
}
