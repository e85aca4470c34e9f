//! The C interface: `libschwann`, as `include/schwann.h` declares it.
#![allow(unsafe_code)]
#![allow(
    clippy::missing_safety_doc,
    reason = "the comments become the header, and speak to C programmers"
)]

mod llm;
mod model;
mod options;
mod pointers;
mod run;
mod status;

use std::ffi::c_char;

/// The version of the library, such as "1.2.3".
#[unsafe(no_mangle)]
pub extern "C" fn schwann_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
