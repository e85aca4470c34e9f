//! Reads what C passes. Each pointer must be null, or valid for as long as the result is used.

use std::ffi::{CStr, c_char};
use std::path::Path;
use std::slice;

use crate::status::{Failure, Outcome, bad_argument, guarded};

fn null(what: &str) -> Failure {
    bad_argument(format!("{what} is null"))
}

pub unsafe fn reference<'a, T>(pointer: *const T, what: &str) -> Outcome<&'a T> {
    // SAFETY: the caller vouches for it.
    unsafe { pointer.as_ref() }.ok_or_else(|| null(what))
}

/// Checks where a result is to go, which may not be initialized.
pub fn result<T>(pointer: *mut T, what: &str) -> Outcome<*mut T> {
    if pointer.is_null() {
        Err(null(what))
    } else {
        Ok(pointer)
    }
}

/// Drops the box at `handle`, if there is one.
pub unsafe fn free<T: ?Sized>(handle: *mut T) {
    guarded(|| {
        if !handle.is_null() {
            // SAFETY: the caller gives it up.
            drop(unsafe { Box::from_raw(handle) });
        }
        Ok(())
    });
}

pub unsafe fn items<'a, T>(first: *const T, count: usize, what: &str) -> Outcome<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    // SAFETY: the caller vouches for that many.
    Ok(unsafe { slice::from_raw_parts(result(first.cast_mut(), what)?, count) })
}

unsafe fn c_string<'a>(text: *const c_char, what: &str) -> Outcome<&'a CStr> {
    // SAFETY: the caller vouches for a C string.
    Ok(unsafe { CStr::from_ptr(result(text.cast_mut(), what)?) })
}

/// A path is any bytes on Unix, and UTF-8 on Windows.
pub unsafe fn path<'a>(name: *const c_char, what: &str) -> Outcome<&'a Path> {
    #[cfg(unix)]
    // SAFETY: the caller vouches for a C string.
    let name: &std::ffi::OsStr =
        std::os::unix::ffi::OsStrExt::from_bytes(unsafe { c_string(name, what) }?.to_bytes());
    #[cfg(windows)]
    // SAFETY: the caller vouches for a C string.
    let name = unsafe { text(name, what) }?;
    Ok(Path::new(name))
}

pub unsafe fn text<'a>(text: *const c_char, what: &str) -> Outcome<&'a str> {
    // SAFETY: the caller vouches for a C string.
    unsafe { c_string(text, what) }?
        .to_str()
        .map_err(|_| bad_argument(format!("{what} is not UTF-8")))
}
