//! Custom operators from shared libraries, and the C types that they share with the C interface.
//!
//! A library is trusted as the program itself is. It needs only the header: all that it may call
//! comes to it as a pointer.
#![allow(unsafe_code)]

mod abi;
mod library;
mod tensor;

pub use abi::*;
pub use library::load;
