//! The C types that libraries of custom operators share with the C interface. `include/schwann.h`
//! declares them, and [`Options::operator_library`](crate::Options::operator_library) loads such a
//! library.
//!
//! A library is trusted as the program itself is. It needs only the header: all that it may call
//! comes to it as a pointer.
#![allow(unsafe_code)]

mod abi;
mod library;
mod tensor;

pub use abi::*;
pub(crate) use library::load;
