//! What `schwann train` reads and tells.

pub mod data;
pub mod log;
