//! What schwann needs of the operating system, behind portable functions.
//!
//! The library's other crates hold no code for a particular system. Each function here has one
//! meaning on Linux, macOS and Windows, and says so where a system offers less. A hint that a
//! system does not take, such as thread affinity or huge pages, does nothing there.
//!
//! The crate's root has what nearly every reader and writer of a model needs: [`map`] and
//! [`write_atomically`].

pub mod affinity;
mod atomic;
mod cores;
pub mod fs;
pub mod library;
pub mod lock;
pub mod machine;
mod mapping;
pub mod memory;
pub mod numa;
pub mod process;

pub use atomic::write_atomically;
pub use cores::Cores;
pub use fs::{is_lfs_pointer, open};
pub use mapping::{Mapping, Overwritten, Watch, Watches, map, release, watching};
