//! What `schwann train` reads and tells.

mod data;
pub mod examples;
pub mod log;
mod splits;
